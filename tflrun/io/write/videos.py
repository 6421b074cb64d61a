"""Encodes drawn frames as a video, with PyAV."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageOps

from tflrun.errors import InputError
from tflrun.io.fit.source import Origin
from tflrun.io.write.files import check_destination, replacing, suffix_of

_H264, _VP9 = (
    ("h264", {"preset": "veryfast"}),
    ("libvpx-vp9", {"deadline": "realtime", "crf": "32"}),
)
_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_TICK = Fraction(1, 90_000)  # seconds; it divides the period of every usual frame rate
_STILL = 1 / 25  # seconds, for a picture that has no time of its own


class VideoFile:
    """A video of the first frame's size, which replaces `path` when closed unless it is empty."""

    def __init__(self, path: str) -> None:
        if suffix_of(path) not in _FORMATS:
            raise InputError(
                f"cannot write {path}: name a folder, or a {' or '.join(_FORMATS)} file"
            )
        check_destination(path)
        self._path, self._closing = path, ExitStack()
        self._stream: av.VideoStream | None = None
        # Several files follow each other. The current one began at `_offset`.
        self._offset = self._end = 0.0
        self._last_tick = -1

    def add(self, picture: Image.Image, origin: Origin) -> None:
        time = origin.time or 0.0
        length = (origin.end or _STILL) - time
        self._offset = self._offset if time else self._end
        self._end = self._offset + time + length
        with self._encoding():
            stream = self._stream = self._stream or self._open(picture.size, length)
            size = stream.width, stream.height
            even = picture.crop((0, 0, *_even(picture.size)))
            fitted = even if even.size == size else ImageOps.pad(even, size)
            frame = av.VideoFrame.from_ndarray(np.asarray(fitted), format="rgb24")
            self._last_tick = max(round((self._offset + time) / _TICK), self._last_tick + 1)
            frame.pts, frame.time_base = self._last_tick, _TICK
            self._container.mux(stream.encode(frame))

    def close(self) -> None:
        with self._encoding(), self._closing:
            if self._stream:
                self._container.mux(self._stream.encode())

    def _open(self, size: tuple[int, int], period: float) -> av.VideoStream:
        container = _FORMATS[suffix_of(self._path)]
        file = self._closing.enter_context(replacing(self._path))
        self._container = self._closing.enter_context(av.open(file, "w", format=container))
        codec, options = _VP9 if container == "webm" else _H264
        rate = Fraction(1 / period).limit_denominator(1001)
        stream = self._container.add_stream(codec, rate, options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = _even(size)
        stream.pix_fmt, stream.codec_context.time_base = "yuv420p", _TICK
        return stream

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from error


def _even(size: tuple[int, int]) -> tuple[int, int]:
    """Drop an odd last row or column. Colour is stored for squares of four pixels."""
    return max(size[0] // 2 * 2, 2), max(size[1] // 2 * 2, 2)
