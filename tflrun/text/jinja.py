"""Runs a Jinja chat template in the process of `sandbox.py`."""

import json
import os
import subprocess
import sys
import threading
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
    """Its process starts at once, so that it gets ready while the model loads."""

    def __init__(self, source: str) -> None:
        with importing_extra():
            if not find_spec("jinja2"):
                raise ImportError(name="jinja2")
        self._setup = {"template": source, "path": sys.path, "seconds": _PROCESSOR_SECONDS}
        self._idle: _Sandbox | None = _Sandbox(self._setup)

    def render(self, variables: Mapping[str, object]) -> str:
        # A sandbox is kept only after a whole exchange. An interrupted one may still reply.
        sandbox, self._idle = self._idle, None
        if not (sandbox and sandbox.parent == os.getpid()):
            sandbox = _Sandbox(self._setup)
        reply = sandbox.ask(variables)
        if "text" not in reply:
            cause = reply.get("error", "it was stopped for taking too much time or memory")
            raise ModelError(f"the bundle's chat template failed: {cause}. --raw does without it")
        self._idle = sandbox
        return reply["text"]


class _Sandbox:
    """The process. It is killed when this object is dropped."""

    def __init__(self, setup: Mapping[str, object]) -> None:
        self.parent = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-S", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a Ctrl-C that the parent survives must not end it
        )
        weakref.finalize(self, _end, self._process, self.parent)
        self._send(setup)

    def ask(self, request: Mapping[str, object]) -> dict[str, str]:
        """Return the reply, which is empty if the process has died."""
        assert self._process.stdout
        timeout = threading.Timer(_WALL_SECONDS, self._process.kill)
        timeout.start()
        try:
            self._send(request)
            line = self._process.stdout.readline()
        finally:
            timeout.cancel()
        return dict(json.loads(line)) if line.endswith(b"\n") else {}

    def _send(self, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # the missing reply will tell
            self._process.stdin.write(json.dumps(value, default=str).encode() + b"\n")
            self._process.stdin.flush()


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():  # the child of a fork leaves it to its owner
        with suppress(OSError), process:
            process.kill()
