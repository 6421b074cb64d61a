"""Writes plain data to bytes and back, for the caches: JSON, followed by the bytes of its arrays.

It takes numbers, text, bytes, lists, tuples, dictionaries, NumPy arrays and types, and records:
named tuples and dataclasses. Unlike pickle, it can only build the record types that it is given.
"""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

_SCALARS = {type(None), bool, int, float, str}


def encode(value: object) -> bytes:
    """A dataclass is stored as the fields that its constructor takes."""
    blobs = bytearray()

    def blob(content: bytes) -> list[int]:
        blobs.extend(content)
        return [len(blobs) - len(content), len(blobs)]

    def trees(items: Iterable[Any]) -> list[Any]:
        return [item if type(item) in _SCALARS else tree(item) for item in items]

    def tree(item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if isinstance(item, tuple):
            return {type(item).__name__: trees(item)}
        if isinstance(item, list):
            return trees(item)
        if is_dataclass(item):
            parts = [getattr(item, field.name) for field in fields(item) if field.init]
            return {type(item).__name__: trees(parts)}
        if isinstance(item, dict):
            return {"dict": [[tree(key), tree(part)] for key, part in item.items()]}
        if isinstance(item, bytes):
            return {"bytes": blob(item)}
        if isinstance(item, np.dtype):
            return {"dtype": item.str}
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            return {"objects": [item.shape, tree(item.ravel().tolist())]}
        if isinstance(item, np.ndarray) and item.size > 1 and not any(item.strides):
            return {"broadcast": [tree(np.array(item.flat[0])), item.shape]}
        if isinstance(item, np.ndarray):
            content = item.tobytes()  # a model's state is often megabytes of zeros
            place = blob(content) if content.count(0) < len(content) else None
            return {"array": [item.shape, item.dtype.str, place]}
        raise TypeError(f"a {type(item).__name__} cannot be stored")

    text = json.dumps(tree(value), separators=(",", ":"), check_circular=False)
    return text.encode() + b"\n" + blobs


def decode(content: bytes, record_types: Iterable[type]) -> Any:
    """Invert `encode`. Arrays come back read-only."""
    text, _, blobs = content.partition(b"\n")
    records = {record.__name__: record for record in record_types}

    def built(tagged: dict[str, Any]) -> Any:
        ((tag, parts),) = tagged.items()
        if tag == "tuple":
            return tuple(parts)
        if tag in records:
            return records[tag](*parts)
        if tag == "bytes":
            return blobs[slice(*parts)]
        if tag in ("dict", "dtype"):
            return dict(parts) if tag == "dict" else np.dtype(parts)
        if tag == "broadcast":
            return np.broadcast_to(*parts)
        if tag == "objects":
            array = np.array(parts[1], object).reshape(parts[0])
        else:
            shape, dtype, place = parts
            array = np.frombuffer(blobs[slice(*place)], dtype) if place else np.zeros(shape, dtype)
            array = array.reshape(shape)
        array.flags.writeable = False
        return array

    return json.loads(text, object_hook=built)
