"""Gives a stage its tensors as views, and records what that assumes of the values at hand."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from tflrun.backends.base import on_host
from tflrun.ir.buffer import Buffer
from tflrun.ir.builder import Refused
from tflrun.ir.graph import Tensor
from tflrun.ir.types import Array, Shape
from tflrun.ir.view import View
from tflrun.runtime.schedule import Schedule
from tflrun.runtime.stages import Feed, Values, storage_order


class ValueNeeded(Exception):
    """A shape depends on a value that is not on the host yet."""


class Changing(Refused):
    def __init__(self) -> None:
        super().__init__("its shapes depend on values that keep changing")


@dataclass
class Assumptions:
    """`unknown` values have only a shape. `shapes` and `pinned` become the stage's guards."""

    schedule: Schedule
    values: Values
    unknown: Collection[Tensor]
    views: dict[Tensor, View] = field(default_factory=dict)
    feeds: dict[Buffer, Feed] = field(default_factory=dict)
    shapes: dict[Tensor, Shape] = field(default_factory=dict)
    pinned: dict[Tensor, Array] = field(default_factory=dict)

    def view(self, tensor: Tensor) -> View:
        if tensor not in self.views:
            self.views[tensor] = self._feed(tensor) if tensor.data is None else View.of(tensor.data)
        return self.views[tensor]

    def read_on_host(self, view: View) -> Array:
        if (data := view.data) is not None:
            return data
        feed = self.feeds.get(view.buffer)
        if feed is None or feed.tensor in self.unknown:
            raise ValueNeeded
        if feed.tensor in self.schedule.changing_values:
            raise Changing
        value = self._pin(feed.tensor)
        return view.over((value.transpose(feed.order) if feed.order else value).ravel())

    def mark(self) -> tuple[int, int]:
        return len(self.shapes), len(self.pinned)

    def retract(self, mark: tuple[int, int]) -> None:
        """Forget what was assumed since, for an operator that is not lowered here after all."""
        shapes, pinned = mark
        while len(self.shapes) > shapes:
            self.shapes.popitem()
        while len(self.pinned) > pinned:
            self.pinned.popitem()

    def _feed(self, tensor: Tensor) -> View:
        value = self.values[tensor]
        if tensor in self.schedule.changing_shapes:
            raise Changing
        self.shapes[tensor] = value.shape
        followed = tensor not in self.unknown and tensor not in self.schedule.changing_values
        if followed and tensor in self.schedule.shape_arithmetic:
            return View.of(self._pin(tensor))
        order = storage_order(value)
        stored = View.new([value.shape[a] for a in order] if order else value.shape, tensor.dtype)
        self.feeds[stored.buffer] = Feed(tensor, order)
        return stored.transpose(np.argsort(order).tolist()) if order else stored

    def _pin(self, tensor: Tensor) -> Array:
        if tensor not in self.pinned:
            value = on_host(self.values[tensor])
            self.pinned[tensor] = value.copy() if value.flags.writeable else value
        return self.pinned[tensor]
