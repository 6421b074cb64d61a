"""Reads nnfw's environment variables for choosing backends. Arguments of `load` override them."""

import contextlib
import os
import re

from tflrun.backends.table import backend_name
from tflrun.errors import InputError
from tflrun.ops import operations

_PREFIX = "OP_BACKEND_"
_NNFW_CPU_BACKENDS = ("acl_neon", "neon", "ruy", "xnnpack")
# nnfw's operator names that differ from TFLite's by more than their case.
_NNFW_TYPES = {
    "argminmax": "ARG_MAX ARG_MIN",
    "avgpool2d": "AVERAGE_POOL_2D",
    "binaryarithmetic": "ADD SUB MUL DIV",
    "comparison": "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
    "concat": "CONCATENATION",
    "elementwiseactivation": "ELU GELU LEAKY_RELU LOGISTIC RELU RELU6 RELU_N1_TO_1 TANH",
    "elementwisebinary": "FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM",
    "elementwiseunary": "ABS CAST COS DEQUANTIZE EXP FLOOR LOG LOGICAL_NOT NEG QUANTIZE ROUND "
    "RSQRT SIN SQRT SQUARE ZEROS_LIKE",
    "pool2d": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "reduce": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
}


def preferred_backend() -> str | None:
    """Return the backend of OP_BACKEND_ALLOPS, or else the first in BACKENDS that tflrun has."""
    if name := os.environ.get(f"{_PREFIX}ALLOPS"):
        return _backend(name, f"{_PREFIX}ALLOPS")
    for name in re.findall(r"\w+", os.environ.get("BACKENDS", "")):
        with contextlib.suppress(InputError):  # other programs also set BACKENDS
            return _backend(name, "BACKENDS")
    return None


def overrides() -> dict[str | int, str]:
    overrides: dict[str | int, str] = {}
    for variable in sorted(name for name in os.environ if name.startswith(_PREFIX)):
        value, kind = os.environ[variable], variable.removeprefix(_PREFIX)
        if kind == "MAP":
            for entry in filter(None, map(str.strip, value.split(";"))):
                index, _, name = entry.partition("=")
                if not index.strip().isdecimal():
                    raise InputError(f'{variable} must look like "0=cpu;3=acl_cl", not {value!r}')
                overrides[int(index)] = _backend(name, variable)
        elif value and kind != "ALLOPS":
            overrides.update(dict.fromkeys(_types(kind, variable), _backend(value, variable)))
    return overrides


def _types(kind: str, variable: str) -> list[str]:
    wanted = kind.replace("_", "").lower()
    found = [op for op in operations() if op.replace("_", "").lower() == wanted]
    if not found and wanted not in _NNFW_TYPES:
        raise InputError(f"{variable} names no operator type; `tflrun ops` lists them")
    return found or _NNFW_TYPES[wanted].split()


def _backend(name: str, variable: str) -> str:
    try:
        return "cpu" if name.strip() in _NNFW_CPU_BACKENDS else backend_name(name.strip())
    except InputError as error:
        raise InputError(f"{variable}: {error}") from error
