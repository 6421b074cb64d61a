"""Picks the template and the tiling for each kernel, and the layout of its constant weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from tflrun.backends.acl_cl.codegen import (
    attention,
    cascades,
    contracts,
    dot_products,
    maps,
    matrices,
    matrix_attention,
    matrix_weights,
    packed,
    packed_matrices,
    rows,
    short_rows,
    windows,
)
from tflrun.backends.acl_cl.codegen.gemm import Gemm
from tflrun.backends.acl_cl.codegen.packing import Packing
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.prologues import FEW_ROWS, Prefaced, cascaded_layer
from tflrun.backends.acl_cl.traits import Traits
from tflrun.backends.values import placeholder
from tflrun.backends.weights import WeightCache
from tflrun.ir.attention import Attention
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Contract, Kernel, Segment, Window
from tflrun.ir.packed import PackedProduct
from tflrun.ir.reduction import reductions
from tflrun.ir.structure import segment_structure
from tflrun.ir.types import Array
from tflrun.ir.view import View

# Picks one of the tilings, which come best first, for the problem that a key describes.
Chooser = Callable[[str, Sequence[Tiling]], Tiling]


class Template(Protocol):
    def tilings(self, kernel: Kernel, traits: Traits) -> list[Tiling]: ...
    def routine(self, kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine: ...


def _template(kernel: Kernel, traits: Traits) -> tuple[Template, Mapping[str, Packing]]:
    """Return a kernel's template, and how that packs each of the core's constant operands."""
    core = kernel.core
    if isinstance(core, Contract):
        if traits.has_warps and matrices.takes(core):
            return matrices, {"w": matrix_weights.WEIGHTS}
        if traits.dot_products and dot_products.takes(core):
            return dot_products, {"w": dot_products.WEIGHTS}
        return contracts, {"w": contracts.WEIGHTS}
    if isinstance(core, PackedProduct):
        if traits.has_warps and packed_matrices.takes(core):
            return packed_matrices, packed_matrices.packings(core)
        return packed, packed.packings(core)
    if isinstance(core, Attention):
        on_matrix_units = traits.has_warps and matrix_attention.takes(core)
        return matrix_attention if on_matrix_units else attention, {}
    if isinstance(core, Window):
        return cascades if cascaded_layer(kernel) else windows, {}
    return rows if kernel.kind == "reduce" else maps, {}


def takes_prologue(kernel: Kernel, traits: Traits) -> bool:
    """Return whether a kernel has few rows, and a template that can run a prologue."""
    if isinstance(kernel.core, Attention):
        return kernel.core.q.shape[-2] <= FEW_ROWS
    if kernel.kind not in ("contract", "packed") or Gemm(kernel).rows > FEW_ROWS:
        return False
    return _template(kernel, traits)[0] in (matrices, packed_matrices)


def takes_inlined_operand(kernel: Kernel, traits: Traits) -> bool:
    """Return whether a kernel's template can compute its inlined producer."""
    if cascaded_layer(kernel):
        return cascades.takes(kernel, traits)
    return _template(kernel, traits)[0] is matrices and matrices.loads_whole_vectors(kernel)


class Selector:
    """Makes one segment's routines. It packs weights only on demand, as a cache may have them."""

    def __init__(self, choose: Chooser, weights: WeightCache) -> None:
        self._choose, self._weights = choose, weights
        self._packed: dict[tuple[View, str], View] = {}
        self._originals: dict[Buffer, tuple[View, Packing]] = {}
        self._routines: dict[object, tuple[Routine, list[Buffer]]] = {}

    def routine(self, kernel: Kernel, traits: Traits) -> Routine:
        key, (template, _) = _describe(kernel, traits), _template(kernel, traits)
        kernel = self._with_packed_weights(kernel, traits)
        tiling = self._choose(key, template.tilings(kernel, traits))
        return replace(self._generated(template, kernel, tiling, traits), key=key, tiling=tiling)

    def _with_packed_weights(self, kernel: Kernel, traits: Traits) -> Kernel:
        template, packings = _template(kernel, traits)
        if template is cascades and isinstance(kernel, Prefaced):
            (producer,) = kernel.prologue
            return replace(kernel, prologue=(self._with_packed_weights(producer, traits),))
        if template in (matrices, dot_products):
            kernel = matrix_weights.with_zero_point_correction(kernel)
        if packings and (core := kernel.core):
            views: dict[str, Any] = {
                name: self._packed_view(getattr(core, name), packing)
                for name, packing in packings.items()
            }
            kernel = replace(kernel, core=replace(core, **views))
        return kernel

    def key_of(self, constant: Buffer) -> str:
        """Return the key in the weight cache of a constant that a routine reads."""
        if constant not in self._originals:
            assert constant.data is not None
            return self._weights.key_of(constant.data)
        w, packing = self._originals[constant]
        return f"{self.key_of(w.buffer)} {w.dtype} {w.layout} {packing.name}"

    def content_of(self, constant: Buffer) -> Array:
        w, packing = self._originals.get(constant, (None, None))
        data = w.data if w else constant.data
        assert data is not None
        return packing.pack(data) if packing else data

    def _generated(
        self, template: Template, kernel: Kernel, tiling: Tiling, traits: Traits
    ) -> Routine:
        """Generate code only for the first of a deep model's equal layers."""
        alone = Segment((), (), [kernel])
        if isinstance(kernel, Prefaced):
            alone = Segment(kernel.local, (), [*kernel.prologue, kernel])
        text, buffers = segment_structure(alone)
        key = (template, text, tuple(tiling.items()), traits)
        if key not in self._routines:
            routine = short_rows.with_prologue(template.routine(kernel, tiling, traits))
            self._routines[key] = routine, buffers
        first, its_buffers = self._routines[key]
        pointers = first.pointers.moved(dict(zip(its_buffers, buffers, strict=True)))
        return replace(first, kernel=kernel, pointers=pointers)

    def _packed_view(self, w: View, packing: Packing) -> View:
        if w.buffer.data is None:
            return w
        if (w, packing.name) not in self._packed:
            size, layout = packing.layout(w)
            if size == 1:  # generated code has its value as a literal
                return w
            buffer = Buffer(size, w.dtype, placeholder((size,), w.dtype))
            self._packed[w, packing.name] = View(buffer, layout)
            self._originals[buffer] = w, packing
        return self._packed[w, packing.name]


def _describe(kernel: Kernel, traits: Traits) -> str:
    """Describe all that the best tiling depends on. Tuning files are keyed by this text."""
    parts: list[object] = [kernel.kind, *kernel.shape]
    if isinstance(core := kernel.core, Contract | Window):
        sliding = core.sliding
        parts += [core.x.dtype, core.x.shape[-1], *sliding.size, *sliding.stride, *sliding.dilation]
    elif isinstance(core, PackedProduct):
        parts += [core.depth, core.bits, core.blocks]
    elif core:
        parts += [core.k.dtype, *core.k.shape[-2:]]
    parts += [reduction.extent for reduction in reductions(kernel.expressions)]
    if producer := cascaded_layer(kernel):
        return " ".join(map(str, [*parts, "after", _describe(producer, traits)]))
    return " ".join(map(str, [*parts, "on", traits.units, traits.threads]))
