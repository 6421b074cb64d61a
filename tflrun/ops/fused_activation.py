"""The activation functions that an operator's options can fuse into it."""

from enum import IntEnum
from typing import NoReturn

from tflrun.errors import ModelError
from tflrun.ir.expr import Expr
from tflrun.ir.functions import maximum, minimum, tanh
from tflrun.ir.graph import Node


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ModelError(f"{value} is not a valid Activation")


_BOUNDS = {Activation.RELU: (0, None), Activation.RELU_N1_TO_1: (-1, 1), Activation.RELU6: (0, 6)}


def fused_activation(node: Node) -> Activation:
    return Activation(node.options["fused_activation_function"])


def bounds(activation: Activation) -> tuple[int | None, int | None]:
    """Return the lower and upper limits of an activation. None means no limit."""
    return _BOUNDS.get(activation, (None, None))


def clamp_to(activation: Activation, x: Expr) -> Expr:
    """Apply only an activation's bounds. Most LiteRT operators do this, and so ignore TANH."""
    low, high = bounds(activation)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def activate(activation: Activation, x: Expr) -> Expr:
    """Apply the whole activation, as recurrent operators do."""
    if activation == Activation.SIGN_BIT:
        return (x.bitcast("int32") < 0).cast(x.dtype)
    return tanh(x) if activation == Activation.TANH else clamp_to(activation, x)
