"""Picks the template and the tiling for each kernel, and the layout of its constant weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from tflrun.backends.acl_cl.codegen import (
    contracts,
    dot_products,
    maps,
    matrices,
    matrix_weights,
    rows,
    windows,
)
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.backends.values import placeholder
from tflrun.backends.weights import WeightCache
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Contract, Kernel, Window
from tflrun.ir.layout import Layout
from tflrun.ir.reduction import reductions
from tflrun.ir.types import Array
from tflrun.ir.view import View

_WARP = 32  # the work-items that use a matrix unit together
# Picks one of the tilings, which come best first, for the problem that a key describes.
Chooser = Callable[[str, Sequence[Tiling]], Tiling]


class Template(Protocol):
    def tilings(self, kernel: Kernel, traits: Traits) -> list[Tiling]: ...
    def routine(self, kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine: ...


class Packer(Protocol):
    __name__: str

    def packed_layout(self, w: View) -> tuple[int, Layout]:
        """Return the number of packed elements, and the layout that a routine reads."""

    def pack(self, w: Array) -> Array: ...


class Selector:
    """Makes one segment's routines. It packs weights only on demand, as a cache may have them."""

    def __init__(self, choose: Chooser, weights: WeightCache) -> None:
        self._choose, self._weights = choose, weights
        self._packed: dict[tuple[View, Packer], View] = {}
        self._originals: dict[Buffer, tuple[View, Packer]] = {}

    def routine(self, kernel: Kernel, traits: Traits) -> Routine:
        key = _describe(kernel, traits)
        template: Template = {"window": windows, "reduce": rows}.get(kernel.kind, maps)
        if isinstance(core := kernel.core, Contract):
            if traits.matrix_units and traits.threads >= _WARP and matrices.takes(core):
                kernel = matrix_weights.with_zero_point_correction(kernel)
                template, kernel = matrices, self._with_packed_weights(kernel, matrix_weights)
            elif traits.dot_products and dot_products.takes(core):
                kernel = matrix_weights.with_zero_point_correction(kernel)
                template, kernel = dot_products, self._with_packed_weights(kernel, dot_products)
            else:
                template, kernel = contracts, self._with_packed_weights(kernel, contracts)
        tiling = self._choose(key, template.tilings(kernel, traits))
        return replace(template.routine(kernel, tiling, traits), key=key, tiling=tiling)

    def key_of(self, constant: Buffer) -> str:
        """Return the key in the weight cache of a constant that a routine reads."""
        if constant not in self._originals:
            assert constant.data is not None
            return self._weights.key_of(constant.data)
        w, packer = self._originals[constant]
        return f"{self.key_of(w.buffer)} {w.dtype} {w.layout} by {packer.__name__}"

    def content_of(self, constant: Buffer) -> Array:
        w, packer = self._originals.get(constant, (None, None))
        data = w.data if w else constant.data
        assert data is not None
        return packer.pack(data) if packer else data

    def _with_packed_weights(self, kernel: Kernel, packer: Packer) -> Kernel:
        assert isinstance(kernel.core, Contract)
        w = kernel.core.w
        if w.buffer.data is None:
            return kernel
        if (w, packer) not in self._packed:
            size, layout = packer.packed_layout(w)
            if size == 1:  # generated code has its value as a literal
                return kernel
            packed = Buffer(size, w.dtype, placeholder((size,), w.dtype))
            self._packed[w, packer], self._originals[packed] = View(packed, layout), (w, packer)
        return replace(kernel, core=replace(kernel.core, w=self._packed[w, packer]))


def _describe(kernel: Kernel, traits: Traits) -> str:
    """Describe all that the best tiling depends on. Tuning files are keyed by this text."""
    parts: list[object] = [kernel.kind, *kernel.shape]
    if isinstance(core := kernel.core, Contract | Window):
        sliding = core.sliding
        parts += [core.x.dtype, core.x.shape[-1], *sliding.size, *sliding.stride, *sliding.dilation]
    parts += [reduction.extent for reduction in reductions(kernel.expressions)]
    return " ".join(map(str, [*parts, "on", traits.units, traits.threads]))
