"""Arithmetic on operands that broadcast."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from tflrun.ir.builder import Builder
from tflrun.ir.expr import TRUE, Expr, constant
from tflrun.ir.functions import (
    atan2,
    clamp,
    count_leading_zeros,
    equal,
    floor,
    maximum,
    minimum,
    not_equal,
    power,
    remainder,
    where,
)
from tflrun.ir.graph import Node
from tflrun.ir.types import INT16, INT32
from tflrun.ir.view import View
from tflrun.ops.elementwise.formula import formula
from tflrun.ops.fused_activation import clamp_to, fused_activation
from tflrun.ops.operands import (
    centred,
    check_kind,
    is_quantized,
    narrowed,
    power_of_two,
    scales,
    widened,
)
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import (
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rescale,
    rounding_doubling_high_mul,
    rounding_shift_right,
    saturating_rounding_doubling_high_mul,
    to_output,
)
from tflrun.ops.quant.fixed_point_math import reciprocal
from tflrun.ops.quant.shortcuts import as_weighted_sum

_ZERO_DIVISOR = "division by zero"


@formula("ADD", kinds="fiu")
def add(node: Node, x: Expr, y: Expr) -> Expr:
    return clamp_to(fused_activation(node), x + y)


@add.quantized
def quantized_add(node: Node, x: Expr, y: Expr) -> Expr:
    return _quantized_sum(node, operator.add, x, y)


@formula("SUB", kinds="fiu")
def sub(node: Node, x: Expr, y: Expr) -> Expr:
    return clamp_to(fused_activation(node), x - y)


@sub.quantized
def quantized_sub(node: Node, x: Expr, y: Expr) -> Expr:
    return _quantized_sum(node, operator.sub, x, y)


@formula("MUL", kinds="fiuc")
def mul(node: Node, x: Expr, y: Expr) -> Expr:
    return clamp_to(fused_activation(node), x * y)


@mul.quantized
def quantized_mul(node: Node, x: Expr, y: Expr) -> Expr:
    x_scale, y_scale, scale = scales(node)
    if x.dtype == INT16 and node.output.dtype != INT16:
        # Old LSTM cells multiply gates like this: as two fractions, ignoring their scales.
        product = rounding_shift_right(saturating_rounding_doubling_high_mul(x, y).cast(INT32), 8)
    else:
        product = centred(x, node.input(0)) * centred(y, node.input(1))
        product = rescale(product, x_scale * y_scale / scale)
    return to_output(product, node.output, fused_activation(node))


@formula("DIV", kinds="fiu")
def div(node: Node, x: Expr, y: Expr) -> Expr:
    quotient = x / y
    if x.dtype.kind == "f":
        # LiteRT clamps to the finite range even with no activation, which a zero divisor shows.
        quotient = clamp(quotient, np.finfo(x.dtype).min, np.finfo(x.dtype).max)
    return clamp_to(fused_activation(node), quotient)


@div.quantized
def quantized_div(node: Node, x: Expr, y: Expr) -> Expr:
    x_scale, y_scale, scale = scales(node)
    x, y = centred(x, node.input(0)), centred(y, node.input(1))
    x = where(y < 0, -x, x)
    inverse, count = reciprocal(maximum(abs(y), 1), 31)
    headroom = count_leading_zeros(x ^ (x >> 31)) - 1
    quotient = rounding_doubling_high_mul(x << headroom, inverse)
    significand, exponent = quantize_multiplier(x_scale / (y_scale * scale))
    shift = exponent - count - headroom
    # The quotient is normalized, so beyond these shifts the result is zero or saturates.
    scaled = multiply_by_quantized_multiplier(quotient, significand, clamp(shift, -31, -1))
    return to_output(where(shift < -31, 0, scaled), node.output, fused_activation(node))


@div.requires(_ZERO_DIVISOR)
def is_divisible(node: Node, x: Expr, y: Expr) -> Expr:
    if is_quantized(node.input(1)):
        return not_equal(centred(y, node.input(1)), 0)
    return TRUE if y.dtype.kind == "f" else not_equal(y, 0)


@formula("FLOOR_MOD", kinds="fiu")
def floor_mod(node: Node, x: Expr, y: Expr) -> Expr:
    rest = remainder(x, y)
    return where(_rounded_up(rest, y), rest + y, rest)


floor_mod.requires(_ZERO_DIVISOR)(is_divisible)


@formula("FLOOR_DIV", kinds="fiu")
def floor_div(node: Node, x: Expr, y: Expr) -> Expr:
    quotient = x / y
    if x.dtype.kind != "f":
        return quotient - _rounded_up(remainder(x, y), y).cast(x.dtype)
    # LiteRT divides in float64, which does not round up to a whole number as float32 may.
    whole = floor(quotient)
    rounded_up = equal(whole, quotient) & (abs(floor_mod.plain(node, x, y)) > abs(y) * 0.5)
    return where(rounded_up & (abs(whole) <= 2**24), whole - 1, whole)


@floor_div.requires(_ZERO_DIVISOR)
def is_floor_divisible(node: Node, x: Expr, y: Expr) -> Expr:
    return not_equal(y, 0)  # LiteRT also rejects a float zero


@formula("POW", kinds="fi")
def pow_(node: Node, x: Expr, y: Expr) -> Expr:
    if y.is_constant and y.payload in (1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(y.payload))
    if x.dtype.kind == "f":
        return power(x, y)
    # With an exponent over the type's width, only -1, 0 and 1 do not overflow: parity decides.
    bits = 8 * x.dtype.itemsize
    y, result = minimum(y, (y & 1) + (bits - 2)), constant(1, x.dtype)
    for bit in range(bits.bit_length() - 1):
        result, x = where(equal(y & 1 << bit, 0), result, result * x), x * x
    return result


@pow_.requires("an integer has a negative exponent")
def has_power(node: Node, x: Expr, y: Expr) -> Expr:
    return TRUE if y.dtype.kind == "f" else y >= 0


@formula("SQUARED_DIFFERENCE", kinds="fi")
def squared_difference(node: Node, x: Expr, y: Expr) -> Expr:
    return (x - y) * (x - y)


@squared_difference.quantized
def quantized_squared_difference(node: Node, x: Expr, y: Expr) -> Expr:
    x, y, step = _to_common_scale(node, x, y, 7 if x.dtype.itemsize == 1 else 0)
    square = rescale((x - y) * (x - y), step * step / node.output.quantized.scale)
    return to_output(square, node.output)


# The direction of each comparison decides which operand results when one is NaN.
formula("MAXIMUM", kinds="fiu")(lambda node, x, y: where(x > y, x, y))
formula("MINIMUM", kinds="fiu")(lambda node, x, y: where(x < y, x, y))
formula("STABLEHLO_MAXIMUM", kinds="fiub")(lambda node, x, y: where(x < y, y, x))
formula("STABLEHLO_MINIMUM", kinds="fiub")(lambda node, x, y: where(y < x, y, x))
formula("STABLEHLO_MULTIPLY", kinds="fiu")(lambda node, x, y: x * y)
formula("STABLEHLO_ADD", kinds="fiu")(lambda node, x, y: x + y)
formula("ATAN2")(lambda node, y, x: atan2(y, x))


@in_primitives("ADD_N")
def add_n(build: Builder, node: Node, first: View, *others: View) -> View:
    """Add term by term, so that fusion can limit a kernel's size however many terms there are."""
    check_kind(node.input(0), "fiu")
    total = build.apply(widened, first)
    for term in others:
        total = build.apply(lambda so_far, x: so_far + widened(x), total, term)
    return build.apply(functools.partial(narrowed, node), total)


