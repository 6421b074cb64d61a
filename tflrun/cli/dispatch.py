"""Runs a command line: through the quick parser if that accepts it, and else through typer."""

import os
from collections.abc import Sequence

from tflrun.cli.command import Command, command_names, normalized
from tflrun.cli.parameters import parse_quickly
from tflrun.cli.terminal import complain
from tflrun.errors import InputError


def dispatch(words: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    if words and (meant := _misspelled(words[0])):
        complain(f"there is no command or file {words[0]!r}; did you mean {meant!r}?")
        return InputError.exit_status
    name, *rest = normalized(words) or [""]
    if name in command_names():
        command = Command(name)
        if (values := parse_quickly(command.parameters, rest)) is not None:
            return command.run(values)
    from tflrun.cli.parser import parse_and_run

    return parse_and_run(words)


def _misspelled(word: str) -> str | None:
    if not word.isalpha() or word in command_names() or os.path.exists(word):
        return None
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, command_names(), cutoff=0.7)), None)
