"""Refuses OpenCL in the forked child of a process that has used it.

A driver's threads do not survive a fork, so any call in the child may wait for ever. That includes
the calls that free the parent's buffers, so the child never frees them.
"""

import ctypes
import os
from typing import TypeVar
from weakref import WeakSet

from tflrun.errors import BackendError

T = TypeVar("T")

_owners: WeakSet[object] = WeakSet()
_driver_started = _inherited = False


def require_own_driver() -> None:
    """Raise if this process inherited a started driver. Call it before any use of OpenCL."""
    global _driver_started
    if _inherited:
        raise BackendError(
            "OpenCL cannot be used after a fork of a process that has used it; start workers "
            'with multiprocessing.get_context("spawn"), or load models only after forking'
        )
    _driver_started = True


def claim_driver() -> bool:
    """Mark the driver as started. Return False if it already was, here or before a fork."""
    global _driver_started
    first, _driver_started = not _driver_started, True
    return first


def leak_after_fork(owner: T) -> T:
    """Register an object that holds OpenCL handles, and return it."""
    _owners.add(owner)
    return owner


def _in_child() -> None:
    global _inherited
    _inherited = _driver_started
    # A leaked reference keeps the object alive even through the interpreter's shutdown.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_owners)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
