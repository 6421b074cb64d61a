"""Finds a command, runs it, and turns how it ended into an exit status."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any

from tflrun.cli import commands
from tflrun.cli.parameters import Option, call, parameters
from tflrun.cli.terminal import complain, showing_notes
from tflrun.errors import BackendError, Error, InputError

DEFAULT = "run"
_OWN_OPTIONS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as shells report SIGINT and SIGPIPE
_DEBUG = Parameter(
    "debug",
    Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Option("--debug", help="Show tracebacks.")],
)


class Command:
    """Only the command that is asked for is imported, since start-up is much of a short run."""

    def __init__(self, name: str) -> None:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        self._function = module.command
        self.help: str = self._function.__doc__
        self.examples: str = getattr(module, "EXAMPLES", "")
        self.parameters = [*parameters(self._function), _DEBUG]

    def run(self, values: Mapping[str, Any]) -> int:
        try:
            with showing_notes():
                status: int = call(self._function, values) or 0
                sys.stdout.flush()
                return status
        except KeyboardInterrupt:
            return _INTERRUPTED
        except BrokenPipeError:
            # Python flushes once more on its way out, and would report the same pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        except Exception as raised:
            if values["debug"]:
                complain(traceback.format_exc().rstrip(), "debug")
            error = _explained(raised)
            complain(str(error))
            return error.exit_status


def command_names() -> list[str]:
    files = [os.path.splitext(file) for file in os.listdir(commands.__path__[0])]
    names = [name for name, suffix in files if suffix == ".py" and name.isalpha()]
    return sorted(names, key=lambda name: (name != DEFAULT, name))


def spelled_out(words: Sequence[str]) -> list[str]:
    """With the default command named, and `--input a b` as `--input a --input b`."""
    spelled = [DEFAULT] if words and words[0] not in (*command_names(), *_OWN_OPTIONS) else []
    for word in words:
        another_file = word == "-" or not (word.startswith("-") or word.lower().endswith(".tflite"))
        if another_file and spelled[-2:-1] in (["--input"], ["-i"]):
            spelled.append("--input")
        spelled.append(word)
    return spelled


def _explained(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return InputError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    if isinstance(error, MemoryError):
        return BackendError(f"out of memory. {error}")
    return BackendError(f"unexpected {type(error).__name__}: {error} (--debug shows where)")
