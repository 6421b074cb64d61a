"""Opens the files of weights that a model names."""

from collections.abc import Sequence
from pathlib import Path

from tflrun.errors import ModelError
from tflrun.loader.flatbuffer import Table
from tflrun.model_file import read_file

_PLAIN_PACKINGS = ("", "unpacked")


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
                self._opened[path] = read_file(path)[0]
            return self._opened[path]
        except (OSError, ValueError, RuntimeError) as error:  # also a NUL, or a loop of links
            raise ModelError(f"it is stored in {name!r}, which cannot be read") from error
