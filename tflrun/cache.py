"""Compiled code on disk. The cache only ever saves time: whatever goes wrong with it is a miss."""

import hashlib
import os
import stat
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from tflrun.atomic import DRAFT_SUFFIX, whole_file
from tflrun.log import warn

_SUFFIX = ".code"
_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 1 << 30
_DRAFT_SECONDS = 600  # a younger draft may be one that another process is about to rename
# A link could lead to any file of this user's, and a pipe would be waited for.
_WARILY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_room: dict[Path, int] = {}  # what this process may add to a folder before it looks at it again


def cache_root() -> Path:
    if chosen := os.environ.get("TFLRUN_CACHE_DIR"):
        return Path(chosen)
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    else:
        usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        base = os.environ.get("XDG_CACHE_HOME") or usual
    return Path(os.path.expanduser(base), "tflrun")


def cache_key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


class DiskCache:
    """Each entry is a checksum of its key and content, and then the content."""

    def __init__(self, kind: str, most_bytes: int = _MOST_BYTES) -> None:
        self._folder = cache_root() / kind
        self._most_bytes = most_bytes

    def get(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb", opener=lambda p, f: os.open(p, f | _WARILY)) as file:
                stored = file.read() if self._may_be_ours(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        return content if stored[:_DIGEST_BYTES] == _checksum(key, content) else None

    def put(self, key: str, content: bytes) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with whole_file(self._path(key), 0o600) as file:
                file.write(_checksum(key, content) + content)
            _room[self._folder] = _room.get(self._folder, 0) - _DIGEST_BYTES - len(content)
            if _room[self._folder] < 0:
                self._trim()
        except OSError as error:
            _note_once(self._folder.parent, error.strerror)

    def _path(self, key: str) -> Path:
        return self._folder / (key + _SUFFIX)

    def _may_be_ours(self, status: os.stat_result) -> bool:
        """Entries become native code, so one that another user could have written is not."""
        if not stat.S_ISREG(status.st_mode) or status.st_size > self._most_bytes:
            return False
        if sys.platform == "win32":
            return True
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def _trim(self) -> None:
        """Drops the entries that were used longest ago, until there is room for a good many."""
        _room[self._folder] = room = self._most_bytes // 16
        entries = []
        for entry in os.scandir(self._folder):
            if entry.name.endswith((_SUFFIX, DRAFT_SUFFIX)):
                with suppress(FileNotFoundError):  # another process is at work here too
                    status = entry.stat(follow_symlinks=False)
                    used = max(status.st_atime, status.st_mtime)
                    if entry.name.endswith(_SUFFIX) or used < time.time() - _DRAFT_SECONDS:
                        entries.append((used, status.st_size, entry.path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self._most_bytes - room:
                with suppress(OSError):
                    os.unlink(path)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@cache
def _note_once(root: Path, reason: str | None) -> None:
    advice = "so kernels will be compiled again; TFLRUN_CACHE_DIR moves it"
    warn(f"cannot write the cache {root} ({reason}), {advice}")
