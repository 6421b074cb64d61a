"""The functions that a formula can call, in addition to the operators of `Expr`."""

from collections.abc import Callable

from tflrun.errors import OperandError
from tflrun.ir.expr import Expr, Term, binary, operate, unify
from tflrun.ir.types import BOOL


def _unary(op: str) -> Callable[[Expr], Expr]:
    return lambda x: operate(op, x.dtype, x)


def _binary(op: str) -> Callable[[Term, Term], Expr]:
    return lambda a, b: binary(op, a, b)


floor, ceil = _unary("floor"), _unary("ceil")
round_to_even, round_away = _unary("rint"), _unary("round")
sqrt, exp, log = _unary("sqrt"), _unary("exp"), _unary("log")
sin, cos, tanh, erf = _unary("sin"), _unary("cos"), _unary("tanh"), _unary("erf")
count_leading_zeros = _unary("clz")
minimum, maximum = _binary("min"), _binary("max")
remainder, power, atan2 = _binary("rem"), _binary("pow"), _binary("atan2")


def equal(a: Term, b: Term) -> Expr:
    return binary("eq", a, b, BOOL)


def not_equal(a: Term, b: Term) -> Expr:
    return binary("ne", a, b, BOOL)


def where(condition: Expr, then: Term, otherwise: Term) -> Expr:
    if condition.dtype != BOOL:
        raise OperandError(f"a condition must be bool, not {condition.dtype}")
    a, b = unify(then, otherwise)
    return operate("where", a.dtype, condition, a, b)


def clamp(x: Expr, low: Term, high: Term) -> Expr:
    return minimum(maximum(x, low), high)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))
