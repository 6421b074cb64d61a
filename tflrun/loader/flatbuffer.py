"""Reads flatbuffer tables, checking every offset: Python's flatbuffers package has no verifier."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.types import Array

T = TypeVar("T")

# Offsets may be shared, so a small file can name one part without end. Real files share little.
_READS_PER_BYTE = 32
_TABLE_BYTES = 16  # what a table counts for, beside its fields


@dataclass(slots=True)
class _Allowance:
    bytes_left: int


class Table:
    """Fields go by their position in the schema, where a union takes two."""

    __slots__ = ("_allowance", "_slots", "content", "position")

    def __init__(
        self, content: memoryview, position: int, allowance: _Allowance | None = None
    ) -> None:
        self.content, self.position = content, position
        self._allowance = allowance or _Allowance(_READS_PER_BYTE * len(content))
        vtable = position - _unpack("<i", content, position)[0]
        count = max(_unpack("<H", content, vtable)[0] // 2 - 2, 0)
        self._slots = _unpack(f"<{count}H", content, vtable + 4)
        self.count_read(_TABLE_BYTES + 2 * count)

    @staticmethod
    def root(content: memoryview) -> Table:
        return Table(content, _unpack("<I", content, 0)[0])

    def count_read(self, size: int) -> None:
        self._allowance.bytes_left -= size
        if self._allowance.bytes_left < 0:
            raise ModelError("the file is damaged: it points at the same bytes over and over")

    @property
    def field_count(self) -> int:
        return len(self._slots)

    def has(self, field: int) -> bool:
        return field < len(self._slots) and self._slots[field] != 0

    def integer(self, field: int, code: str = "i", default: int = 0) -> int:
        """`code` is a format character of `struct`."""
        if not self.has(field):
            return default
        return int(_unpack("<" + code, self.content, self.position + self._slots[field])[0])

    def real(self, field: int) -> float:
        bits = self.integer(field, "I")
        return float(np.uint32(bits).view(np.float32))

    def table(self, field: int) -> Table | None:
        return self._at(self._target(field)) if self.has(field) else None

    def tables(self, field: int) -> list[Table]:
        start, count = self._vector(field, 4)
        offsets = struct.unpack_from(f"<{count}I", self.content, start)
        return [self._at(start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def length(self, field: int) -> int:
        return self._vector(field, 1)[1]

    def integers(self, field: int) -> tuple[int, ...]:
        start, count = self._vector(field, 4)
        return struct.unpack_from(f"<{count}i", self.content, start)

    def array(self, field: int, dtype: type[np.generic]) -> Array:
        start, count = self._vector(field, np.dtype(dtype).itemsize)
        return np.frombuffer(self.content, dtype, count, start)

    def raw(self, field: int) -> memoryview:
        start, count = self._vector(field, 1)
        return self.content[start : start + count]

    def text(self, field: int) -> str:
        return str(self.raw(field), "utf-8", "replace")

    def _at(self, position: int) -> Table:
        return Table(self.content, position, self._allowance)

    def _target(self, field: int) -> int:
        at: int = self.position + self._slots[field]
        return at + int(_unpack("<I", self.content, at)[0])

    def _vector(self, field: int, itemsize: int) -> tuple[int, int]:
        if not self.has(field):
            return 0, 0
        at = self._target(field)
        count: int = _unpack("<I", self.content, at)[0]
        check_span(self.content, at + 4, count * itemsize)
        self.count_read(count * itemsize)
        return at + 4, count


def pick(items: Sequence[T], index: int, kind: str) -> T:
    """The item that a file names by its index."""
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it names {kind} {index}, but has {len(items)}")
    return items[index]


def check_span(content: memoryview, start: int, size: int) -> None:
    if start < 0 or start + size > len(content):
        raise ModelError(
            f"the file is truncated or damaged: it points outside its {len(content):,} bytes"
        )


def _unpack(layout: str, content: memoryview, at: int) -> tuple[Any, ...]:
    check_span(content, at, struct.calcsize(layout))
    return struct.unpack_from(layout, content, at)
