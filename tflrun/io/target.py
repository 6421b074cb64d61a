"""A model's inputs as things to read files for: what the model and the user say about each."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np

from tflrun.errors import InputError
from tflrun.io.quantization import quantization_of
from tflrun.io.sizes import sized
from tflrun.ir.types import Array
from tflrun.loader.metadata import Metadata, TensorMetadata, read_metadata
from tflrun.log import log
from tflrun.model import Model
from tflrun.runtime.ports import Port

_CHANNEL_COUNTS = (1, 3, 4)
_SMALLEST_SIDE = 4  # of what is taken for a picture
RAW_TYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True)
class Reading:
    """What the user has said about the inputs.

    `rate` is the sample rate that the model takes. `alpha` is the pixel value of a picture's fourth
    channel. `dtype` is the element type of raw files. `shapes` are the arguments of --shape.
    """

    layout: str = "nhwc"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    rate: int | None = None
    alpha: int | None = None
    dtype: str | None = None
    shapes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.layout not in ("nhwc", "nchw"):
            raise InputError(f"--layout must be nhwc or nchw, not {self.layout!r}")
        if 0 in self.std or not all(map(math.isfinite, self.mean + self.std)):
            raise InputError("--mean and --std must be finite, and --std must not be 0")
        if self.alpha is not None and not 0 <= self.alpha <= 255:
            raise InputError(f"--alpha is a pixel value from 0 to 255, not {self.alpha}")
        if self.dtype not in (None, *RAW_TYPES):
            raise InputError(f"--dtype must be one of {', '.join(RAW_TYPES)}, not {self.dtype!r}")

    @property
    def normalizes(self) -> bool:
        return bool(self.mean or self.std)


@dataclass(frozen=True)
class Target:
    port: Port
    metadata: TensorMetadata = field(default_factory=TensorMetadata)
    reading: Reading = field(default_factory=Reading)
    _noted: set[str] = field(default_factory=set, compare=False)

    def __str__(self) -> str:
        return f"input {self.port.name!r} is {self.port}"

    def note(self, message: str, level: int = logging.INFO, once_for: str = "") -> None:
        """Once, however many samples it holds for. `once_for` names a message that varies."""
        if (key := once_for or message) not in self._noted:
            self._noted.add(key)
            log(
                f"input {self.port.name!r}: {message}",
                "note" if level == logging.INFO else "warning",
            )

    @property
    def nbytes(self) -> int:
        """In the declared shape."""
        return math.prod(self.port.shape) * self.port.dtype.itemsize

    @property
    def holds_reals(self) -> bool:
        return self.port.dtype.kind == "f" or quantization_of(self.port) is not None

    @property
    def picture_axes(self) -> str | None:
        """Such as "nhwc", if the input has the shape of a picture."""
        for axes in ("nhwc", "nchw", "hwc", "chw", "nhw", "hw"):
            if len(axes) != len(self.port.shape):
                continue
            extents = dict(zip(axes, self.port.shape_signature, strict=True))
            sides_fit = all(not 0 <= extents[side] < _SMALLEST_SIDE for side in "hw")
            if sides_fit and extents.get("c", 1) in _CHANNEL_COUNTS:
                return axes
        return None

    def normalized(self, pixels: Array) -> Array | None:
        """Pixels in the input's order of axes, as real values; None if nobody has said how."""
        source = self.reading if self.reading.normalizes else self.metadata
        if not (source.mean or source.std):
            return None
        axes = self.picture_axes or "c"
        trailing = len(axes.partition("c")[2])
        channels = pixels.shape[-1 - trailing] if "c" in axes and pixels.ndim else 1
        if not {len(source.mean), len(source.std)} <= {0, 1, channels}:
            raise InputError(
                f"{self}, so --mean and --std each take one number"
                + (f", or {channels}" if channels > 1 else "")
            )
        mean, std = (
            np.array(numbers, np.float32).reshape((-1, *[1] * trailing) if numbers[1:] else ())
            for numbers in (source.mean or (0,), source.std or (1,))
        )
        try:
            with np.errstate(all="ignore", over="raise"):
                return np.asarray((pixels.astype(np.float32) - mean) / std)
        except FloatingPointError:
            raise InputError(f"{self}, but some normalized values are too large") from None


def metadata_of(model: Model) -> Metadata:
    return read_metadata(model._executor.module, model._executor.entry)


def targets(model: Model, reading: Reading) -> list[Target]:
    pairs = zip(sized(model.inputs, reading.shapes), metadata_of(model).inputs, strict=True)
    found = [Target(port, metadata, reading) for port, metadata in pairs]
    if not reading.normalizes:
        return found
    # Beside a picture, the other inputs are not pixels.
    usable = [t for t in found if t.holds_reals]
    usable = [t for t in usable if t.picture_axes] or usable
    if not usable:
        raise InputError("--mean and --std do not apply: no input is float or quantized")
    plain = replace(reading, mean=(), std=())
    return [t if any(t is u for u in usable) else replace(t, reading=plain) for t in found]
