"""Runs a Jinja chat template in the process of `sandbox.py`."""

import json
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec

from tflrun.errors import ModelError
from tflrun.text.extra import importing_extra

_SCRIPT = os.path.join(os.path.dirname(__file__), "sandbox.py")
_PROCESSOR_SECONDS = 5
_WALL_SECONDS = 60  # for systems with no limit on processor time; a busy machine must not meet it


class JinjaTemplate:
    """Each rendering takes a process. The first is started early, while the model loads."""

    def __init__(self, source: str) -> None:
        with importing_extra():
            if not find_spec("jinja2"):
                raise ImportError(name="jinja2")
        self._setup = _line({"template": source, "path": sys.path, "seconds": _PROCESSOR_SECONDS})
        self._waiting = [self._start()]
        weakref.finalize(self, _end, self._waiting[0])

    def render(self, variables: Mapping[str, object]) -> str:
        process = self._waiting.pop() if self._waiting else self._start()
        try:
            printed = process.communicate(_line(variables), _WALL_SECONDS)[0]
        except subprocess.TimeoutExpired:
            printed = b""
        finally:
            _end(process)
        reply = {} if process.returncode else json.loads(printed or "{}")
        if "text" not in reply:
            cause = reply.get("error", "it was stopped for taking too much time or memory")
            raise ModelError(f"the bundle's chat template failed: {cause}. --raw does without it")
        return str(reply["text"])

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-S", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a Ctrl-C that the parent survives must not end it
        )
        assert process.stdin
        process.stdin.write(self._setup)
        process.stdin.flush()
        return process


def _line(value: object) -> bytes:
    return json.dumps(value, default=str).encode() + b"\n"


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()
