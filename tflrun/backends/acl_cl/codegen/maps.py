"""Specializes `map.cl`, for kernels with neither a core nor a reduction."""

from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for, stores_at
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.index import coordinate, unravel
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import ceil_div


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    rounds = kernel.size // (4 * traits.threads * traits.units) if traits.is_gpu else 0
    return [{"REPEATS": n} for n in ((4, 2, 1) if rounds >= 3 else (2, 1) if rounds else (1,))]


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    lanes = lanes_for(kernel.size)
    items = kernel.size // lanes
    at = unravel(coordinate("item", items) * lanes + lane(lanes), kernel.shape)
    pointers = Pointers(kernel, [])
    finish = Function(pointers, lanes).finishing("int item", stores_at(kernel, at))
    groups = ceil_div(items, traits.threads * tiling["REPEATS"])
    return Routine(
        kernel, "map", {"ITEMS": items, **tiling}, [finish], pointers, groups, traits.threads
    )
