"""Gathers launches, with the routines that they call, into the sources of a few programs."""

from collections.abc import Sequence

from tflrun.backends.acl_cl.codegen.launches import Launch
from tflrun.backends.acl_cl.codegen.routine import template
from tflrun.backends.acl_cl.traits import Traits

_LAUNCHES_PER_PROGRAM = 6
_MOST_CACHED_BYTES = 24 << 20  # of weights, that an H100's cache keeps from one run to the next
PATIENCE = 1 << 22  # polls of a barrier: about a second


def batches(launches: Sequence[Launch], traits: Traits) -> list[list[Launch]]:
    """Group the distinct launches by the program that they go in."""
    distinct = {launch.name: launch for launch in launches}.values()
    plain = [launch for launch in distinct if not launch.is_persistent]
    size = _LAUNCHES_PER_PROGRAM if traits.is_gpu else max(len(plain), 1)
    persistent = [[launch] for launch in distinct if launch.is_persistent]
    return persistent + [plain[start : start + size] for start in range(0, len(plain), size)]


def program_source(launches: Sequence[Launch], traits: Traits, weight_bytes: int) -> str:
    routines = {r.name: r for launch in launches for r in launch.routines}.values()
    persistent = any(launch.is_persistent for launch in launches)
    parts = [
        f"#define EXACT_DIVISION {int(traits.exact_division)}",
        f"#define HAS_FLOAT16 {int(traits.has_float16)}",
        f"#define PTX {int(traits.matrix_units and not traits.emulated)}",
        f"#define STREAMED_WEIGHTS {int(persistent and weight_bytes > _MOST_CACHED_BYTES)}",
        # A persistent launch does not inline its routines, so repeated layers share their code.
        f"#define ROUTINE {'static __attribute__((noinline))' if persistent else 'INLINE'}",
        template("common"),
        template("accesses"),
    ]
    if persistent:
        parts += [f"#define PATIENCE {PATIENCE}u", template("barrier")]
    else:
        parts += ["#define GATE_PARAMETER", "#define AWAIT"]
    if not traits.exact_division:
        parts.append(template("rounding"))
    if traits.matrix_units:
        parts.append(template("ptx"))
    parts += [routine.source for routine in routines]
    return "\n".join([*parts, *(launch.source for launch in launches)])
