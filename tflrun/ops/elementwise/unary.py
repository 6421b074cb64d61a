"""Mathematical functions of one operand."""

import numpy as np

from tflrun.ir import functions
from tflrun.ir.expr import TRUE, Expr, constant
from tflrun.ir.functions import clamp, equal, sqrt, where
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32, INT16, INT32, Array
from tflrun.ops.elementwise.formula import formula
from tflrun.ops.operands import centred, is_quantized, scales
from tflrun.ops.quant.fixed_point import (
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rescale,
    to_output,
)
from tflrun.ops.quant.fixed_point_math import inverse_sqrt
from tflrun.ops.quant.tables import libm_function, sampled

formula("SIN")(lambda node, x: functions.sin(x))
formula("COS")(lambda node, x: functions.cos(x))
formula("FLOOR")(lambda node, x: functions.floor(x))
formula("CEIL")(lambda node, x: functions.ceil(x))
formula("ROUND")(lambda node, x: functions.round_to_even(x))
formula("SQUARE")(lambda node, x: x * x)
formula("SIGN", kinds="fi")(lambda node, x: where(x > 0, 1, where(x < 0, -1, abs(x))))
formula("NEG", kinds="fi")(lambda node, x: -x)


@formula("ABS", kinds="fi")
def absolute(node: Node, x: Expr) -> Expr:
    return abs(x)


@absolute.quantized
def quantized_absolute(node: Node, x: Expr) -> Expr:
    x_scale, scale = scales(node)
    return to_output(rescale(abs(centred(x, node.input(0))), x_scale / scale), node.output)


@formula("EXP")
def exp(node: Node, x: Expr) -> Expr:
    return functions.exp(x)


@exp.quantized
def quantized_exp(node: Node, x: Expr) -> Expr:
    return sampled(libm_function("expf"), node, x)


@formula("LOG")
def log(node: Node, x: Expr) -> Expr:
    return functions.log(x)


@log.quantized
def quantized_log(node: Node, x: Expr) -> Expr:
    output = node.output.quantized
    least = (np.iinfo(x.dtype).min - output.zero_point) * np.float32(output.scale)
    return sampled(lambda real: np.where(real > 0, libm_function("logf")(real), least), node, x)


@formula("SQRT")
def root(node: Node, x: Expr) -> Expr:
    return sqrt(x)


@root.quantized
def quantized_root(node: Node, x: Expr) -> Expr:
    """Take the root in float32, and truncate it as LiteRT does."""
    x_scale, scale = scales(node)
    steps = sqrt(centred(x, node.input(0)).cast(FLOAT32) * x_scale) / scale
    return to_output(clamp(steps, 0, 2**16).cast(INT32), node.output)


@formula("RSQRT")
def inverse_root(node: Node, x: Expr) -> Expr:
    return 1 / sqrt(x)


@inverse_root.quantized
def quantized_inverse_root(node: Node, x: Expr) -> Expr:
    (x_scale, scale), most = scales(node), np.iinfo(x.dtype).max

    def real_inverse_root(real: Array) -> Array:
        return np.where(real > 0, 1 / np.sqrt(real), most * np.float32(scale))

    if x.dtype == INT16:
        return sampled(real_inverse_root, node, x)
    steps, extra_bits = centred(x, node.input(0)), 20
    significand, shift = inverse_sqrt(steps)
    one = constant(1, INT32)
    fine = multiply_by_quantized_multiplier(one, significand, shift + extra_bits)
    gain, exponent = quantize_multiplier(1 / (np.sqrt(x_scale) * scale))
    result = multiply_by_quantized_multiplier(fine, gain, max(exponent - extra_bits, -31))
    return where(equal(steps, 0), most, to_output(result, node.output))


@root.requires("a quantized operand is negative")
@inverse_root.requires("a quantized operand is negative")
def has_root(node: Node, x: Expr) -> Expr:
    if not is_quantized(node.input(0)):
        return TRUE
    zero = node.input(0).quantized.zero_point
    return TRUE if zero == np.iinfo(x.dtype).min else x >= zero
