"""Decides which file goes to which input: by signature name, by tensor name, or by position."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tflrun.errors import InputError
from tflrun.io.decode.files import STANDARD_INPUT, Decoded, display_name, is_literal
from tflrun.log import note, warn
from tflrun.runtime.ports import Port, position_of

Named: TypeAlias = tuple[str, Decoded]  # a file or an archive's member, with its name for messages


class Argument(NamedTuple):
    """One `[NAME=]FILE`."""

    name: str | None
    path: str


def parse_arguments(texts: Sequence[str]) -> list[Argument]:
    arguments = list(map(_parse_argument, texts))
    if sum(argument.path == STANDARD_INPUT for argument in arguments) > 1:
        raise InputError("standard input can be read only once: pipe an .npz for several inputs")
    return arguments


def bind(
    files: Sequence[tuple[Argument, Mapping[str, Decoded]]],
    ports: Sequence[Port],
    complete: bool,
    quiet: bool,
) -> dict[int, Named]:
    """Assign the files' contents to inputs, by position.

    Contents with a name are assigned first. The others then take the remaining inputs in order.
    """
    bound: dict[int, Named] = {}
    unnamed: list[Named] = []
    for argument, contents in files:
        file = display_name(argument.path)
        for key, position in _match(argument.name, file, list(contents), ports).items():
            entry = f"{file}[{key}]" if key else file, contents[key]
            if position is None:
                unnamed.append(entry)
            elif position in bound:
                name, first = ports[position].name, bound[position][0]
                raise InputError(f"input {name!r} is given twice: {first} and {entry[0]}")
            else:
                bound[position] = entry
    left = [position for position in range(len(ports)) if position not in bound]
    if len(unnamed) > len(left):
        count = len(bound) + len(unnamed)
        advice = "\nTo run on each file in turn, add --stream" if len(ports) == 1 else ""
        raise InputError(f"too many inputs are given: {count}. {_describe(ports)}{advice}")
    for position, entry in zip(left, unnamed, strict=False):
        bound[position] = entry
        stem = os.path.splitext(os.path.basename(entry[0]))[0]
        if position_of(stem, ports) not in (None, position):
            name = ports[position].name
            warn(f"{entry[0]} goes to input {name!r} by position; bind it with NAME=FILE")
    if complete and (missing := [ports[position].name for position in left[len(unnamed) :]]):
        raise InputError(_advice_for_missing(missing, ports))
    if files and len(ports) > 1 and not quiet:
        for position, port in enumerate(ports):
            file = bound[position][0] if position in bound else "random values"
            note(f"input {position} {port.name!r} ({port}) takes {file}")
    return dict(sorted(bound.items()))


def _match(
    name: str | None, file: str, keys: Sequence[str], ports: Sequence[Port]
) -> Mapping[str, int | None]:
    """Map the keys of a file's contents to inputs. None stands for the next free input.

    `name` is the argument's. Only an archive's members have keys that are not empty.
    """
    positions = {key: _position(key, ports) for key in keys if key}
    if name is not None:
        if (position := _position(name, ports)) is None:
            raise InputError(f"there is no input {name!r}. {_describe(ports)}")
        chosen = [key for key in positions if positions[key] == position] or keys
        if len(chosen) > 1:
            raise InputError(f"{file} holds {_names(chosen)}, and none is {name!r}")
        return {chosen[0]: position}
    if len(keys) == 1 and (positions.get(keys[0]) is None or _is_positional(keys[0])):
        return {keys[0]: None}
    if unknown := [key for key, position in positions.items() if position is None]:
        if len(positions) - len(unknown) < len(ports):
            raise InputError(f"{file} holds {_names(unknown)}: no such input. {_describe(ports)}")
        note(f"ignoring {_names(unknown)} in {file}")
    return {key: position for key, position in positions.items() if position is not None}


def _position(name: str, ports: Sequence[Port]) -> int | None:
    position = position_of(name, ports)
    if position is None and _is_positional(name):
        position = int(name.removeprefix("arr_"))
    return position if position is not None and position < len(ports) else None


def _parse_argument(text: str) -> Argument:
    """Split NAME=FILE. Either side may contain an equals sign, so what exists on disk decides."""
    if "=" not in text or is_literal(text):
        return Argument(None, text)
    import glob

    splits = [Argument(text[:at], text[at + 1 :]) for at, c in enumerate(text) if c == "="]
    # The shell expands ~ only at the start of a word.
    splits = [Argument(name, os.path.expanduser(path)) for name, path in splits]
    for argument in [Argument(None, text), *splits]:
        if os.path.exists(argument.path) or next(glob.iglob(argument.path), None):
            return argument
    return splits[0]


def _advice_for_missing(missing: Sequence[str], ports: Sequence[Port]) -> str:
    import shlex

    example = "FILE" if len(ports) == 1 else shlex.join(f"{name}=FILE" for name in missing)
    return (
        f"nothing is given for {_names(missing)}. {_describe(ports)}\n"
        f"Add --input {example}, or --random to use random values"
    )


def _describe(ports: Sequence[Port]) -> str:
    lines = [f"  {i}  {port.name}  {port}" for i, port in enumerate(ports)]
    return "\n".join(["The model takes:", *lines]) if lines else "The model takes no inputs"


def _is_positional(name: str) -> bool:
    """Say whether a name is only a position: "0" as in a case folder, or numpy.savez's "arr_0"."""
    digits = name.removeprefix("arr_")
    return digits.isdecimal() and len(digits) < 10


def _names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
