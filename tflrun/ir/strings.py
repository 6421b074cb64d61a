"""Converts callers' text to string tensors, which are object arrays of `bytes`."""

from typing import Any

import numpy as np

from tflrun.errors import InputError
from tflrun.ir.types import STRING, Array


def as_strings(value: Any) -> Array:
    """Convert text of any kind to an array of UTF-8 `bytes`. Leave an array of numbers as it is.

    NumPy's own string types pad with NULs, and drop them on reading. Python's strings therefore
    never pass through those types. A 0-d bytes array has no neighbours to be padded for, so all its
    bytes count, as in LiteRT: it often holds a serialized message or an encoded picture.
    """
    array = value if isinstance(value, np.ndarray) else np.array(value, STRING)
    if array.dtype.kind not in "OSUT":
        return array
    whole = array.dtype.kind == "S" and not array.ndim
    if array.dtype.kind == "S" and not whole:
        return array.astype(STRING)
    items = [array.tobytes()] if whole else array.ravel().tolist()
    if set(map(type, items)) != {bytes}:
        items = [_as_bytes(item) for item in items]
    elif not whole:
        return array
    return np.array(items, STRING).reshape(array.shape)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="replace")
    if isinstance(item, bytes):
        return bytes(item)
    raise InputError("an input of strings holds something other than text")
