"""Comparisons, logical and bitwise operators, and selection."""

import operator
from collections.abc import Callable

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, equal, not_equal, where
from tflrun.ir.graph import Node
from tflrun.ir.types import INT16, INT64
from tflrun.ir.view import View
from tflrun.ops.elementwise.formula import formula
from tflrun.ops.operands import centred
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import rescale


def _comparison(name: str, compare: Callable[[Expr, Expr], Expr], kinds: str = "fiu") -> None:
    def quantized(node: Node, x: Expr, y: Expr) -> Expr:
        first, second = node.input(0), node.input(1)
        x, y = centred(x, first), centred(y, second)
        x_scale, y_scale = first.quantized.scale, second.quantized.scale
        if first.dtype == INT16 and compare not in (equal, not_equal):
            # LiteRT compares the stored values and ignores the scales. This agrees when they are
            # equal.
            unit = max(x_scale, y_scale) / 2**40
            x_step, y_step = round(x_scale / unit), round(y_scale / unit)
            return compare(x.cast(INT64) * x_step, y.cast(INT64) * y_step)
        return compare(rescale(x << 8, x_scale), rescale(y << 8, y_scale))

    formula(name, kinds=kinds)(lambda node, x, y: compare(x, y)).quantized(quantized)


_comparison("EQUAL", equal, kinds="fiubO")
_comparison("NOT_EQUAL", not_equal, kinds="fiubO")
_comparison("LESS", operator.lt)
_comparison("LESS_EQUAL", operator.le)
_comparison("GREATER", operator.gt)
_comparison("GREATER_EQUAL", operator.ge)

formula("LOGICAL_NOT", kinds="b")(lambda node, x: ~x)
formula("LOGICAL_OR", kinds="b")(lambda node, x, y: x | y)
formula("LOGICAL_AND", kinds="b")(lambda node, x, y: x & y)
formula("STABLEHLO_AND", kinds="biu")(lambda node, x, y: x & y)
formula("BITWISE_XOR", kinds="iu")(lambda node, x, y: x ^ y)


@formula("RIGHT_SHIFT", kinds="iu")
def right_shift(node: Node, x: Expr, count: Expr) -> Expr:
    return x >> clamp(count, 0, np.iinfo(x.dtype).bits - 1)


@formula("STABLEHLO_SHIFT_LEFT", kinds="iu")
def shift_left(node: Node, x: Expr, count: Expr) -> Expr:
    """Shift left. As StableHLO specifies, a count outside the type's width gives zero."""
    within = count & np.iinfo(x.dtype).bits - 1
    return where(equal(within, count), x << within, 0)


@in_primitives("SELECT_V2")
def select_v2(build: Builder, node: Node, condition: View, x: View, y: View) -> View:
    return build.apply(where, condition, x, y)


@in_primitives("SELECT")
def select(build: Builder, node: Node, condition: View, x: View, y: View) -> View:
    """Select elementwise. Unlike in SELECT_V2, a condition of rank 1 runs along the first axis."""
    single = condition.size == x.size == y.size == 1
    if not single and (x.shape != y.shape or condition.shape not in (x.shape, x.shape[:1], ())):
        shapes = ", ".join(str(list(operand.shape)) for operand in (condition, x, y))
        raise ModelError(f"the shapes {shapes} do not match")
    padded = condition.shape + (1,) * (x.ndim - condition.ndim)
    return build.apply(where, build.reshape(condition, padded), x, y)
