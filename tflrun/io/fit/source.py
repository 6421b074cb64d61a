"""The interface that every kind of input file has once it is paired with an input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tflrun.io.fit.target import Target
from tflrun.ir.types import Array

# Consecutive samples for one input: along an array's first axis, or in a list if shapes may differ.
Chunk: TypeAlias = Array | Sequence[Array]


class Origin(NamedTuple):
    """Where a sample came from. `time` is the start of a sound's window, in seconds."""

    file: str | None = None
    frame: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        if self.frame is not None:
            return f"{self.file} frame {self.frame}"
        return f"{self.file}" if self.time is None else f"{self.file} at {self.time:.3f} s"


class Source(ABC):
    """Yields one file's content in the shape and type of `target`. It can be read only once."""

    # A series of windows or frames gives several samples even when it is in a list of files.
    is_series = False

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target

    @abstractmethod
    def read(self) -> Array:
        """Return the content as one sample."""

    @abstractmethod
    def chunks(self, size: int) -> Iterator[Chunk]:
        """Yield the content as a stream, `size` samples at a time. The last chunk may be short."""

    @abstractmethod
    def count(self) -> int | None:
        """Return the number of samples in the stream, or None for a pipe of unknown length."""

    def sample_bytes(self) -> int:
        return self.target.nbytes

    def origin(self, sample: int) -> Origin:
        """Return a sample's position within the file."""
        return Origin()
