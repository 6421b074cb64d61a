"""The int16 activations of integer LSTMs, as tables. Each replaces about 200 operations."""

from collections.abc import Callable
from functools import cache

import numpy as np

from tflrun.ir.evaluate import apply
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp
from tflrun.ir.index import clamped
from tflrun.ir.types import INT16
from tflrun.ir.view import View
from tflrun.ops.quant import fixed_point_math

GATE_INTEGER_BITS = 3
_LEAST, _MOST = -(2**15), 2**15 - 1


def logistic(x: Expr) -> Expr:
    return _table(fixed_point_math.logistic, GATE_INTEGER_BITS)[clamped(x, _LEAST, _MOST) - _LEAST]


def tanh(x: Expr, integer_bits: int = GATE_INTEGER_BITS) -> Expr:
    return _table(fixed_point_math.tanh, integer_bits)[clamped(x, _LEAST, _MOST) - _LEAST]


def saturated(x: Expr) -> Expr:
    return clamp(x, _LEAST, _MOST).cast(INT16)


@cache
def _table(function: Callable[[Expr, int], Expr], integer_bits: int) -> View:
    """Tabulate a function. The cache makes all steps and layers share one buffer."""
    every = np.arange(_LEAST, _MOST + 1, dtype=INT16)
    return View.of(apply(lambda x: function(x, integer_bits), every))
