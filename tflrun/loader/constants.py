"""Decodes a constant tensor's bytes, without a copy where NumPy has its type."""

from functools import cache

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.quantization import unpack
from tflrun.ir.types import FLOAT32, INT8, STRING, UINT8, Array, DType

# The types that NumPy lacks, and a NumPy type that holds each one's values exactly.
_WIDENED = {
    "INT2": INT8,
    "INT4": INT8,
    "UINT4": UINT8,
    "BFLOAT16": FLOAT32,
    "FLOAT8_E4M3FN": FLOAT32,
    "FLOAT8_E5M2": FLOAT32,
    "STRING": STRING,
    "RESOURCE": STRING,
    "VARIANT": STRING,
}
PACKED_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}


@cache
def numpy_type(stored_as: str) -> DType:
    return _WIDENED[stored_as] if stored_as in _WIDENED else np.dtype(stored_as.lower())


def decode(payload: memoryview, stored_as: str, count: int) -> Array:
    """Return the payload's first `count` elements as a flat array, or fewer if it is short."""
    dtype = numpy_type(stored_as)
    if stored_as == "STRING":
        return _strings(payload)[:count]
    if dtype == STRING:
        raise ModelError(f"a {stored_as} cannot be a constant")
    if bits := PACKED_BITS.get(stored_as):
        return unpack(_first(payload, dtype, count), bits)[:count]
    if stored_as == "BFLOAT16":
        return (_first(payload, np.dtype(np.uint16), count).astype(np.uint32) << 16).view(FLOAT32)
    if stored_as.startswith("FLOAT8"):
        return _float8_values(stored_as)[_first(payload, UINT8, count)]
    return _first(payload, dtype, count)


def _first(payload: memoryview, dtype: DType, count: int) -> Array:
    values = np.frombuffer(payload, dtype, min(count, len(payload) // dtype.itemsize))
    if dtype.kind == "b":  # kernels assume that a bool is 0 or 1
        return np.not_equal(values.view(UINT8), 0)
    return values if values.flags.aligned else values.copy()


@cache
def _float8_values(stored_as: str) -> Array:
    """Return the float32 value of each of the 256 bytes."""
    codes = np.arange(256, dtype=np.uint16)
    if stored_as == "FLOAT8_E5M2":  # the upper half of a float16
        return (codes << 8).view(np.float16).astype(FLOAT32)
    # Read as a float16, the bits have an exponent bias that is 8 too large. E4M3FN has no infinity.
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
    values: Array = halves.astype(FLOAT32) * 2**8
    values[[0x7F, 0xFF]] = np.nan
    return values


def _strings(payload: memoryview) -> Array:
    """Decode a string tensor, which stores a count, then count + 1 offsets, then the bytes."""
    words = np.frombuffer(payload, np.int32, len(payload) // 4)
    count = int(words[0]) if words.size else -1
    offsets = words[1 : count + 2].tolist()
    whole = count >= 0 and len(offsets) == count + 1
    if not whole or offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(payload):
        raise ModelError("its string table is damaged")
    strings = np.empty(count, STRING)
    strings[:] = [bytes(payload[offsets[i] : offsets[i + 1]]) for i in range(count)]
    return strings
