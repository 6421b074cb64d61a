"""The backend table: which backends an operator may go to, and in what order."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tflrun.errors import BackendError, InputError
from tflrun.forking import postponing_forks

if TYPE_CHECKING:
    from tflrun.backends.base import Backend, Settings
    from tflrun.ir.graph import Node

REFERENCE = "reference"
BACKENDS = ("acl_cl", "cpu", REFERENCE)  # an operator that one refuses goes to the next
_ALIASES = {"gpu": "acl_cl", "opencl": "acl_cl"}


def backend_name(name: str) -> str:
    """Return the table's name for a backend that a user has named."""
    known = _ALIASES.get(str(name).lower(), str(name).lower())
    if known not in BACKENDS:
        raise InputError(f"there is no backend {name!r}; choose from {', '.join(BACKENDS)}")
    return known


class BackendTable:
    """Opens each backend when an operator first reaches it, and remembers why one is unavailable.

    An override's key is an operator's type, or its index in the subgraph `indexed`.
    """

    def __init__(
        self,
        preferred: str,
        overrides: Mapping[str | int, str],
        settings: Settings,
        strict: bool,
        indexed: int = 0,
        automatic: bool = False,
    ) -> None:
        self.preferred = backend_name(preferred)
        self.overrides = {key: backend_name(name) for key, name in overrides.items()}
        self.settings = settings
        self.strict = strict
        self.indexed = indexed
        self.automatic = automatic  # tflrun chose the preferred backend, not the user
        self.opened: dict[str, Backend | str] = {}

    def candidates(self, node: Node, on_host: bool = False) -> tuple[str, ...]:
        """Return the backends to try in turn. `on_host` skips the GPU, but for overrides."""
        preferred = "cpu" if on_host and self.preferred == "acl_cl" else self.preferred
        first = self.overrides.get(node.op, preferred)
        if node.subgraph == self.indexed:
            first = self.overrides.get(node.index, first)
        return BACKENDS[BACKENDS.index(first) :]

    def open(self, name: str) -> Backend | str:
        """Return the backend, or the reason that it cannot be used."""
        if name not in self.opened:
            try:
                # Late, since importing a backend takes longer than most models run.
                with postponing_forks():
                    module = importlib.import_module(f"tflrun.backends.{name}")
                    self.opened[name] = module.open_backend(self.settings)
            except BackendError as error:
                self.opened[name] = str(error)
            except (ImportError, OSError) as error:
                self.opened[name] = f"its library cannot be loaded ({error})"
        return self.opened[name]

    def close(self, name: str, reason: str) -> None:
        """Send whatever is planned from now on to the backends after this one."""
        self.opened[name] = reason
