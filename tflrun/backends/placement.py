"""Where an operator runs, and why not on the preferred backend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tflrun.ir.graph import Node


@dataclass(frozen=True)
class Placement:
    """`backend` is None for an operator folded away; `reason` is None unless it fell back."""

    index: int
    op: str
    backend: str | None
    reason: str | None = None
    subgraph: int = 0


def placed(node: Node, backend: str | None, reason: str | None = None) -> Placement:
    return Placement(node.index, node.op, backend, reason, node.subgraph)
