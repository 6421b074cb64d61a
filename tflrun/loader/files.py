"""Opens the files of weights that a model names."""

from collections.abc import Sequence

from tflrun.errors import ModelError
from tflrun.loader.flatbuffer import Table
from tflrun.model_file import read_file

_PLAIN_PACKINGS = ("", "unpacked")


class ExternalBuffers:
    """Constants that are stored in other files, by their id.

    In a bundle, the model's `section` of weights stands for the file.
    """

    def __init__(
        self,
        groups: Sequence[Table],
        buffers: Sequence[Table],
        folder: str | None,
        section: memoryview | None,
    ) -> None:
        self._groups, self._folder, self._section = groups, folder, section
        self._buffers = {buffer.integer(0, "I"): buffer for buffer in buffers}
        self._opened: dict[object, memoryview] = {}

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
        if self._section is not None:
            if len(self._groups) > 1:
                raise ModelError("it is in one of several files, but the bundle has one section")
            return self._section
        if self._folder is None:
            remedy = "the model must be loaded by its path, or from a bundle with those weights"
            raise ModelError(f"it is stored in {name!r}, so {remedy}")
        from pathlib import Path

        try:
            folder = Path(self._folder).resolve()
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
