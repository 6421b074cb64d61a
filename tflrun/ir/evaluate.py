"""Evaluates expressions on NumPy arrays."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, variable, walk
from tflrun.ir.layout import common_shape
from tflrun.ir.reduction import Reduction
from tflrun.ir.scalar_ops import NUMPY, compute
from tflrun.ir.types import INT32, Array, Shape
from tflrun.ir.view import Load
from tflrun.limits import check_bytes

Formula = Callable[..., Expr]


def apply(formula: Formula, *operands: Array) -> Array:
    """Evaluate an elementwise formula on arrays that broadcast together."""
    arrays = {f"x{position}": np.asarray(array) for position, array in enumerate(operands)}
    traced = formula(*(variable(name, array.dtype) for name, array in arrays.items()))
    shape = common_shape(*(array.shape for array in arrays.values()))
    check_bytes(math.prod(shape) * traced.dtype.itemsize)
    (result,) = evaluate([traced], arrays)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def position_grid(shape: Shape) -> dict[str, Array]:
    """Return a kernel's coordinates, as arrays that broadcast to its shape plus one last axis."""
    axes = np.indices((*shape, 1), INT32, sparse=True)
    return {f"i{axis}": positions for axis, positions in enumerate(axes[:-1])}


def evaluate(
    roots: Sequence[Expr],
    variables: Mapping[str, Array],
    memory: Mapping[Buffer, Array] | None = None,
) -> list[Array]:
    """Return the value of each root. Reductions use the last axis, so variables must leave it 1."""
    order = list(walk(roots))
    uses = Counter([*roots, *(arg for expr in order for arg in expr.args)])
    values: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for expr in order:
            operands = [values[arg] for arg in expr.args]
            values[expr] = np.asarray(_value(expr, operands, variables, memory or {}))
            for arg in expr.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
    return [values[root] for root in roots]


def _value(
    expr: Expr, args: list[Array], variables: Mapping[str, Array], memory: Mapping[Buffer, Array]
) -> Any:
    if isinstance(expr, Load):
        storage = memory[expr.payload] if expr.payload.data is None else expr.payload.data
        if expr.mask is TRUE:
            return storage[args[0]]
        return np.where(args[1], storage[np.where(args[1], args[0], 0)], expr.dtype.type(0))
    if isinstance(expr, Reduction):
        body = np.broadcast_to(args[0], (*args[0].shape[:-1], expr.extent))
        combine: Any = NUMPY[expr.combine]
        return combine.reduce(body, axis=-1, dtype=expr.dtype, keepdims=True)
    match expr.op:
        case "constant":
            return np.asarray(expr.payload, expr.dtype)
        case "variable":
            return variables[expr.payload]
        case "coordinate":
            name, extent = expr.payload
            return variables[name] if name in variables else np.arange(extent, dtype=INT32)
        case "linear":
            weights, offset = expr.payload
            return sum(weight * arg for weight, arg in zip(weights, args, strict=True)) + offset
        case "quotient":
            return args[0] // expr.payload
        case "modulo":
            return args[0] % expr.payload
        case "bounded":
            return args[0]
    return compute(expr.op, expr.dtype, *args)
