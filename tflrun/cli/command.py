"""Finds a command, runs it, and turns its result or exception into an exit status."""

from __future__ import annotations

import errno
import importlib
import os
import re
import stat
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from inspect import Parameter
from typing import Annotated, Any

from tflrun.cli import commands
from tflrun.cli.parameters import Option, call, parameters
from tflrun.cli.terminal import complain, showing_notes
from tflrun.errors import BackendError, Error, InputError

DEFAULT = "run"
_OWN_OPTIONS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
_PROMPTS = ("--prompt", "--tokens")
_MODEL = re.compile(r"\.(tflite|litertlm|task)(:|$)", re.IGNORECASE)
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as shells report SIGINT and SIGPIPE
_DEBUG = Parameter(
    "debug",
    Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Option("--debug", help="Show the traceback of an error.")],
)


class Command:
    """One subcommand. Only its own module is imported, to keep start-up short."""

    def __init__(self, name: str) -> None:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        self._function = module.command
        self.help: str = self._function.__doc__
        self.examples: str = getattr(module, "EXAMPLES", "")
        declared = [*parameters(self._function), (_DEBUG, None)]
        declared = [pair for pair in declared if pair[0].name not in getattr(module, "WITHOUT", ())]
        self.parameters = [parameter for parameter, _ in declared]
        # A group's heading in the help is the first sentence of its docstring.
        self.headings = {
            p.name: p.annotation.__metadata__[-1].heading or group.__doc__.partition(".")[0]
            for p, group in declared
            if group
        }

    def run(self, values: Mapping[str, Any]) -> int:
        try:
            with showing_notes():
                status: int = call(self._function, values) or 0
                sys.stdout.flush()
                return status
        except KeyboardInterrupt:
            return _INTERRUPTED
        except Exception as raised:
            if _is_closed_pipe(raised):
                # Python flushes stdout again at exit, and would report the broken pipe there.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return _PIPE_CLOSED
            if values["debug"]:
                import traceback

                complain(traceback.format_exc().rstrip(), "debug")
            error = _as_error(raised)
            complain(str(error))
            return error.exit_status


@cache
def command_names() -> list[str]:
    files = [os.path.splitext(file) for file in os.listdir(commands.__path__[0])]
    names = [name for name, suffix in files if suffix == ".py" and name.isalpha()]
    return sorted(names, key=lambda name: (name != DEFAULT, name))


def normalized(words: Sequence[str]) -> list[str]:
    """Insert the default command, and rewrite what the parsers cannot take.

    With a prompt, the default is `generate`. `--input a b` becomes `--input a --input b`, and
    `--ir` with no pass becomes `--ir last`.
    """
    default = "generate" if any(word.partition("=")[0] in _PROMPTS for word in words) else DEFAULT
    expanded = [default] if words and words[0] not in (*command_names(), *_OWN_OPTIONS) else []
    for word in words:
        another_file = word == "-" or not (word.startswith("-") or _MODEL.search(word))
        if another_file and expanded[-2:-1] in (["--input"], ["-i"]):
            expanded.append("--input")
        if expanded[-1:] == ["--ir"] and (word.startswith("-") or "." in word or os.sep in word):
            expanded.append("last")
        expanded.append(word)
    return [*expanded, "last"] if expanded[-1:] == ["--ir"] else expanded


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        # That is how Windows reports a write to a pipe whose reader has gone.
        return error.filename is None and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def _as_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return InputError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    if isinstance(error, MemoryError):
        return BackendError(f"out of memory. {error}")
    return BackendError(f"unexpected {type(error).__name__}: {error} (--debug shows where)")
