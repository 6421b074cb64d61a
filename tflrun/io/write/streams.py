"""Files that collect a stream's results. Each is complete and valid even if the stream fails."""

from __future__ import annotations

import io
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from numpy.lib import format as npy

from tflrun.errors import InputError
from tflrun.io.write.files import array_files, naming_write_errors, replacing
from tflrun.ir.types import STRING, Array

_LEAST_ALONE = 1 << 16  # bytes; smaller pieces are joined, to save system calls


class _Growing(ABC):
    """A file of `count` results, which replaces `path` when it is closed."""

    def __init__(self, path: Path) -> None:
        self._path, self._closing, self.count = path, ExitStack(), 0
        self._file = self._closing.enter_context(replacing(path))

    def close(self, keep_empty: bool = False) -> None:
        with suppress(_NoResults), self._closing:
            if not (self.count or keep_empty):
                raise _NoResults
            self._finish()

    @abstractmethod
    def _finish(self) -> None: ...


class RecordsFile(_Growing):
    """Text or bytes, after an optional header. Each record is written whole or not at all."""

    def __init__(self, path: Path, header: str = "") -> None:
        super().__init__(path)
        self._appender = _Appender(self._file)
        self._append(header.encode())

    def extend(self, records: Iterable[str | bytes]) -> None:
        held, size = list[bytes](), 0
        try:
            for record in records:
                held.append(record.encode(errors="replace") if isinstance(record, str) else record)
                if (size := size + len(held[-1])) >= _LEAST_ALONE:
                    full, held, size = held, [], 0
                    self._append(*full, count=len(full))
        finally:  # the records before a failing one are kept
            self._append(*held, count=len(held))

    def _append(self, *pieces: bytes, count: int = 0) -> None:
        with naming_write_errors(self._path):
            self._appender.write(b"".join(pieces))
        self._appender.commit()
        self.count += count

    def _finish(self) -> None:
        self._appender.rewind()


class ArraysFile(_Growing):
    """An .npy or .npz whose arrays grow along a new first axis.

    An .npz's arrays are kept in temporary files in the same folder, since /tmp may be in memory.
    """

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        super().__init__(path)
        self._names, self._archived = names, path.suffix.lower() != ".npy"
        self._appenders: list[_Appender] = []
        self._first: Sequence[Array] = ()

    def extend(self, samples: Sequence[Sequence[Array]]) -> None:
        """Append samples, each with an array for each name."""
        with naming_write_errors(self._path):
            if not self._appenders:
                self._begin(samples[0])
            columns, alike = list(zip(*samples, strict=True)), len(samples)
            for column, first in zip(columns, self._first, strict=True):
                shapes = [array.shape for array in column[:alike]]
                if shapes.count(first.shape) < alike:
                    alike = next(i for i, shape in enumerate(shapes) if shape != first.shape)
            for appender, column in zip(self._appenders, columns, strict=True):
                for piece in _pieces(column[:alike]):
                    appender.write(piece)
        for appender in self._appenders:
            appender.commit()
        self.count += alike
        if alike < len(samples):
            raise InputError(
                f"the outputs change shape at sample {self.count}, so they cannot be stacked:"
                " write a .jsonl file"
            )

    def _begin(self, first: Sequence[Array]) -> None:
        if any(array.dtype == STRING for array in first):
            raise InputError("strings cannot be stacked: write a .jsonl file")
        self._first = first
        for array in first:
            file: IO[bytes] = self._file
            if self._archived:
                file = self._closing.enter_context(TemporaryFile(dir=self._path.parent))  # noqa: SIM115
            self._appenders.append(_Appender(file))
            self._appenders[-1].write(self._header(array))

    def _finish(self) -> None:
        for appender, first in zip(self._appenders, self._first, strict=True):
            appender.rewind()
            appender.write(self._header(first))
        if self._archived:
            members = array_files(self._file, self._path, self._names)
            for member, appender in zip(members, self._appenders, strict=True):
                appender.rewind()
                shutil.copyfileobj(appender.file, member, 1 << 20)

    def _header(self, sample: Array) -> bytes:
        """Build the .npy header. NumPy pads it to a fixed length, so it can be rewritten."""
        header, shape = io.BytesIO(), (self.count, *sample.shape)
        fields = {"descr": sample.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(header, fields)
        return header.getvalue()


class _Appender:
    """Appends unbuffered. `rewind` drops what follows the last commit, as after a full disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._size = file, 0

    def write(self, data: bytes | memoryview) -> None:
        left = memoryview(data)
        while left:
            left = left[os.write(self.file.fileno(), left) :]

    def commit(self) -> None:
        self._size = os.lseek(self.file.fileno(), 0, os.SEEK_CUR)

    def rewind(self) -> None:
        os.ftruncate(self.file.fileno(), self._size)
        os.lseek(self.file.fileno(), 0, os.SEEK_SET)


class _NoResults(Exception):
    pass


def _pieces(arrays: Sequence[Array]) -> list[bytes] | list[memoryview]:
    if arrays and arrays[0].nbytes >= _LEAST_ALONE:
        return [array.ravel().view("u1").data for array in arrays]
    return [b"".join([array.tobytes() for array in arrays])]
