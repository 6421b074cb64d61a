"""Copies arrays to and from pinned memory, on several cores once that pays."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from tflrun.errors import BackendError
from tflrun.ir.types import Array
from tflrun.log import note

if TYPE_CHECKING:
    from tflrun.backends.cpu.runtime.copying import Copier

# Starting the threads takes about as long as copying this much, so a single run seldom does.
_BYTES_BEFORE_THREADS = 32 << 20
_copied_bytes = 0


def copy(target: Array, source: Array, for_device: bool) -> None:
    """Copy between contiguous arrays of one shape, and of one type or from float32 to float16."""
    global _copied_bytes
    _copied_bytes += source.nbytes
    copier = _copier() if _copied_bytes > _BYTES_BEFORE_THREADS else None
    if copier and (copier.narrows or target.dtype == source.dtype):
        copier.copy(target, source, for_device)
    else:
        with np.errstate(all="ignore"):  # too large a float becomes infinite, as on the device
            np.copyto(target, source)


@cache
def _copier() -> Copier | None:
    from tflrun.backends.cpu.runtime.copying import Copier

    try:
        return Copier()
    except BackendError as error:
        note(f"one thread copies the GPU's inputs and results, since {error}")
        return None
