"""The interface that every kind of input file has once it is paired with an input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from tflrun.errors import InputError
from tflrun.io.fit.target import Target
from tflrun.ir.types import Array

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")
# Consecutive samples for one input: along an array's first axis, or in a list if shapes may differ.
Chunk: TypeAlias = Array | Sequence[Array]


class Window(NamedTuple):
    """The part of a picture that an input holds, in fractions of the picture's width and height.

    A crop lies inside the picture, and a letterbox reaches past it.
    """

    left: float
    top: float
    right: float
    bottom: float

    def clipped(self) -> Window:
        return Window(*(min(max(edge, 0), 1) for edge in self))

    def picture_in(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the edges of the picture's pixels, in a rendering of the window at this size."""
        seen = self.clipped()
        across, down = size[0] / (self.right - self.left), size[1] / (self.bottom - self.top)
        left = min(round((seen.left - self.left) * across), size[0] - 1)
        top = min(round((seen.top - self.top) * down), size[1] - 1)
        right = max(round((seen.right - self.left) * across), left + 1)
        return left, top, right, max(round((seen.bottom - self.top) * down), top + 1)


class Origin(NamedTuple):
    """Where a sample came from.

    A sound's window or a video's frame lasts from `time` to `end`, in seconds. `window` is None
    if the input holds exactly the whole picture. `picture` is kept only for drawing.
    """

    file: str | None = None
    frame: int | None = None
    time: float | None = None
    end: float | None = None
    window: Window | None = None
    picture: Image | None = None

    @property
    def place(self) -> dict[str, str | float]:
        """The file, frame and time, as far as they apply."""
        fields = {"file": self.file, "frame": self.frame, "time": self.time}
        return {key: value for key, value in fields.items() if value is not None}

    def __str__(self) -> str:
        frame = None if self.frame is None else f"frame {self.frame}"
        time = None if self.time is None else f"at {self.time:.3f} s"
        return " ".join(filter(None, (self.file, frame, time)))


class Source(ABC):
    """Yields one file's content in the shape and type of `target`. It can be read only once."""

    # A series of windows or frames gives several samples even when it is in a list of files.
    is_series = False
    # For each sample that was last returned or yielded. The rows of an array have none.
    origins: Sequence[Origin] = ()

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
        """Return the number of samples in the stream, or None if only reading it would tell."""

    def sample_bytes(self) -> int:
        return self.target.nbytes


def origins_of(sources: Iterable[Source]) -> Sequence[Origin]:
    """Return the origins of the samples just read: those of the first series, or picture."""
    ordered = sorted(sources, key=lambda source: not source.is_series)
    return next((source.origins for source in ordered if source.origins), ())


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. Those that precede the end or a bad input make a shorter one."""
    group: list[T] = []
    try:
        for item in items:
            group.append(item)
            if len(group) == size:
                yield group
                group = []
    except InputError:
        if group:
            yield group
        raise
    if group:
        yield group
