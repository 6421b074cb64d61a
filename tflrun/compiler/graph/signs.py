"""Finds the float tensors that cannot be negative, and those that stay clear of zero.

`sensitivity` uses this to tell `rsqrt(variance + epsilon)`, which noise does not disturb, from
`rsqrt(convolution + epsilon)`, which noise can turn into NaN.
"""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from tflrun.ir.graph import Node, Tensor


class Sign(Enum):
    ANY = auto()
    NON_NEGATIVE = auto()
    NORM = auto()  # the root of SQUARES
    SQUARES = auto()  # a sum of squares or a variance, in which noise is squared too
    CLEAR = auto()  # positive, and far larger than any noise in it


# The least constant that, when added, lifts a value of each sign clear of zero.
_EPSILONS = {Sign.SQUARES: 1e-6, Sign.NORM: 1e-3, Sign.NON_NEGATIVE: 0.1}
_RESULTS = {
    **dict.fromkeys(["EXP", "LOGISTIC", "SOFTMAX"], Sign.CLEAR),
    **dict.fromkeys(["SQUARE", "SQUARED_DIFFERENCE"], Sign.SQUARES),
    **dict.fromkeys(["ABS", "RELU", "RELU6", "RELU_0_TO_1"], Sign.NON_NEGATIVE),
}
_KEEP_SIGN = {
    "AVERAGE_POOL_2D", "BROADCAST_TO", "EXPAND_DIMS", "MAX_POOL_2D", "MEAN", "REDUCE_MAX",
    "RESHAPE", "SQUEEZE", "SUM", "TILE", "TRANSPOSE",
}  # fmt: skip


def signs(nodes: Sequence[Node]) -> dict[Tensor, Sign]:
    """Return the sign of each float result of `nodes`, which must be in execution order."""
    known: dict[Tensor, Sign] = {}
    for node in nodes:
        operands = [tensor for tensor in node.inputs if tensor]
        if operands and len(node.outputs) == 1 and node.output.dtype.kind == "f":
            known[node.output] = _result(node.op, operands, known)
    return known


def _result(op: str, operands: Sequence[Tensor], known: dict[Tensor, Sign]) -> Sign:
    first = known.get(operands[0], Sign.ANY)
    if op in _RESULTS:
        return _RESULTS[op]
    if op in _KEEP_SIGN:
        return first
    if op == "SQRT":
        return {Sign.SQUARES: Sign.NORM, Sign.CLEAR: Sign.CLEAR}.get(first, Sign.NON_NEGATIVE)
    if len(operands) != 2:
        return Sign.ANY
    a, b = operands
    if a.data is not None and op in ("ADD", "MAXIMUM", "MUL"):
        a, b = b, a
    if b.data is not None and b.dtype.kind == "f" and b.data.size:
        return _with_constant(op, known.get(a, Sign.ANY), b.data.min(), b.data.max())
    if op == "MUL" and a is b:
        return Sign.SQUARES
    alike = first is known.get(b, Sign.ANY)
    is_variance = op == "SUB" and first is Sign.SQUARES  # mean(x * x) - mean(x) ** 2
    return first if alike and (op == "ADD" or is_variance) else Sign.ANY


def _with_constant(op: str, sign: Sign, least: float, most: float) -> Sign:
    if op == "POW" and least == most == 2:
        return Sign.SQUARES
    if op in ("MUL", "DIV") and least > 0:
        return sign
    if op in ("ADD", "MAXIMUM") and least >= 0:
        if op == "MAXIMUM" and sign is Sign.ANY:
            sign = Sign.NON_NEGATIVE
        lifted = sign in _EPSILONS and np.float32(least) >= np.float32(_EPSILONS[sign])
        return Sign.CLEAR if lifted else sign
    return Sign.ANY
