"""Picks the template and the tiling for each kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from tflrun.backends.acl_cl.codegen import contracts, maps, matrices, matrix_weights, rows, windows
from tflrun.backends.acl_cl.codegen.task import Task, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.kernel import Contract, Kernel
from tflrun.ir.reduction import reductions
from tflrun.ir.view import View

# Picks one of the tilings, which come best first, for the problem that a key describes.
Chooser = Callable[[str, Sequence[Tiling]], Tiling]


class Template(Protocol):
    def tilings(self, kernel: Kernel, traits: Traits) -> list[Tiling]: ...
    def task(self, kernel: Kernel, tiling: Tiling, traits: Traits) -> Task: ...


class Selector:
    """For one segment, so that kernels which share weights share their packed copy too."""

    def __init__(self, choose: Chooser) -> None:
        self._choose = choose
        self._packed: dict[tuple[View, object], View] = {}

    def task(self, kernel: Kernel, traits: Traits) -> Task:
        key = _describe(kernel, traits)
        template: Template = {"window": windows, "reduce": rows}.get(kernel.kind, maps)
        if isinstance(kernel.core, Contract):
            if traits.matrix_units and matrices.takes(kernel.core):
                kernel = matrix_weights.with_zero_point_paid(kernel)
                template, pack = matrices, matrix_weights.packed
            else:
                template, pack = contracts, contracts.packed
            kernel = self._with_packed_weights(kernel, pack)
        tiling = self._choose(key, template.tilings(kernel, traits))
        return replace(template.task(kernel, tiling, traits), key=key, tiling=tiling)

    def _with_packed_weights(self, kernel: Kernel, pack: Callable[[View], View]) -> Kernel:
        assert isinstance(kernel.core, Contract)
        w = kernel.core.w
        if w.buffer.data is None:
            return kernel
        if (w, pack) not in self._packed:
            self._packed[w, pack] = pack(w)
        return replace(kernel, core=replace(kernel.core, w=self._packed[w, pack]))


def _describe(kernel: Kernel, traits: Traits) -> str:
    """What the best tiling depends on. Tuning files are keyed by it."""
    parts: list[object] = [kernel.kind, *kernel.shape]
    if core := kernel.core:
        sliding = core.sliding
        parts += [core.x.dtype, core.x.shape[-1], *sliding.size, *sliding.stride, *sliding.dilation]
    parts += [stage.extent for stage in reductions(kernel.expressions)]
    return " ".join(map(str, [*parts, "on", traits.units, traits.threads]))
