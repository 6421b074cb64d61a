"""Decides which file goes to which input: by signature name, by tensor name, or by position."""

from __future__ import annotations

import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Generic, NamedTuple, TypeVar

from tflrun.errors import InputError
from tflrun.log import note, warn
from tflrun.runtime.ports import Port, position_of

T = TypeVar("T")


class Argument(NamedTuple):
    """One `[NAME=]FILE`."""

    name: str | None
    path: str


class Binding(Generic[T]):
    """Things for a model's inputs, each with a description of where it came from."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self.ports = ports
        self.bound: dict[int, tuple[str, T]] = {}
        self._waiting: list[tuple[str, T]] = []

    def add(self, argument: Argument, file: str, contents: Mapping[str, T]) -> None:
        """`contents` are an archive's members by name, or else one thing under the empty name."""
        described = {key: (f"{file}[{key}]" if key else file, it) for key, it in contents.items()}
        places = {key: self._position(key) for key in contents if key}
        if argument.name is not None:
            position = self._position(argument.name)
            if position is None:
                raise InputError(f"there is no input {argument.name!r}. {self._needs()}")
            keys = [key for key in places if places[key] == position] or list(contents)
            if len(keys) > 1:
                raise InputError(f"{file} holds {_names(keys)}, and none is {argument.name!r}")
            self._put(position, described[keys[0]])
        elif len(contents) == 1 and (
            not places or _is_positional(*places) or None in places.values()
        ):
            self._waiting += described.values()
        else:
            unknown = [key for key, position in places.items() if position is None]
            if unknown and len(places) - len(unknown) < len(self.ports):
                raise InputError(f"{file} holds {_names(unknown)}: no such input. {self._needs()}")
            if unknown:
                note(f"ignoring {_names(unknown)} in {file}")
            for key, position in places.items():
                if position is not None:
                    self._put(position, described[key])

    def finish(self, complete: bool = True) -> dict[int, tuple[str, T]]:
        """What has no name takes the inputs that are left, in order."""
        left = [position for position in range(len(self.ports)) if position not in self.bound]
        if len(self._waiting) > len(left):
            count = len(self.bound) + len(self._waiting)
            advice = "\nTo run on each file in turn, add --stream" if len(self.ports) == 1 else ""
            raise InputError(f"too many inputs are given: {count}. {self._needs()}{advice}")
        for position, (file, thing) in zip(left, self._waiting, strict=False):
            self.bound[position] = file, thing
            namesake = position_of(PurePath(file).stem, self.ports)
            if namesake not in (None, position):
                name = self.ports[position].name
                warn(f"{file} goes to input {name!r} by position; bind it with NAME=FILE")
        if complete and (missing := [self.ports[p].name for p in left[len(self._waiting) :]]):
            example = " ".join(shlex.quote(f"{name}=FILE") for name in missing)
            example = "FILE" if len(self.ports) == 1 else example
            raise InputError(
                f"nothing is given for {_names(missing)}. {self._needs()}\n"
                f"Add --input {example}, or --random to make values up"
            )
        return self.bound

    def show(self) -> None:
        if len(self.ports) > 1:
            for position, port in enumerate(self.ports):
                file = self.bound[position][0] if position in self.bound else "random values"
                note(f"input {position} {port.name!r} ({port}) takes {file}")

    def _position(self, name: str) -> int | None:
        position = position_of(name, self.ports)
        if position is None and _is_positional(name):
            position = int(name.removeprefix("arr_"))
        return position if position is not None and position < len(self.ports) else None

    def _put(self, position: int, entry: tuple[str, T]) -> None:
        if position in self.bound:
            name, first = self.ports[position].name, self.bound[position][0]
            raise InputError(f"input {name!r} is given twice: {first} and {entry[0]}")
        self.bound[position] = entry

    def _needs(self) -> str:
        lines = [f"  {i}  {port.name}  {port}" for i, port in enumerate(self.ports)]
        return "\n".join(["The model takes:", *lines]) if lines else "The model takes no inputs"


def parse_argument(text: str) -> Argument:
    """Either side may hold an equals sign of its own, so what exists on disk decides."""
    splits = [Argument(text[:at], text[at + 1 :]) for at, c in enumerate(text) if c == "="]
    # The shell expands ~ only at the start of a word.
    splits = [Argument(name, os.path.expanduser(path)) for name, path in splits]
    for argument in [Argument(None, text), *splits]:
        if os.path.exists(argument.path) or next(glob.iglob(argument.path), None):
            return argument
    return splits[0] if splits else Argument(None, text)


def _is_positional(name: str) -> bool:
    """As a case folder numbers its arrays, or as `numpy.savez` does."""
    digits = name.removeprefix("arr_")
    return digits.isdecimal() and len(digits) < 10


def _names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
