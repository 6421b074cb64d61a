"""Identifies a segment by all that its compiled form depends on, far faster than compiling it."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.structure import structure
from tflrun.ir.types import Array

_MOST_STUDIED_BYTES = 1 << 16
_of_kernels: WeakKeyDictionary[Kernel, tuple[str, list[Buffer]]] = WeakKeyDictionary()


def may_study(buffer: Buffer) -> bool:
    """Whether generated code may depend on a buffer's numbers: they are in the fingerprint."""
    integers = buffer.data is not None and buffer.dtype.kind in "iu"
    return integers and buffer.nbytes <= _MOST_STUDIED_BYTES


def value_range(data: Array) -> tuple[int, int]:
    """Return bounds on a constant that `may_study` accepts. A routine knows no more of it.

    Bounds of middling size grow to a power of two, so that more layers share a routine. Shift
    counts and fixed-point multipliers keep theirs, since the rewrites of integers depend on those.
    """
    low, high = (int(data.min()), int(data.max())) if data.size else (0, 0)
    if 64 < (reach := max(-low, high)) < 1 << 20:
        limit = 1 << reach.bit_length()
        limits = np.iinfo(data.dtype)
        return max(-limit, int(limits.min)) if low < 0 else 0, min(limit - 1, int(limits.max))
    return low, high


def fingerprint(
    segment: Segment, studied: Callable[[Array], bytes] = np.ndarray.tobytes
) -> tuple[str, list[Buffer]]:
    """Return a digest, and the segment's buffers in an order that the digest fixes.

    `studied` returns what the digest takes of each constant that `may_study` accepts.
    """
    text, buffers = structure(segment)
    digest = hashlib.sha256(text.encode())
    for buffer in buffers:
        if buffer.data is not None and may_study(buffer):
            digest.update(studied(buffer.data))
    return digest.hexdigest(), buffers


def kernel_fingerprint(kernel: Kernel) -> tuple[str, list[Buffer]]:
    """Identify a kernel by all that its routine depends on."""
    if kernel not in _of_kernels:
        alone = Segment((), (), [kernel])
        _of_kernels[kernel] = fingerprint(alone, lambda data: repr(value_range(data)).encode())
    return _of_kernels[kernel]


@functools.cache
def compiler_digest() -> str:
    """Return a digest of the source that turns a segment into a binary."""
    here, package = Path(__file__).parent, Path(__file__).parents[2]
    sources = [*here.rglob("*.py"), *package.glob("ir/*.py"), *package.glob("backends/*.py")]
    sources += [package / "compiler/pipeline.py", package / "records.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
