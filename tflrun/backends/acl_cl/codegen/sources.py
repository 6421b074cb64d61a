"""Gathers launches, with the tasks that they call, into the sources of a few programs."""

from collections.abc import Sequence

from tflrun.backends.acl_cl.codegen.launches import Launch
from tflrun.backends.acl_cl.codegen.task import template
from tflrun.backends.acl_cl.traits import Traits

_LAUNCHES_PER_PROGRAM = 6
PATIENCE = 1 << 22  # polls of a barrier: about a second


def batches(launches: Sequence[Launch], traits: Traits) -> list[list[Launch]]:
    """Group the distinct launches by the program that they go in."""
    distinct = {launch.name: launch for launch in launches}.values()
    plain = [launch for launch in distinct if not launch.is_persistent]
    size = _LAUNCHES_PER_PROGRAM if traits.is_gpu else max(len(plain), 1)
    persistent = [[launch] for launch in distinct if launch.is_persistent]
    return persistent + [plain[start : start + size] for start in range(0, len(plain), size)]


def program_source(launches: Sequence[Launch], traits: Traits) -> str:
    tasks = {task.name: task for launch in launches for task in launch.tasks}.values()
    persistent = any(launch.is_persistent for launch in launches)
    parts = [
        f"#define EXACT_DIVISION {int(traits.exact_division)}",
        f"#define PTX {int(traits.matrix_units and not traits.emulated)}",
        # A persistent launch calls its tasks, so that repeated layers share one copy of their code.
        f"#define TASK {'static __attribute__((noinline))' if persistent else 'INLINE'}",
        template("common"),
    ]
    if any(task.template == "matrix" for task in tasks):
        parts.append(template("ptx"))
    if persistent:
        parts += [f"#define PATIENCE {PATIENCE}u", template("resident")]
    return "\n".join([*parts, *(task.source for task in tasks), *(x.source for x in launches)])
