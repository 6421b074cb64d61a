"""Reads flatbuffer tables, checking every offset: Python's flatbuffers package has no verifier."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.types import Array

T = TypeVar("T")

# Offsets may be shared, so a small file could make the reader visit the same bytes almost
# endlessly. Real files share little.
_READS_PER_BYTE = 32
_INTEGERS = {code: struct.Struct(f"<{code}") for code in "bBhHiIqQ"}
_TABLE_BYTES = 16  # charged for each table, in addition to its fields


class Table:
    """A flatbuffer table. Fields are numbered in schema order, and a union takes two."""

    __slots__ = ("_bytes_left", "_slots", "content", "position")

    def __init__(self, content: memoryview, position: int, parent: Table | None = None) -> None:
        self.content, self.position = content, position
        # One counter, in a list, is shared by every table of a file.
        self._bytes_left: list[int] = (
            parent._bytes_left if parent else [_READS_PER_BYTE * len(content)]
        )
        vtable = position - _read("i", content, position)
        count = max(_read("H", content, vtable) // 2 - 2, 0)
        check_span(content, vtable + 4, 2 * count)
        self._slots: tuple[int, ...] = struct.unpack_from(f"<{count}H", content, vtable + 4)
        self.count_read(_TABLE_BYTES + 2 * count)

    @staticmethod
    def root(content: memoryview) -> Table:
        return Table(content, _read("I", content, 0))

    def count_read(self, size: int) -> None:
        self._bytes_left[0] -= size
        if self._bytes_left[0] < 0:
            raise ModelError("the file is damaged: it points at the same bytes over and over")

    @property
    def field_count(self) -> int:
        return len(self._slots)

    def has(self, field: int) -> bool:
        return field < len(self._slots) and self._slots[field] != 0

    def integer(self, field: int, code: str = "i", default: int = 0) -> int:
        """Read an integer field. `code` is its format character in `struct`."""
        slot = self._slots[field] if field < len(self._slots) else 0
        return _read(code, self.content, self.position + slot) if slot else default

    def real(self, field: int) -> float:
        bits = self.integer(field, "I")
        return float(np.uint32(bits).view(np.float32))

    def table(self, field: int) -> Table | None:
        return Table(self.content, self._target(field), self) if self.has(field) else None

    def tables(self, field: int) -> list[Table]:
        start, count = self._vector(field, 4)
        offsets = struct.unpack_from(f"<{count}I", self.content, start)
        return [
            Table(self.content, start + 4 * i + offset, self) for i, offset in enumerate(offsets)
        ]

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

    def _target(self, field: int) -> int:
        at = self.position + self._slots[field]
        return at + _read("I", self.content, at)

    def _vector(self, field: int, itemsize: int) -> tuple[int, int]:
        if not self.has(field):
            return 0, 0
        at = self._target(field)
        count = _read("I", self.content, at)
        check_span(self.content, at + 4, count * itemsize)
        self.count_read(count * itemsize)
        return at + 4, count


def pick(items: Sequence[T], index: int, kind: str) -> T:
    """Return the item at an index that the file gives, or raise if there is none."""
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it names {kind} {index}, but has {len(items)}")
    return items[index]


def check_span(content: memoryview, start: int, size: int) -> None:
    if start < 0 or start + size > len(content):
        raise ModelError(
            f"the file is truncated or damaged: it points outside its {len(content):,} bytes"
        )


def _read(code: str, content: memoryview, at: int) -> int:
    layout = _INTEGERS[code]
    if not 0 <= at <= len(content) - layout.size:
        check_span(content, at, layout.size)
    value: int = layout.unpack_from(content, at)[0]
    return value
