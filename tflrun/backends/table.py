"""The backend table: which rows an operator may go to, in what order."""

from __future__ import annotations

import importlib
from collections.abc import Mapping

from tflrun.backends.base import Backend, Settings
from tflrun.errors import BackendError, InputError
from tflrun.forking import postponing_forks
from tflrun.ir.graph import Node

REFERENCE = "reference"
ROWS = ("acl_cl", "cpu", REFERENCE)
_ALIASES = {"gpu": "acl_cl", "opencl": "acl_cl"}


def row_name(name: str) -> str:
    row = _ALIASES.get(str(name).lower(), str(name).lower())
    if row not in ROWS:
        raise InputError(f"there is no backend {name!r}; choose from {', '.join(ROWS)}")
    return row


class BackendTable:
    """Opens each row when an operator first reaches it, and remembers why one would not open.

    An override's key is an operator's type, or its index in the subgraph `indexed`.
    """

    def __init__(
        self,
        start: str,
        overrides: Mapping[str | int, str],
        settings: Settings,
        strict: bool,
        indexed: int = 0,
        automatic: bool = False,
    ) -> None:
        self.start = row_name(start)
        self.overrides = {key: row_name(name) for key, name in overrides.items()}
        self.settings = settings
        self.strict = strict
        self.indexed = indexed
        self.automatic = automatic  # the user left `start` to tflrun
        self._opened: dict[str, Backend | str] = {}

    def rows_for(self, node: Node, on_host: bool = False) -> tuple[str, ...]:
        """`on_host` passes over the GPU, unless an override asks for it."""
        start = "cpu" if on_host and self.start == "acl_cl" else self.start
        first = self.overrides.get(node.op, start)
        if node.subgraph == self.indexed:
            first = self.overrides.get(node.index, first)
        return ROWS[ROWS.index(first) :]

    def open(self, row: str) -> Backend | str:
        """The backend, or the reason that it cannot be used."""
        if row not in self._opened:
            try:
                # Late, since pyopencl and llvmlite each take longer to import than most models run.
                with postponing_forks():
                    module = importlib.import_module(f"tflrun.backends.{row}")
                    self._opened[row] = module.open_backend(self.settings)
            except BackendError as error:
                self._opened[row] = str(error)
            except (ImportError, OSError) as error:
                self._opened[row] = f"its library cannot be loaded ({error})"
        return self._opened[row]

    def close(self, row: str, reason: str) -> None:
        """Send what is planned from now on to the rows below this one."""
        self._opened[row] = reason
