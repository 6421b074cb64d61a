"""Emits scalar expressions in OpenCL C. `ir/scalar_ops.py` says what each must compute."""

from collections.abc import Sequence

import numpy as np

from tflrun.ir.expr import Expr
from tflrun.ir.types import BOOL, FLOAT16, FLOAT32, DType

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_FLOAT_FUNCTIONS = {"abs": "fabs", "rem": "fmod"}  # the rest have OpenCL's own names
_ROUNDS_NOTHING = ("min", "max", "neg", "abs", "where", "bitcast")


def stored_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def register_type(dtype: DType) -> str:
    return "bool" if dtype == BOOL else "float" if dtype == FLOAT16 else stored_type(dtype)


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "f":
        if np.isfinite(value):
            return f"({float(value).hex()}{'f' * (dtype.itemsize < 8)})"
        name = "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return f"({register_type(dtype)})({name})"
    number = int(value)
    if -(2**31) < number < 2**31:
        return f"({number})" if dtype == np.int32 else f"({register_type(dtype)})({number})"
    return f"({register_type(dtype)}){number % 2**64:#x}ul"


def emit_operation(expr: Expr, args: Sequence[str]) -> str:
    """Emit one operation, on arguments that are names or literals."""
    op, dtype = expr.op, expr.dtype
    if op == "linear":
        weights, offset = expr.payload
        terms = [a if w == 1 else f"{a} * {w}" for a, w in zip(args, weights, strict=True)]
        return " + ".join([*terms, str(offset)] if offset else terms)
    if op in ("quotient", "modulo"):
        return f"(uint){args[0]} {'/' if op == 'quotient' else '%'} {expr.payload}u"
    if op == "bounded":
        return args[0]
    if op == "div" and dtype == FLOAT32 and any(arg.op == "exp" for arg in expr.args[1].args):
        return f"divide_closely({args[0]}, {args[1]})"
    text = _operation(op, args, expr.args[-1].dtype, dtype)
    return f"round_to_half({text})" if dtype == FLOAT16 and op not in _ROUNDS_NOTHING else text


def combination(op: str, dtype: DType) -> str:
    """Emit a reduction's step, as the body of a macro with the parameters a and b."""
    return f"({_operation(op, ['(a)', '(b)'], dtype, dtype)})"


def _operation(op: str, args: Sequence[str], operand: DType, result: DType) -> str:
    a, b = args[0], args[-1]
    if op == "where":
        return f"{a} ? {args[1]} : {b}"
    if op == "cast":
        return _cast(a, operand, result)
    if op == "bitcast":
        return _bitcast(a, operand, result)
    if op in ("min", "max"):
        return f"{op.upper()}IMUM({a}, {b})"
    if operand.kind != "f":
        return _integer_operation(op, a, b, operand)
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    if op == "div":
        return f"divide({a}, {b})" if operand.itemsize < 8 else f"{a} / {b}"
    if op == "sqrt" and operand.itemsize < 8:
        return f"square_root({a})"
    return f"-{a}" if op == "neg" else f"{_FLOAT_FUNCTIONS.get(op, op)}({', '.join(args)})"


def _integer_operation(op: str, a: str, b: str, dtype: DType) -> str:
    # Signed overflow is undefined in C, so whatever may wrap is done unsigned.
    wide = "(ulong)" if dtype.itemsize == 8 else "(uint)"
    if op in ("add", "sub", "mul", "shl"):
        return f"{wide}{a} {_INFIX[op]} {wide}{b}"
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    if op in ("div", "rem"):
        # Dividing by 0 traps on some devices, and so does dividing the smallest integer by -1.
        by_minus_one = f"{b} == -1" if dtype.kind == "i" else "false"
        safe = f"({b} == 0 || {by_minus_one} ? 1 : {b})"
        if op == "rem":
            return f"{a} % {safe}"
        return f"{by_minus_one} ? ({register_type(dtype)})(0 - {wide}{a}) : {a} / {safe}"
    if op == "not":
        return f"!{a}" if dtype == BOOL else f"~{a}"
    return f"0 - {wide}{a}" if op == "neg" else f"{op}({a})"


def _cast(x: str, source: DType, target: DType) -> str:
    if target == BOOL:
        return f"{x} != 0"
    if source.kind == "f" and target.kind != "f":
        # Mesa 25 crashes if the test for NaN is outside the conversion.
        return f"convert_{stored_type(target)}_sat_rtz({x} != {x} ? 0 : {x})"
    return f"({register_type(target)}){x}"


def _bitcast(x: str, source: DType, target: DType) -> str:
    if source == FLOAT16:
        return f"as_{stored_type(target)}(bits_of_half({x}))"
    if target == FLOAT16:
        return f"half_of_bits({x})"
    return f"as_{stored_type(target)}(({stored_type(source)}){x})"


def multiply_add(dtype: DType, has_fma: bool) -> str:
    """Emit x * w + acc, as the body of a macro."""
    if dtype == FLOAT32:
        return "fma(x, w, acc)" if has_fma else "mad(x, w, acc)"
    if dtype.kind == "f":
        return "((x) * (w) + (acc))"
    wide = "(ulong)" if dtype.itemsize == 8 else "(uint)"
    return f"({wide}(x) * {wide}(w) + {wide}(acc))"
