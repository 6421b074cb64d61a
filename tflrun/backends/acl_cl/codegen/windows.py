"""Specializes `window.cl`, for depthwise convolution and pooling."""

import math
from itertools import product

from tflrun.backends.acl_cl.codegen.expressions import literal, multiply_add, register_type
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for, stores_at
from tflrun.backends.acl_cl.codegen.routine import Parameters, Routine, Tiling
from tflrun.backends.acl_cl.traits import REGISTERS, Traits
from tflrun.ir.expr import constant
from tflrun.ir.functions import where
from tflrun.ir.index import Index, coordinate
from tflrun.ir.kernel import Kernel, Window
from tflrun.ir.reduction import identity
from tflrun.ir.sliding import Pair, Sliding
from tflrun.ir.types import ceil_div

_MOST_UNROLLED_LOADS = 96
_MOST_PRELOADS = 48
_PLACE = "int y, int x, int vector"


def _core(kernel: Kernel) -> Window:
    assert isinstance(kernel.core, Window)
    return kernel.core


def _groups(kernel: Kernel, tiling: Tiling, threads: int) -> int:
    batch, height, width, channels = kernel.shape
    patches = batch * ceil_div(height, tiling["PATCH_Y"]) * ceil_div(width, tiling["PATCH_X"])
    return ceil_div(patches * channels // tiling["LANES"], threads)


def _loads(sliding: Sliding, patch: Pair) -> int:
    axes = zip(patch, sliding.stride, sliding.size, strict=True)
    return math.prod((outputs - 1) * stride + taps for outputs, stride, taps in axes)


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    core = _core(kernel)
    sliding, widest = core.sliding, lanes_for(kernel.shape[-1])
    # A CPU's compiler takes far longer over a large patch than the patch then saves.
    patches = product((1, 2), (1, 2, 4)) if traits.is_gpu else [(1, 1), (1, 2)]
    found: list[Tiling] = [
        {"PATCH_Y": y, "PATCH_X": x, "LANES": lanes}
        for y, x in patches
        if (y == 1 or sliding.dilation[0] == 1) and (x == 1 or sliding.dilation[1] == 1)
        if (y, x) == (1, 1) or _loads(sliding, (y, x)) <= _MOST_UNROLLED_LOADS
        for lanes in ([4, 2] if widest == 4 and traits.is_gpu else [widest])
    ]
    if traits.has_warps and core.x.dtype.itemsize < 4 and kernel.shape[-1] % 8 == 0:
        found += [{**tiling, "LANES": 8} for tiling in found if tiling["LANES"] == 4]
    return sorted(found, key=lambda tiling: _cycles(kernel, tiling, traits))


def _preloads(core: Window, tiling: Tiling, traits: Traits) -> tuple[bool, bool]:
    """Return whether the registers hold all of a patch's inputs, and whether its weights too."""
    patch, lanes = (tiling["PATCH_Y"], tiling["PATCH_X"]), tiling["LANES"]
    loads = _loads(core.sliding, patch)
    taken = loads * ceil_div(lanes * core.x.dtype.itemsize, 4) + math.prod(patch) * lanes
    inputs = traits.has_warps and loads <= _MOST_PRELOADS and taken <= REGISTERS - 4 * lanes
    is_constant = core.w is not None and core.w.buffer.data is not None
    return inputs, inputs and is_constant and taken + core.sliding.taps * lanes <= REGISTERS


def _cycles(kernel: Kernel, tiling: Tiling, traits: Traits) -> float:
    core, lanes = _core(kernel), tiling["LANES"]
    patch = (tiling["PATCH_Y"], tiling["PATCH_X"])
    loads = _loads(core.sliding, patch) + core.sliding.taps * (core.w is not None)
    arithmetic = math.prod(patch) * lanes * (core.sliding.taps + 2)
    rounds = ceil_div(_groups(kernel, tiling, traits.threads), traits.units)
    at_once, early_w = _preloads(core, tiling, traits)
    waits = 1 if early_w or (at_once and core.w is None) else loads // (10 if at_once else 3)
    # With several small work-groups on each unit, the others hide most of a wait.
    latency = traits.has_warps * (150 if traits.threads >= 256 else 40)
    return rounds * (6.5 * loads + arithmetic + latency * max(waits, 1))


def _channel(kernel: Kernel, lanes: int) -> Index:
    return coordinate("vector", kernel.shape[-1] // lanes) * lanes + lane(lanes)


def window_code(
    kernel: Kernel, pointers: Pointers, lanes: int, traits: Traits
) -> tuple[Parameters, list[str]]:
    """Return the parameters and the functions of `window.cl` that do not concern its x."""
    core, channel = _core(kernel), _channel(kernel, lanes)
    sliding, dtype, kind = core.sliding, core.dtype, register_type(core.dtype)
    batch, height, width, channels = kernel.shape
    tap = (coordinate("y", sliding.size[0]), coordinate("x", sliding.size[1]), channel)
    w = constant(1, dtype) if core.w is None else core.w[tap].cast(dtype)
    pixel = (coordinate("image", batch), coordinate("y", height), coordinate("x", width))
    functions = [
        Function(pointers, lanes).filling(f"load_w(BUFFERS, {_PLACE}, {kind}* out)", w),
        Function(pointers, lanes).finishing_in_two(
            f"int image, {_PLACE}", f"const {kind}* acc", stores_at(kernel, (*pixel, channel))
        ),
    ]
    parameters: Parameters = {
        "ACC": kind,
        "COMBINE(acc, x, w)": multiply_add(dtype, traits.has_fma)
        if core.combine == "add"
        else "(x * w > acc ? x * w : acc)",
        "IDENTITY": literal(identity(core.combine, dtype).payload, dtype),
        "BATCH": batch,
        "HEIGHT": height,
        "WIDTH": width,
        "VECTORS": channels // lanes,
    }
    for name, pair in (
        ("TAPS", sliding.size),
        ("STRIDE", sliding.stride),
        ("DILATION", sliding.dilation),
    ):
        parameters[f"{name}_Y"], parameters[f"{name}_X"] = pair
    return parameters, functions


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    core, lanes, pointers = _core(kernel), tiling["LANES"], Pointers(kernel, kernel.operands)
    sliding, (batch, height, width, _) = core.sliding, kernel.shape
    source = [
        coordinate(name, sliding.reach(n)) - sliding.padding[n] for n, name in enumerate("yx")
    ]
    at = (coordinate("image", batch), *source, _channel(kernel, lanes))
    x = core.x.get(at, 0).cast(core.dtype)
    if core.fill:
        x = where(core.x.contains(at), x, core.dtype.type(core.fill))
    parameters, functions = window_code(kernel, pointers, lanes, traits)
    signature = f"load_x(BUFFERS, int image, {_PLACE}, {register_type(core.dtype)}* out)"
    functions.append(Function(pointers, lanes).filling(signature, x))
    at_once, early_w = _preloads(core, tiling, traits)
    parameters |= {
        "AT_ONCE": int(at_once),
        "EARLY_W": int(early_w),
        "PATCH_Y": min(tiling["PATCH_Y"], height),
        "PATCH_X": min(tiling["PATCH_X"], width),
        "LANES": lanes,
    }
    groups = _groups(kernel, tiling, traits.threads)
    return Routine(kernel, "window", parameters, functions, pointers, groups, traits.threads)
