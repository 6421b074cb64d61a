"""Normalizations along the last axis."""

from functools import partial

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.evaluate import apply
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, maximum, power, sqrt
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.reduction import reduce
from tflrun.ir.types import Array
from tflrun.ir.view import View
from tflrun.limits import KERNEL_ELEMENT, PYTHON_STEP, spend
from tflrun.ops.operands import axis_of, centred, check_kind, is_quantized, narrowed, widened
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import multiply_by_quantized_multiplier
from tflrun.ops.quant.fixed_point_math import inverse_sqrt
from tflrun.ops.reduce_axes import reduce_axes
from tflrun.ops.registry import lowering, operation

_MIN_NORM = 1e-6


@in_primitives("L2_NORMALIZATION")
def l2_normalization(build: Builder, node: Node, x: View) -> View:
    quantized = is_quantized(node.input(0)) and x.dtype.itemsize == 1
    if not quantized:
        check_kind(node.input(0), "f")

    def number(value: Expr) -> Expr:
        return centred(value, node.input(0)) if quantized else widened(value)

    def normalized(value: Expr, squares: Expr) -> Expr:
        if not quantized:
            return narrowed(node, number(value) / maximum(sqrt(squares), _MIN_NORM))
        # The output spans [-1, 1), whatever its scale says.
        significand, shift = inverse_sqrt(squares)
        if x.dtype.kind == "u":
            count = multiply_by_quantized_multiplier(number(value) << 7, significand, shift)
            return clamp(count + 128, 0, 255).cast(x.dtype)
        count = multiply_by_quantized_multiplier(number(value), significand, shift + 7)
        return clamp(count, -128, 127).cast(x.dtype)

    axes = [axis_of(-1, x.ndim)]
    squares = reduce_axes(build, "add", axes, lambda value: number(value) * number(value), x)
    return build.apply(normalized, x, squares)


@operation("LOCAL_RESPONSE_NORMALIZATION")
def local_response(node: Node, x: Array) -> Array:
    radius, depth = _radius(node, x), x.shape[-1]
    spend(2 * radius * (PYTHON_STEP + x.size * KERNEL_ELEMENT))
    squares = np.pad(np.square(x), [(0, 0)] * (x.ndim - 1) + [(radius, radius)])
    total = sum(squares[..., start : start + depth] for start in range(2 * radius + 1))
    return apply(partial(_scaled_by_neighbours, node), x, np.asarray(total))


@lowering("LOCAL_RESPONSE_NORMALIZATION")
def lower_local_response(build: Builder, node: Node, x: View) -> View:
    radius = _radius(node, x)

    def element(at: Position) -> Expr:
        def square(step: Index) -> Expr:
            neighbour = x.get((*at[:-1], at[-1] + step - radius), 0)
            return neighbour * neighbour

        return _scaled_by_neighbours(node, x[at], reduce("add", 2 * radius + 1, square))

    return build.map(x.shape, x.dtype, element)


def _radius(node: Node, x: Array | View) -> int:
    check_kind(node.input(0), "f")
    if node.options["radius"] < 0:
        raise ModelError("its radius is negative")
    return int(min(node.options["radius"], x.shape[-1]))


def _scaled_by_neighbours(node: Node, x: Expr, squares: Expr) -> Expr:
    options = node.options
    return x * power(squares * options["alpha"] + options["bias"], -options["beta"])
