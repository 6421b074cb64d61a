"""Reductions over any axes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tflrun.errors import InputError, ModelError
from tflrun.ir import sizes
from tflrun.ir.builder import Builder, Refused
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import equal, maximum, minimum, where
from tflrun.ir.graph import Node
from tflrun.ir.reduction import Combine, identity
from tflrun.ir.types import INT32, INT64, Shape
from tflrun.ir.view import View
from tflrun.limits import PYTHON_STEP, spend
from tflrun.ops.movement.parts import split
from tflrun.ops.operands import axis_of, centred, check_kind, is_quantized, narrowed, widened
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import (
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rescale,
    to_output,
)
from tflrun.ops.reduce_axes import reduce_axes
from tflrun.ops.registry import F

Axes = list[int]

_MAX_FACTORS = 256  # each factor is unrolled in the kernel


def _reduction(*names: str, kinds: str = "fiu") -> Callable[[F], F]:
    """Declare reductions by `work(build, node, x, axes)`, which keeps the reduced axes."""

    def declare(work: F) -> F:
        @in_primitives(*names)
        def reduced(build: Builder, node: Node, x: View, given: View) -> View:
            check_kind(node.input(0), kinds)
            axes = sorted({axis_of(a, x.ndim) for a in build.integers(given) if x.ndim})
            result: View = work(build, node, x, axes)
            kept = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
            return result if node.options["keep_dims"] else build.reshape(result, kept)

        return work

    return declare


@_reduction("SUM")
def total(build: Builder, node: Node, x: View, axes: Axes) -> View:
    if is_quantized(node.input(0)):
        return _quantized_sum(build, node, x, axes, divisor=1)
    return build.apply(partial(narrowed, node), reduce_axes(build, "add", axes, widened, x))


@_reduction("MEAN")
def mean(build: Builder, node: Node, x: View, axes: Axes) -> View:
    count = _count(x.shape, axes)
    if is_quantized(node.input(0)):
        return _quantized_sum(build, node, x, axes, divisor=max(count, 1))
    wide = widened if x.dtype.kind == "f" else lambda term: term.cast(INT64)
    sums = reduce_axes(build, "add", axes, wide, x)
    return build.apply(lambda each: (each / count).cast(x.dtype), sums)


def _quantized_sum(build: Builder, node: Node, x: View, axes: Axes, divisor: int) -> View:
    source = node.input(0).quantized
    significand, shift = _divided_multiplier(source.scale / node.output.quantized.scale, divisor)
    zeros = constant(_count(x.shape, axes), INT32) * source.zero_point

    def scaled(stored: Expr) -> Expr:
        count = multiply_by_quantized_multiplier(stored - zeros, significand, shift)
        return to_output(count, node.output)

    return build.apply(scaled, reduce_axes(build, "add", axes, lambda term: term.cast(INT32), x))


def _divided_multiplier(real: float, divisor: int) -> tuple[Expr, Expr] | tuple[int, int]:
    """Quantize real / divisor. The significand is first shifted left by the bits that it loses."""
    significand, shift = quantize_multiplier(real)
    spare = min(sizes.largest(divisor).bit_length() - 1, 31 + shift)
    if not sizes.is_free(divisor):
        return (significand << spare) // divisor, shift - spare
    count = constant(divisor, INT64)
    bits = sum(((count >> n > 0).cast(INT64) for n in range(1, spare + 1)), constant(0, INT64))
    return ((constant(significand, INT64) << bits) / count).cast(INT32), shift - bits.cast(INT32)


@_reduction("REDUCE_PROD")
def product(build: Builder, node: Node, x: View, axes: Axes) -> View:
    if not is_quantized(node.input(0)):
        return build.apply(partial(narrowed, node), reduce_axes(build, "mul", axes, widened, x))
    source, count = node.input(0), _count(x.shape, axes)
    if not count:
        raise InputError("a quantized product needs at least one factor")
    if count > _MAX_FACTORS and x.data is None:
        raise Refused(f"its {count} quantized factors have to be multiplied one after another")
    spend(count * 5 * PYTHON_STEP)
    # Each product is rescaled by an equal share of the output's scale and rounded, so order
    # matters.
    gain = source.quantized.scale / node.output.quantized.scale ** (1 / count)

    def times(so_far: Expr, factor: Expr) -> Expr:
        return rescale(so_far.cast(INT64) * centred(factor, source).cast(INT64), gain)

    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    first, *others = split(build.reshape(x.transpose(order), (x.size // count, count)), 1, count)
    result = build.apply(lambda factor: centred(factor, source), first)
    for factors in others:
        result = build.apply(times, result, factors)
    result = build.apply(lambda p: to_output(rescale(p.cast(INT64), gain), node.output), result)
    return build.reshape(result, [1 if a in axes else extent for a, extent in enumerate(x.shape)])


@_reduction("REDUCE_ANY", kinds="b")
@_reduction("REDUCE_MAX", kinds="fiub")
def largest(build: Builder, node: Node, x: View, axes: Axes) -> View:
    return _extreme(build, node, "max", x, axes)


@_reduction("REDUCE_ALL", kinds="b")
@_reduction("REDUCE_MIN", kinds="fiub")
def smallest(build: Builder, node: Node, x: View, axes: Axes) -> View:
    return _extreme(build, node, "min", x, axes)


def _extreme(build: Builder, node: Node, combine: Combine, x: View, axes: Axes) -> View:
    """Reduce to the maximum or minimum. As in LiteRT, skip NaN and start from a finite limit."""
    if is_quantized(node.input(0)):
        source, target = node.input(0).quantized, node.output.quantized
        if (source.scale, source.zero_point) != (target.scale, target.zero_point):
            raise ModelError("its input and output must have the same scale and zero point")
    best = reduce_axes(build, combine, axes, partial(_comparable, combine), x)
    if x.dtype.kind != "f":
        return best
    limits = np.finfo(x.dtype)
    bound, start = (maximum, limits.min) if combine == "max" else (minimum, limits.max)
    return build.apply(lambda each: bound(each, start).cast(x.dtype), best)


@in_primitives("ARG_MAX", "ARG_MIN")
def position_of_extreme(build: Builder, node: Node, x: View, given: View) -> View:
    """Return the first position of the extreme. NaN is only chosen if every element is NaN."""
    check_kind(node.input(0), "fiub")
    if given.size != 1:
        raise ModelError(f"it takes one axis, not {given.size}")
    axis = axis_of(build.integers(given)[0], x.ndim)
    combine: Combine = "max" if node.op == "ARG_MAX" else "min"
    extent, after = x.shape[axis], x.shape[axis + 1 :]
    if not extent:
        raise InputError(f"axis {axis} of {list(x.shape)} is empty")

    def candidate(value: Expr, best: Expr, position: Expr) -> Expr:
        return where(equal(widened(value), best), position, extent)

    positions = build.map((extent, *[1] * len(after)), INT32, lambda at: at[0])
    best = reduce_axes(build, combine, [axis], partial(_comparable, combine), x)
    first = reduce_axes(build, "min", [axis], candidate, x, best, positions)
    found = build.apply(lambda i: where(i < extent, i, 0).cast(node.output.dtype), first)
    return build.reshape(found, (*x.shape[:axis], *after))


def _comparable(combine: Combine, x: Expr) -> Expr:
    """Replace NaN with the value that never wins the comparison."""
    x = widened(x)
    return where(equal(x, x), x, identity(combine, x.dtype)) if x.dtype.kind == "f" else x


def _count(shape: Shape, axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes)
