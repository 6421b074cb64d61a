"""Activation functions as standalone operators."""

import math
from typing import Any

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir import functions
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, erf, maximum, sigmoid, where
from tflrun.ir.graph import Node
from tflrun.ir.scalar_ops import compute
from tflrun.ir.types import FLOAT32, INT16, INT32, Array
from tflrun.ir.view import lookup
from tflrun.ops.elementwise.formula import formula
from tflrun.ops.operands import centred, power_of_two, scales
from tflrun.ops.quant.fixed_point import (
    quantize_multiplier,
    rescale,
    rounding_doubling_high_mul,
    rounding_shift_right,
    shortened,
    to_output,
)
from tflrun.ops.quant.fixed_point_math import saturating_shift_left
from tflrun.ops.quant.tables import libm_function, sampled

_CUBIC, _SQRT_2_OVER_PI = 0.044715, math.sqrt(2 / math.pi)


def _rectifier(name: str, low: int, high: int | None = None) -> None:
    def plain(node: Node, x: Expr) -> Expr:
        return maximum(x, low) if high is None else clamp(x, low, high)

    def quantized(node: Node, x: Expr) -> Expr:
        x_scale, scale = scales(node)
        ends = np.array([low, np.inf if high is None else high], FLOAT32) / scale
        least, most = compute("round", FLOAT32, np.clip(ends, -(2**17), 2**17))
        steps = centred(x, node.input(0))
        steps = steps if x_scale == scale else rescale(steps, x_scale / scale)
        return to_output(clamp(steps, int(least), int(most)), node.output)

    formula(name)(plain).quantized(quantized)


_rectifier("RELU", 0)
_rectifier("RELU6", 0, 6)
_rectifier("RELU_0_TO_1", 0, 1)
_rectifier("RELU_N1_TO_1", -1, 1)


@formula("LEAKY_RELU")
def leaky_relu(node: Node, x: Expr) -> Expr:
    return where(x > 0, x, x * node.options["alpha"])


@leaky_relu.quantized
def quantized_leaky_relu(node: Node, x: Expr) -> Expr:
    (x_scale, scale), alpha = scales(node), node.options["alpha"]
    x = centred(x, node.input(0))
    leak = rescale(x, x_scale * abs(alpha) / scale)
    kept = rescale(x, x_scale / scale)
    return to_output(where(x >= 0, kept, -leak if alpha < 0 else leak), node.output)


@formula("PRELU")
def prelu(node: Node, x: Expr, alpha: Expr) -> Expr:
    return where(x >= 0, x, x * alpha)


@prelu.quantized
def quantized_prelu(node: Node, x: Expr, alpha: Expr) -> Expr:
    x_scale, alpha_scale, scale = scales(node)
    x = centred(x, node.input(0))
    leak = rescale(x * centred(alpha, node.input(1)), x_scale * alpha_scale / scale)
    return to_output(where(x >= 0, rescale(x, x_scale / scale), leak), node.output)


@formula("ELU")
def elu(node: Node, x: Expr) -> Expr:
    half = functions.tanh(x * 0.5)  # exp(x) - 1 would lose the digits of a small x
    return where(x < 0, 2 * half / (1 - half), x)


@elu.quantized
def quantized_elu(node: Node, x: Expr) -> Expr:
    return sampled(lambda real: np.where(real < 0, libm_function("expm1f")(real), real), node, x)


