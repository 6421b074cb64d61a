"""Gives the partitioner a view of each tensor, and records the guards that this relies on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from tflrun.backends.values import Order, Value, on_host, storage_order
from tflrun.compiler.analysis import GraphAnalysis
from tflrun.ir.buffer import Buffer
from tflrun.ir.builder import Refused
from tflrun.ir.graph import Tensor
from tflrun.ir.sizes import FreeSizes, is_free
from tflrun.ir.types import Array, Shape
from tflrun.ir.view import View

if TYPE_CHECKING:
    from tflrun.compiler.shape_values import ShapeValues


class ValueNeeded(Exception):
    """A shape depends on a value that is not on the host yet."""


class Unstable(Refused):
    def __init__(self) -> None:
        super().__init__("its shapes depend on values that keep changing")


class GuardRecorder:
    """`values` are a run's, by tensor id. Of those in `unknown`, only the shape is real.

    With `sizes`, each extent or value that has varied becomes one of those free sizes.
    """

    def __init__(
        self,
        analysis: GraphAnalysis,
        values: Mapping[int, Value],
        unknown: Collection[int] = (),
        sizes: FreeSizes | None = None,
    ) -> None:
        self._analysis, self._values, self._unknown = analysis, values, unknown
        self.sizes = sizes
        self.shape_values: ShapeValues | None = None
        if sizes:
            from tflrun.compiler.shape_values import ShapeValues

            self.shape_values = ShapeValues()
        self.views: dict[Tensor, View] = {}
        self.counts: dict[Tensor, View] = {}  # the rows of each result whose data decides them
        self.inputs: dict[Buffer, tuple[Tensor, Order]] = {}
        self.shape_guards: dict[Tensor, Shape] = {}
        self.value_guards: dict[Tensor, Array] = {}

    def view(self, tensor: Tensor) -> View:
        if tensor in self.counts:
            raise ValueNeeded
        if tensor not in self.views:
            self.views[tensor] = (
                self._input(tensor) if tensor.data is None else View.of(tensor.data)
            )
        return self.views[tensor]

    def read_on_host(self, view: View) -> Array:
        """Return a view's elements. Unless it is a constant, they become a guard."""
        if (data := view.data) is not None:
            return data
        if self.shape_values and (data := self.shape_values.read(view)) is not None:
            return data
        tensor, order = self.inputs.get(view.buffer, (None, None))
        if tensor is None or tensor.id in self._unknown:
            raise ValueNeeded
        if tensor.id in self._analysis.unstable_values:
            raise Unstable
        value = self._guard_value(tensor)
        return view.over((value.transpose(order) if order else value).ravel())

    def follows_from_sizes(self, view: View) -> bool:
        return bool(self.shape_values and view.buffer in self.shape_values.known)

    def mark(self) -> tuple[int, int]:
        return len(self.shape_guards), len(self.value_guards)

    def retract(self, mark: tuple[int, int]) -> None:
        """Drop the guards recorded since `mark`, for an operator that is left to the next step."""
        shapes, values = mark
        while len(self.shape_guards) > shapes:
            self.shape_guards.popitem()
        while len(self.value_guards) > values:
            self.value_guards.popitem()

    def _input(self, tensor: Tensor) -> View:
        analysis, value = self._analysis, self._values[tensor.id]
        if tensor.id in analysis.unstable_shapes:
            raise Unstable
        shape = (
            analysis.varying.shape(tensor, value.shape, self.sizes) if self.sizes else value.shape
        )
        self.shape_guards[tensor] = shape
        stable = tensor.id not in self._unknown and tensor.id not in analysis.unstable_values
        known = None
        if stable and tensor in analysis.shape_arithmetic and not is_free(*shape):
            known = self._guard_value(tensor)
            if known.dtype == value.dtype:
                return View.of(known)
        order = storage_order(value)
        stored = View.new([shape[a] for a in order] if order else shape, tensor.dtype)
        self.inputs[stored.buffer] = (tensor, order)
        if self.shape_values and known is not None and not order:
            self.shape_values.known[stored.buffer] = known.ravel()
        return stored.transpose(np.argsort(order).tolist()) if order else stored

    def _guard_value(self, tensor: Tensor) -> Array:
        if tensor not in self.value_guards:
            value = on_host(self._values[tensor.id])
            value = value.copy() if value.flags.writeable else value
            if self.sizes:
                value = self._analysis.varying.value(tensor, value, self.sizes)
            self.value_guards[tensor] = value
        return self.value_guards[tensor]
