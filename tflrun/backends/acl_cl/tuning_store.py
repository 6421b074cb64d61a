"""The tilings that `tflrun tune` found best, in one JSON file for each device."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from tflrun.atomic import whole_file
from tflrun.cache import cache_key, cache_root
from tflrun.errors import InputError
from tflrun.log import warn

Tiling = Mapping[str, int]
_FORMAT = 1


class TuningStore:
    def __init__(self, device_name: str) -> None:
        self.path = Path(
            cache_root(), "tuning", f"{re.sub(r'[^A-Za-z0-9]+', '-', device_name)}.json"
        )

    @property
    def digest(self) -> str:
        return cache_key(json.dumps(self._stored, sort_keys=True))

    def choose(self, key: str, tilings: Sequence[Tiling]) -> Tiling:
        """Return the stored tiling if it is among `tilings`, which are valid; else the first."""
        stored = self._stored.get(key)
        return next((tiling for tiling in tilings if tiling == stored), tilings[0])

    def save(self, winners: Mapping[str, Tiling]) -> None:
        content = {"format": _FORMAT, "tilings": {**self._read(), **winners}}
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with whole_file(self.path) as file:
                file.write(json.dumps(content, indent=1, sort_keys=True).encode())
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error

    @cached_property
    def _stored(self) -> dict[str, Tiling]:
        return self._read()

    def _read(self) -> dict[str, Tiling]:
        try:
            content = json.loads(self.path.read_text())
            if content["format"] == _FORMAT:
                return dict(content["tilings"])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            pass
        warn(f"ignoring the unreadable tuning file {self.path}")
        return {}
