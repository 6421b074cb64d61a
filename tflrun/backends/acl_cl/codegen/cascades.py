"""Specializes `cascade.cl`, which computes a window and the contraction before it, band by band."""

from tflrun.backends.acl_cl.codegen import matrices, windows
from tflrun.backends.acl_cl.codegen.cascade_tilings import Cascade, is_faster, ranked
from tflrun.backends.acl_cl.codegen.expressions import literal, register_type
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.prologues import cascaded_layer
from tflrun.backends.acl_cl.traits import WARP, Traits
from tflrun.ir.expr import substitute
from tflrun.ir.index import coordinate
from tflrun.ir.kernel import ACCUMULATOR, Contract, Kernel, Window
from tflrun.ir.layout import Layout
from tflrun.ir.types import FLOAT32, INT32

_RESERVED_BYTES = 1024  # of local memory, for a persistent launch's table and gate


def _parts(kernel: Kernel) -> tuple[Kernel, Window]:
    producer = cascaded_layer(kernel)
    assert producer
    assert isinstance(kernel.core, Window)
    return producer, kernel.core


def _cascade(kernel: Kernel) -> Cascade:
    producer, core = _parts(kernel)
    problem = matrices.problem_of(producer)
    return Cascade(problem, producer.shape, core.sliding, core.dtype.kind != "f")


def takes(kernel: Kernel, traits: Traits) -> bool:
    """Return whether a window and its inlined producer suit the template, and gain by it."""
    producer, core = _parts(kernel)
    inner, (store,) = producer.core, producer.stores
    if not (isinstance(inner, Contract) and matrices.takes(inner)):
        return False
    weights = [w.buffer for w in (inner.w, core.w) if w]
    is_constant = all(buffer.data is not None for buffer in (*weights, *store.value.buffers))
    by_channel = store.value.variables <= {ACCUMULATOR, "i3"}
    is_whole = core.x.layout == Layout.dense(producer.shape) and min(core.sliding.padding) >= 0
    in_vectors = core.dtype in (FLOAT32, INT32) and kernel.shape[-1] % 4 == 0
    if not (is_constant and by_channel and is_whole and in_vectors):
        return False
    found, warps = tilings(kernel, traits), traits.threads // WARP
    return bool(found) and is_faster(_cascade(kernel), found[0], warps, traits.units)


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    room = traits.local_bytes - traits.exchanged_bytes - _RESERVED_BYTES
    return ranked(_cascade(kernel), traits.threads // WARP, traits.units, room)


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    (producer, core), cascade = _parts(kernel), _cascade(kernel)
    assert producer.core
    pointers = Pointers(kernel, [*producer.operands, *kernel.operands])
    parameters, functions = matrices.operand_code(producer, pointers)
    more_parameters, more_functions = windows.window_code(kernel, pointers, 4, traits)

    channel = coordinate("pair", kernel.shape[-1] // 2) * 2 + lane(2)
    (value,) = substitute([producer.stores[0].value.cast(core.dtype)], {"i3": channel})
    sums, kind = register_type(producer.core.dtype), register_type(core.dtype)
    activate = Function(pointers, 2)
    signature = f"activate(BUFFERS, int pair, const {sums}* acc, Constants operands, {kind}* out)"
    functions += [
        *more_functions,
        activate.gathering("Constants", "gather_channels(BUFFERS, int pair)", [value]),
        activate.filling(signature, value),
    ]
    band, warps = tiling["BAND"], traits.threads // WARP
    parameters |= {
        **more_parameters,
        **dict(zip(("INNER_HEIGHT", "INNER_WIDTH"), producer.shape[1:3], strict=True)),
        **dict(zip(("PAD_Y", "PAD_X"), core.sliding.padding, strict=True)),
        **dict(zip(("SPAN_Y", "SPAN_X"), cascade.span(band), strict=True)),
        "FILL": literal(core.fill, core.dtype),
        "ROUNDS": cascade.rounds(band, warps),
        "SUM": sums,
        "SUM4": f"{sums}4",
        "ACC2": f"{kind}2",
        "ACC4": f"{kind}4",
        "BAND_START": traits.exchanged_bytes // 16,
        **tiling,
    }
    scratch = traits.exchanged_bytes + cascade.local_bytes(band, tiling["CHANNEL_TILES"])
    groups = cascade.groups(tiling)
    return Routine(
        kernel, "cascade", parameters, functions, pointers, groups, traits.threads, scratch
    )
