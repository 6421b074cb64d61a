"""Inserts a permute wherever a core cannot read an operand in the layout that it has."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tflrun.ir.index import coordinates, ravel
from tflrun.ir.kernel import Kernel, Segment, Store
from tflrun.ir.view import View


def insert_permutes(segment: Segment, reads_in_place: Callable[[View], bool]) -> Segment:
    """Once per view, however many kernels read it. Backends pack constants themselves."""
    kernels: list[Kernel] = []
    permuted: dict[View, View] = {}

    def readable(view: View, reader: Kernel) -> View:
        if view.buffer.data is not None or reads_in_place(view):
            return view
        if view not in permuted:
            dense = permuted[view] = View.new(view.shape, view.dtype)
            at = coordinates(view.shape)
            store = Store(dense.buffer, ravel(at, view.shape), view[at])
            kernels.append(Kernel(view.shape, (store,), nodes=reader.nodes))
        return permuted[view]

    for kernel in segment.kernels:
        kernels.append(kernel.with_operands(partial(readable, reader=kernel)))
    return replace(segment, kernels=kernels)
