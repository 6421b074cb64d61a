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
    if (kind := array.dtype.kind) == "S":
        return array.astype(STRING) if array.ndim else np.array(array.tobytes(), STRING)
    if kind not in "OUT":
        return array
    items = array.ravel().tolist()
    if (types := set(map(type, items))) == {bytes}:
        return array
    if types == {str}:
        items = [item.encode("utf-8", "replace") for item in items]
    else:
        items = [*map(_as_bytes, items)]
    return np.array(items, STRING).reshape(array.shape)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="replace")
    if isinstance(item, bytes):
        return bytes(item)
    raise InputError("an input of strings holds something other than text")
