"""Declares the commands' parameters, and parses well-formed command lines without typer.

Importing typer 0.29.5 and parsing one `run` command with it takes about 100 ms of
processor time, nearly as long as a whole warm start. This parser takes 0.5 ms. So typer gets only
what this one declines: help, completion, `--flag=value` and every usage error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter, signature  # NumPy imports it anyway
from types import UnionType
from typing import Any, get_args, get_origin

_UNDERSTOOD = {"help", "metavar", "show_default", "autocompletion", "min"}


class Option:
    """Describes a parameter inside `Annotated`. It takes the arguments of `typer.Option`.

    In the help it stands under `heading`, or else under that of its group.
    """

    def __init__(self, *flags: str, heading: str | None = None, **details: Any) -> None:
        self.flags, self.heading, self.details = flags, heading, details


class Argument(Option):
    """Describes a positional parameter. It takes the arguments of `typer.Argument`."""


def parameters(function: Callable[..., Any]) -> Iterator[tuple[Parameter, Any]]:
    """Yield each parameter and its group, or None. A group is a NamedTuple of options."""
    for own in signature(function).parameters.values():
        if _is_group(group := own.annotation):
            yield from ((member, group) for member in signature(group).parameters.values())
        else:
            yield own, None


def call(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Call a command with a value for each of its `parameters`. Groups are built and checked."""
    arguments = {}
    for name, own in signature(function).parameters.items():
        if _is_group(group := own.annotation):
            arguments[name] = group(**{key: values[key] for key in group._fields if key in values})
            if hasattr(group, "check"):
                arguments[name].check()
        else:
            arguments[name] = values[name]
    return function(**arguments)


def parse_quickly(declared: Sequence[Parameter], words: Sequence[str]) -> dict[str, Any] | None:
    """Return the values that typer would give, or None to leave the command line to typer."""
    values = {p.name: p.default for p in declared}
    flags, positional = {}, []
    for p in declared:
        about = get_args(p.annotation)[-1]
        if not (isinstance(about, Option) and about.details.keys() <= _UNDERSTOOD):
            return None
        if isinstance(about, Argument):
            positional.append(p)
        else:
            flags.update(dict.fromkeys(about.flags or [f"--{p.name.replace('_', '-')}"], p))
    remaining = iter(words)
    try:
        for word in remaining:
            if word.startswith("-"):
                p = flags[word]
                text = None if get_args(p.annotation)[0] is bool else next(remaining)
            else:
                takes_all = get_args(positional[0].annotation)[0] == list[str]
                p, text = positional[0] if takes_all else positional.pop(0), word
            values[p.name] = True if text is None else _value(p, text, values[p.name])
    except (LookupError, StopIteration, ValueError):
        return None
    return None if Parameter.empty in values.values() else values


def _value(parameter: Parameter, text: str, earlier: Any) -> Any:
    kind, about = get_args(parameter.annotation)
    if get_origin(kind) is UnionType:
        kind = get_args(kind)[0]
    if kind == list[str]:
        return [*earlier, text] if isinstance(earlier, list) else [text]
    if kind not in (str, int, float) and not hasattr(kind, "__fspath__"):
        raise ValueError
    value = kind(text)
    if "min" in about.details and not value >= about.details["min"]:
        raise ValueError
    return value


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple)
