"""Identifies a segment by all that its compiled form depends on, far faster than compiling it."""

import functools
import hashlib

import numpy as np

from tflrun.cache import source_files
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.structure import segment_structure
from tflrun.ir.types import Array

_MOST_STUDIED_BYTES = 1 << 16
_COMPILER = ("backends/", "ir/", "compiler/pipeline.py", "records.py")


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


def fingerprint(segment: Segment) -> tuple[str, list[Buffer]]:
    """Return a digest, and the segment's buffers in an order that the digest fixes."""
    text, buffers = segment_structure(segment)
    digest = hashlib.sha256(text.encode())
    for data in _studied(buffers):
        digest.update(data.tobytes())
    return digest.hexdigest(), buffers


def kernel_fingerprint(kernel: Kernel) -> tuple[str, list[Buffer]]:
    """Return a text that covers all that a kernel's routine depends on, and its buffers."""
    text, buffers = kernel.structure
    return f"{text}{list(map(value_range, _studied(buffers)))}", buffers


def have_same_routine(a: Kernel, b: Kernel) -> bool:
    if a.structure.text != b.structure.text:  # most differ here, which is quicker to tell
        return False
    return kernel_fingerprint(a)[0] == kernel_fingerprint(b)[0]


def _studied(buffers: list[Buffer]) -> list[Array]:
    return [buffer.data for buffer in buffers if buffer.data is not None and may_study(buffer)]


@functools.cache
def compiler_digest() -> str:
    """Return a digest of the source that turns a segment into a binary."""
    digest = hashlib.sha256()
    for name, entry in sorted(source_files().items()):
        if name.endswith(".py") and name.startswith(_COMPILER) and "acl_cl" not in name:
            with open(entry.path, "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()
