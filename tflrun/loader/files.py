"""Opens a model's file, and the files of weights that it names."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from tflrun.errors import InputError, ModelError
from tflrun.loader.flatbuffer import Table

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

# A mapped file must not change while it is in use, so one that is quick to read is read.
_SMALLEST_MAPPED = 4 << 20
_PLAIN_PACKINGS = ("", "unpacked")


def open_model(source: Source) -> tuple[memoryview, Path | None]:
    """The bytes, and the folder that they came from."""
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source)), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path or bytes, not {type(source).__name__}")
    try:
        return _content(Path(source)), Path(source).parent
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {os.fspath(source)}: {cause}") from error


class ExternalBuffers:
    """Constants that are stored in other files, by their id."""

    def __init__(self, groups: Sequence[Table], buffers: Sequence[Table], folder: Path | None):
        self._groups, self._folder = groups, folder
        self._buffers = {buffer.integer(0, "I"): buffer for buffer in buffers}
        self._opened: dict[Path, memoryview] = {}

    @property
    def opened_bytes(self) -> int:
        return sum(map(len, self._opened.values()))

    def __getitem__(self, identifier: int) -> memoryview:
        buffer = self._buffers.get(identifier)
        if buffer is None or (group := buffer.integer(1, "I")) >= len(self._groups):
            raise ModelError(f"external buffer {identifier} does not exist")
        if (packing := buffer.text(4)) not in _PLAIN_PACKINGS:
            raise ModelError(f"the packing {packing!r} of its external buffer is not supported")
        name = self._groups[group].text(0)
        content = self._open(name)
        start, size = buffer.integer(2, "Q"), buffer.integer(3, "Q")
        if start + size > len(content):
            raise ModelError(f"the file {name!r} is truncated: it needs {start + size:,} bytes")
        return content[start : start + size]

    def _open(self, name: str) -> memoryview:
        if self._folder is None:
            raise ModelError(f"it is stored in {name!r}, so the model must be loaded by its path")
        try:
            folder = self._folder.resolve()
            path = (folder / name).resolve()
            if not path.is_relative_to(folder):
                raise ModelError(f"it is stored in {name!r}, which is outside the model's folder")
            if not path.is_file():
                raise ModelError(f"it is stored in {name!r}, which is not beside the model")
            if path not in self._opened:
                self._opened[path] = _content(path)
            return self._opened[path]
        except (OSError, ValueError, RuntimeError) as error:  # also a NUL, or a loop of links
            raise ModelError(f"it is stored in {name!r}, which cannot be read") from error


def _content(path: Path) -> memoryview:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size >= _SMALLEST_MAPPED:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if path.is_char_device():  # it may never end
            return memoryview(b"")
        return memoryview(file.read())
