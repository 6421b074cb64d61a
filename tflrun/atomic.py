"""Writes a file whole or not at all, even if the process is killed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeAlias

# pathlib is not imported, since that would slow every start.
StrPath: TypeAlias = str | os.PathLike[str]

DRAFT_SUFFIX = ".tflrun-draft"
_OPEN_FILES = "/proc/self/fd"


@contextmanager
def whole_file(path: StrPath, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block ends without an exception.

    Where the system allows, it has no name until then, so a kill leaves nothing behind.
    """
    folder = os.path.dirname(path) or "."
    draft = os.path.join(folder, f".{os.urandom(6).hex()}{DRAFT_SUFFIX}")
    nameless = _nameless(folder, mode)
    try:
        with nameless or open(draft, "xb", opener=lambda p, f: os.open(p, f, mode)) as file:
            yield file
            if nameless:
                file.flush()
                # Any src_dir_fd makes Python call linkat, which can follow the link in /proc.
                os.link(f"{_OPEN_FILES}/{file.fileno()}", draft, src_dir_fd=file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _nameless(folder: str, mode: int) -> BinaryIO | None:
    if sys.platform == "linux" and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):  # not every file system supports O_TMPFILE
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None
