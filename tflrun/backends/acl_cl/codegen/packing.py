"""A way to lay out constant weights for a template."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tflrun.ir.layout import Layout
from tflrun.ir.types import Array
from tflrun.ir.view import View


class Packing(NamedTuple):
    name: str  # a part of the weights' key in the cache
    # Gives the number of packed elements, and the layout that a routine reads.
    layout: Callable[[View], tuple[int, Layout]]
    pack: Callable[[Array], Array]

    @staticmethod
    def sized(name: str, size: Callable[[View], int], pack: Callable[[Array], Array]) -> Packing:
        """Return a packing whose template computes addresses. Its layout only keeps the shape."""
        return Packing(name, lambda w: (size(w), Layout.dense(w.shape)), pack)
