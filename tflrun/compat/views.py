"""Counts the arrays that `Interpreter.tensor` has lent out, since a run would leave them stale."""

import weakref

import numpy as np

from tflrun.ir.types import Array


class Views:
    """`held` has an entry for each view that is alive, or of which any slice is."""

    def __init__(self) -> None:
        self.held: set[weakref.ref[_Lease]] = set()

    def lend(self, array: Array) -> Array:
        lease = _Lease(array)
        self.held.add(weakref.ref(lease, self.held.discard))
        return np.asarray(lease)


class _Lease:
    """The base of a view. A slice of a plain view would skip it, and keep only the array alive."""

    def __init__(self, array: Array) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__