def _rounded_up(rest: Expr, divisor: Expr) -> Expr:
    """Return whether a truncating division rounded up, given its remainder."""
    return not_equal(rest, 0) & not_equal(rest < 0, divisor < 0)


def _quantized_sum(node: Node, combine: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
    def exact(x: Expr, y: Expr) -> Expr:
        if counts := _shifts_to_output(node):
            x, y = map(rounding_shift_right, (x.cast(INT32), y.cast(INT32)), counts)
            return to_output(combine(x, y), node.output, fused_activation(node))
        x, y, step = _to_common_scale(node, x, y, 15 if x.dtype == INT16 else 20)
        total = rescale(combine(x, y), step / node.output.quantized.scale)
        return to_output(total, node.output, fused_activation(node))

    x_scale, y_scale, scale = scales(node)
    y_scale = -y_scale if combine is operator.sub else y_scale
    return as_weighted_sum(exact, (x_scale / scale, y_scale / scale), x, y)


def _shifts_to_output(node: Node) -> list[int] | None:
    """Return each operand's right shift if all scales are powers of two and int16, else None."""
    if node.output.dtype != INT16 or not node.options["pot_scale_int16"]:
        return None
    x_power, y_power, output_power = map(power_of_two, scales(node))
    if x_power is None or y_power is None or output_power != max(x_power, y_power):
        return None
    return [min(output_power - each, 31) for each in (x_power, y_power)]


def _to_common_scale(node: Node, x: Expr, y: Expr, extra_bits: int) -> tuple[Expr, Expr, float]:
    """Rescale both operands to int32 with one common, finer scale. Return them and that scale."""
    unit = 2 * max(node.input(0).quantized.scale, node.input(1).quantized.scale)

    def rescaled(value: Expr, position: int) -> Expr:
        tensor = node.input(position)
        ratio, steps = tensor.quantized.scale / unit, centred(value, tensor)
        if ratio == 0.5 and extra_bits:
            return steps << extra_bits - 1
        return rescale(steps << extra_bits, ratio)

    return rescaled(x, 0), rescaled(y, 1), math.ldexp(unit, -extra_bits)
