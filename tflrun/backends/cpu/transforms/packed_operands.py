"""Prepares the products that read their weights in place: in the file's layout, from its pages.

That needs no second copy, no work at start-up, and no choice between the shapes that share them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import ClassVar

from tflrun.backends.cpu.microkernels.fields import WORD_BYTES, Fields
from tflrun.backends.cpu.transforms.operands import with_accumulator
from tflrun.backends.cpu.transforms.rewriter import Element, Rewriter, kernel_pass
from tflrun.classes import dataclass
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Contract, Kernel, accumulator
from tflrun.ir.layout import Layout
from tflrun.ir.packed import PackedProduct
from tflrun.ir.reduction import reduce
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import INT8, INT32, Shape
from tflrun.ir.view import View

_MOST_STREAMED_ROWS = 3
_LEAST_BYTES = 1 << 18  # of int8 weights for few rows; smaller ones run from the cache


@dataclass(frozen=True, slots=True)
class InPlace(PackedProduct):
    """A packed product whose x is dense and in planes, and whose totals include `Fields.offset`.

    With blocks, each sum begins from its element of `starts`, which cancels that offset. There is
    one for each word of a row if the product is `streamed`, and else one for each block.
    """

    starts: View | None = None
    cached: bool = False  # whether the weights are expected in the cache, and not in memory

    operand_names: ClassVar[tuple[str, ...]] = ("x", "w", "scales", "starts")

    @property
    def streamed(self) -> bool:
        """Whether it has so few rows that rearranging the weights would not pay."""
        return self.x.shape[0] <= _MOST_STREAMED_ROWS


@kernel_pass
def read_weights_in_place(kernel: Kernel, out: Rewriter) -> Kernel:
    core = _as_packed(kernel, out) if kernel.kind == "contract" else kernel.core
    if not isinstance(core, PackedProduct):
        return kernel
    fields, (rows, depth) = Fields.of(core.bits, out.target), core.x.shape
    product = InPlace(_planes(core.x, fields, out), core.w, core.bits, core.scales)
    product = replace(product, cached=out.context.fits_cache)
    if not fields.offset:
        return replace(kernel, core=product)
    if core.scales and product.streamed:
        return replace(kernel, core=replace(product, starts=_word_starts(product.x, fields, out)))
    size = depth // max(core.blocks, 1)

    def start(at: Sequence[Index]) -> Expr:
        total = reduce("add", size, lambda step: core.x[at[0], at[1] * size + step].cast(INT32))
        return total * -fields.offset

    starts = _shared("sum blocks", (core.x, size, fields), (rows, depth // size), start, out)
    if core.scales:
        return replace(kernel, core=replace(product, starts=starts))
    total = accumulator(INT32) + starts[coordinates(kernel.shape)[-2], 0]
    return replace(with_accumulator(kernel, total), core=product)


def _as_packed(kernel: Kernel, out: Rewriter) -> PackedProduct | None:
    """Return a product of bytes as a packed one, if few rows read its weights, or may."""
    core = kernel.core
    assert isinstance(core, Contract)
    x, w, (rows, outputs) = core.x, core.w, kernel.shape[-2:]
    plain = (x.dtype, w.dtype, core.dtype, core.x_zero, core.w_zero) == (INT8, INT8, INT32, 0, 0)
    if not plain or w.buffer.data is None or not w.layout.is_dense:
        return None
    few = math.prod(kernel.shape[:-1]) <= _MOST_STREAMED_ROWS and w.size >= _LEAST_BYTES
    if not (out.context.several_signatures or few) or not PackedProduct.takes(outputs, core.depth):
        return None
    matrix = core.sliding == Sliding((1, rows)) and math.prod(kernel.shape[:-2]) == 1
    if not matrix or x.size != rows * core.depth:
        return None
    x, w = (
        View(view.buffer, Layout((count, core.depth), strides, view.layout.offset))
        for view, count, strides in (
            (x, rows, x.layout.strides[-2:]),
            (w, outputs, (core.depth, 1)),
        )
    )
    return PackedProduct(x, w, 8)


def _planes(x: View, fields: Fields, out: Rewriter) -> View:
    """Return x with each row sorted by the field of the weights that its elements meet."""
    if fields.per_container == 1 and x.dtype == fields.container and x.layout.is_dense:
        return x
    (rows, depth), count = x.shape, fields.per_container

    def element(at: Sequence[Index]) -> Expr:
        return x[at[0], at[2] * count + at[1]].cast(fields.container)

    planes = _shared("planes", (x, fields), (rows, count, depth // count), element, out)
    return View(planes.buffer, Layout.dense(x.shape))


def _word_starts(x: View, fields: Fields, out: Rewriter) -> View:
    rows, depth = x.shape
    parts = (fields.per_container, WORD_BYTES // fields.container.itemsize)
    words = depth // math.prod(parts)
    planes = View(x.buffer, Layout.dense((rows, parts[0], words, parts[1])))
    planes = replace(planes, layout=replace(planes.layout, offset=x.layout.offset))

    def start(at: Sequence[Index]) -> Expr:
        places = (divmod(number, parts[1]) for number in range(math.prod(parts)))
        terms = (planes[at[0], field, at[1], member].cast(INT32) for field, member in places)
        return fold(Expr.__add__, terms) * -fields.offset

    return _shared("sum words", (x, fields), (rows, words), start, out)


def _shared(label: str, key: object, shape: Shape, element: Element, out: Rewriter) -> View:
    """Add a map, unless another product of the same x has."""
    known = out.context.prepared
    if (label, key) not in known:
        known[label, key] = out.map(label, shape, element)
    return known[label, key]