@formula("GELU")
def gelu(node: Node, x: Expr) -> Expr:
    if node.options["approximate"]:
        return 0.5 * x * (1 + functions.tanh(_SQRT_2_OVER_PI * (x + _CUBIC * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@gelu.quantized
def quantized_gelu(node: Node, x: Expr) -> Expr:
    def real_gelu(x: Array) -> Any:
        if node.options["approximate"]:
            return (
                0.5 * x * (1 + libm_function("tanhf")(_SQRT_2_OVER_PI * (x + _CUBIC * x * x * x)))
            )
        return 0.5 * x * libm_function("erfcf")(x * -math.sqrt(0.5))

    return sampled(real_gelu, node, x)


@formula("HARD_SWISH")
def hard_swish(node: Node, x: Expr) -> Expr:
    return x * clamp(x + 3, 0, 6) * (1 / 6)


@hard_swish.quantized
def quantized_hard_swish(node: Node, x: Expr) -> Expr:
    """Compute in int16, with x scaled by 2**7. The gate maps [-3, 3] to a fixed-point fraction."""
    x_scale, scale = map(np.float32, scales(node))
    fine, fine_scale = (centred(x, node.input(0)) << 7).cast(INT16), x_scale / 128
    gain, shift = quantize_multiplier(fine_scale / scale)
    gate_gain, gate_shift = quantize_multiplier(fine_scale / np.float32(3 / 32768))
    if x.dtype.itemsize != 1 or shift > 0:
        raise ModelError("it takes 8-bit operands, with an output scale above 1/128 of the input's")
    gate = saturating_shift_left(fine, min(max(gate_shift - 1, 0), 15))
    gate = rounding_doubling_high_mul(gate, int(shortened(gate_gain)))
    gate = saturating_shift_left(gate, 1) if gate_shift > 0 else gate
    gate = (rounding_shift_right(gate.cast(INT32), max(-gate_shift, 0)) + 2**15) >> 1
    product = gate * rounding_doubling_high_mul(fine, int(shortened(gain))).cast(INT32) / 2**15
    return to_output(rounding_shift_right(product, -shift), node.output)


@formula("LOGISTIC")
def logistic(node: Node, x: Expr) -> Expr:
    return sigmoid(x)


@logistic.quantized
def quantized_logistic(node: Node, x: Expr) -> Expr:
    if x.dtype != INT16:
        return sampled(lambda real: 1 / (1 + libm_function("expf")(-real)), node, x)
    steps = _in_table_steps(node, x, exact_powers=(-12,))
    upper = _upper_logistic(abs(steps), 9, saturated=0x7FFF << 10)
    return (where(steps >= 0, upper + 2**9, 2**25 + 2**9 - 1 - upper) >> 10).cast(INT16)


@formula("TANH")
def tanh(node: Node, x: Expr) -> Expr:
    return functions.tanh(x)


@tanh.quantized
def quantized_tanh(node: Node, x: Expr) -> Expr:
    if x.dtype != INT16:
        return sampled(libm_function("tanhf"), node, x)
    steps = _in_table_steps(node, x, exact_powers=(-12, -11))
    # tanh(x) = 2 * logistic(2 * x) - 1
    upper = _upper_logistic(abs(steps), 8, saturated=0xFFFF << 8) - 2**23
    return (where(steps >= 0, upper + 2**7, 2**7 - 1 - upper) >> 8).cast(INT16)


def _in_table_steps(node: Node, x: Expr, exact_powers: tuple[int, ...]) -> Expr:
    """Rescale an int16 input to units of 1 / (3 * 4096), which index the logistic table."""
    x_scale, scale = scales(node)
    if power_of_two(scale) != -15:
        raise ModelError(f"its int16 output must have the scale 1/32768, not {scale}")
    if (power := power_of_two(x_scale)) is not None and power in exact_powers:
        return x.cast(INT32) * (3 << power + 12)
    gain, shift = x_scale * 3 * 4096, 0
    while gain <= 32767 / 2 and shift <= 30:
        gain, shift = gain * 2, shift + 1
    if gain >= 2**16:  # |x| = 2 already saturates, and more would overflow
        return clamp(x.cast(INT32), -2, 2) * int(min(gain, 2**17))
    return (x.cast(INT32) * int(gain) + (1 << shift >> 1)) >> shift


def _upper_logistic(x: Expr, bits: int, saturated: int) -> Expr:
    """Interpolate 65536 * logistic(x / 24) for x >= 0. x and the result gain `bits` bits."""
    heights = 65536 / (1 + np.exp(np.arange(512) / -48))
    ends, middles = heights[::2], heights[1:-1:2]
    # Each segment is raised by half of its error at the midpoint.
    starts = np.round(ends[:-1] + (middles - (ends[:-1] + ends[1:]) / 2) / 2).astype(INT32)
    rises = np.append(np.diff(starts, append=0xFFFF), 0).astype(INT32)
    starts = np.append(starts << bits, saturated).astype(INT32)
    interval = x >> bits
    return lookup(starts, interval) + lookup(rises, interval) * (x & (1 << bits) - 1)
