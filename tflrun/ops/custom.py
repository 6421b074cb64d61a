"""Users' own operators, as NumPy functions."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.ir.graph import Node
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array, DType
from tflrun.ops.registry import F, Operation, Runtime, operations, register

DECLARED: set[str] = set()  # part of the key of a stored plan


def custom_op(name: str) -> Callable[[F], F]:
    """Declare the function for a custom operator, in every model that is loaded afterwards.

        @tflrun.custom_op("ScaledAtan")
        def scaled_atan(x, *, scale=1.0):
            return scale * np.arctan(x)

    It takes a read-only array for each input, or None for an absent one, and returns an array or a
    tuple of them. It gets the options that it names as keywords; `custom_options` is their bytes.
    """
    if not isinstance(name, str):
        raise InputError('custom_op takes the operator\'s name: @tflrun.custom_op("Name")')
    if name in operations() and not operations()[name].custom:
        raise InputError(f"{name} is a builtin operator, and cannot be replaced")

    def declare(function: F) -> F:
        # An operation with effects is never folded, so the function may keep state or be random.
        register(Operation(name, _as_reference(function), custom=True, effects=True))
        DECLARED.add(name)
        return function

    return declare


def _as_reference(function: Callable[..., Any]) -> Callable[..., list[Array]]:
    is_ufunc = isinstance(function, np.ufunc)
    parameters = {} if is_ufunc else inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def reference(runtime: Runtime, node: Node, *operands: Array | None) -> list[Array]:
        options = {k: v for k, v in node.options.items() if takes_all or k in parameters}
        if "custom_options" in parameters:
            options["custom_options"] = node.custom_options
        arrays = [None if x is None else np.broadcast_to(x, x.shape) for x in operands]  # read-only
        try:
            returned = function(*arrays, **options)
        except Error:
            raise
        except Exception as error:
            raise ModelError(f"its function raised {type(error).__name__}: {error}") from error
        results = returned if isinstance(returned, tuple) else (returned,)
        if returned is None:
            results = ()
        if len(results) != len(node.outputs):
            raise ModelError(f"its function gave {len(results)} outputs, not {len(node.outputs)}")
        return [_copied(result, t.dtype) for result, t in zip(results, node.outputs, strict=True)]

    return reference


def _copied(result: Any, dtype: DType) -> Array:
    """Copy a result into the output's type. NumPy widens freely, so wider numbers are accepted."""
    array = np.asarray(result)
    if dtype == STRING and array.dtype.kind in "SU":
        return as_strings(result)
    both_integers = array.dtype.kind in "iu" and dtype.kind in "iu"
    if not (both_integers or np.can_cast(array.dtype, dtype, "same_kind")):
        raise ModelError(f"its function gave {array.dtype}, but the output is {dtype}")
    converted = array.astype(dtype)
    if both_integers and not np.array_equal(converted, array):
        raise ModelError(f"its function gave values that do not fit {dtype}")
    return converted
