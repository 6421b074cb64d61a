"""Describes the input that a file is fitted to: what the model and the user say about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tflrun.errors import InputError
from tflrun.io.quantization import quantization_of, real_range
from tflrun.ir.types import STRING
from tflrun.log import Level, log
from tflrun.runtime.ports import Port

if TYPE_CHECKING:
    from tflrun.loader.metadata import TensorMetadata

_CHANNEL_COUNTS = (1, 3, 4)
_SMALLEST_SIDE = 4  # of an input that counts as a picture
RESIZINGS = ("stretch", "letterbox", "crop")
RAW_TYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)


class FitOptions(NamedTuple):
    """The user's options for fitting, named after their flags.

    `shapes` holds each --shape. With `keep_pictures`, a sample's origin holds its picture.
    """

    layout: str = "nhwc"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    rate: int | None = None
    alpha: int | None = None
    dtype: str | None = None
    shapes: tuple[str, ...] = ()
    resize: str | None = None
    bgr: bool = False
    hop: float | None = None
    keep_pictures: bool = False

    @property
    def normalizes(self) -> bool:
        return bool(self.mean or self.std)

    def check(self) -> None:
        if self.layout not in ("nhwc", "nchw"):
            raise InputError(f"--layout must be nhwc or nchw, not {self.layout!r}")
        if self.resize not in (None, *RESIZINGS):
            raise InputError(f"--resize must be one of {', '.join(RESIZINGS)}, not {self.resize!r}")
        if self.hop is not None and not 0 < self.hop < 1e9:
            raise InputError(f"--hop is a number of seconds above 0, not {self.hop}")
        if 0 in self.std or not all(map(math.isfinite, self.mean + self.std)):
            raise InputError("--mean and --std must be finite, and --std must not be 0")
        if self.alpha is not None and not 0 <= self.alpha <= 255:
            raise InputError(f"--alpha is a pixel value from 0 to 255, not {self.alpha}")
        if self.dtype not in (None, *RAW_TYPES):
            raise InputError(f"--dtype must be one of {', '.join(RAW_TYPES)}, not {self.dtype!r}")


class Preset(NamedTuple):
    """How the models of a known family take pictures: resized so, with pixels from 0 to 1."""

    resize: str
    family: str


class Target:
    """One input. Its `mean`, `std` and `rate` come from the options, or else from the metadata.

    `vocabulary` maps tokens to ids, if the metadata has a tokenizer for the input.
    """

    def __init__(
        self,
        port: Port,
        options: FitOptions,
        metadata: TensorMetadata | None,
        preset: Preset | None = None,
        vocabulary: Callable[[], Mapping[str, int]] | None = None,
    ) -> None:
        self.port, self.options, self.metadata, self.preset = port, options, metadata, preset
        self.vocabulary, self.takes_text = vocabulary, bool(vocabulary) or port.dtype == STRING
        given = metadata if metadata and not options.normalizes else options
        self.mean, self.std = given.mean, given.std
        self.rate = options.rate or (metadata.sample_rate if metadata else 0)
        self.nbytes = math.prod(port.shape) * port.dtype.itemsize
        self.holds_reals = port.dtype.kind == "f" or quantization_of(port) is not None
        self.picture_axes = picture_axes(port)
        self._noted: set[str] = set()

    def __str__(self) -> str:
        return f"input {self.port.name!r} is {self.port}"

    @cached_property
    def real_range(self) -> tuple[float, float]:
        """The least and the greatest value that an integer input stands for."""
        return real_range(self.port)

    @cached_property
    def has_picture_size(self) -> bool:
        """Whether the input takes a picture, and its width and height are fixed."""
        extents = dict(zip(self.picture_axes or "", self.port.shape_signature, strict=False))
        return min(extents.get("h", 0), extents.get("w", 0)) > 0

    def changed(self, port: Port | None = None, options: FitOptions | None = None) -> Target:
        port, options = port or self.port, options or self.options
        return Target(port, options, self.metadata, self.preset, self.vocabulary)

    def note(self, message: str, level: Level = "note", key: str = "") -> None:
        """Log a message only once in a stream. A message whose text varies needs a `key`."""
        if (key := key or message) not in self._noted:
            self._noted.add(key)
            log(f"input {self.port.name!r}: {message}", level)


def picture_axes(port: Port) -> str | None:
    """Name the axes of an input that has the shape of a picture, as in "nhwc"."""
    for axes in ("nhwc", "nchw", "hwc", "chw", "nhw", "hw"):
        if len(axes) != len(port.shape):
            continue
        extents = dict(zip(axes, port.shape_signature, strict=True))
        sides_fit = all(not 0 <= extents[side] < _SMALLEST_SIDE for side in "hw")
        if sides_fit and extents.get("c", 1) in _CHANNEL_COUNTS:
            return axes
    return None


def picture_size(port: Port) -> tuple[int, int]:
    """Return the width and height of an input that has the shape of a picture."""
    extents = dict(zip(picture_axes(port) or "", port.shape, strict=True))
    return extents["w"], extents["h"]
