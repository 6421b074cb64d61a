"""Lets `zipfile` read mapped memory."""

import io


class MemoryFile(io.RawIOBase):
    """A read-only file over a memoryview. BytesIO would copy the whole model."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._position = content, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, len(self._content))[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._content[self._position : None if size < 0 else self._position + size]
        self._position += len(data)
        return bytes(data)
