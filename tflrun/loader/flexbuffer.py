"""Reads a custom operator's options, when they are a FlexBuffers map."""

import struct
from typing import Any

# Offsets may be shared or circular, so a few bytes can describe an endless tree.
_VALUES_PER_BYTE = 2
_DAMAGE = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


def read_custom_options(payload: bytes) -> dict[str, Any]:
    """Return the options as a dictionary. It is empty if the bytes are in any other format."""
    from flatbuffers import flexbuffers  # late: most models have no custom operator

    budget = _VALUES_PER_BYTE * len(payload)

    def spend(amount: int) -> None:
        nonlocal budget
        budget -= amount
        if budget < 0:
            raise ValueError("more values than bytes")

    def value(reference: Any) -> Any:
        if reference.IsMap:
            entries = reference.AsMap
            spend(1 + len(entries))
            keys = [key.AsKey for key in entries.Keys]
            spend(sum(map(len, keys)) // 64)
            return dict(zip(keys, map(value, entries.Values), strict=True))
        if reference.IsVector:
            spend(1 + len(reference.AsVector))
            return [value(item) for item in reference.AsVector]
        spend(len(reference) // 64 if reference.IsTypedVector else 0)
        return reference.Value

    try:
        root = flexbuffers.GetRoot(payload)
        return dict(value(root)) if root.IsMap else {}
    except (*_DAMAGE, struct.error):
        return {}
