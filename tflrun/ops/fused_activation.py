"""Fused activations."""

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
    return _BOUNDS.get(activation, (None, None))


def clamp_to(activation: Activation, x: Expr) -> Expr:
    """What most operators do with an activation: apply its bounds, and so ignore TANH."""
    low, high = bounds(activation)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def activate(activation: Activation, x: Expr) -> Expr:
    """The whole function, as recurrent operators apply it."""
    if activation == Activation.SIGN_BIT:
        return (x.bitcast("int32") < 0).cast(x.dtype)
    return tanh(x) if activation == Activation.TANH else clamp_to(activation, x)
