"""Decodes a video's frames with PyAV, upright and with their times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import av
import numpy as np
from PIL import Image

from tflrun.errors import InputError
from tflrun.io.decode.pictures import Frame
from tflrun.io.decode.reading import check_size

_MOST_MISSING = 0.5  # seconds; a header's duration is not exact


class Video:
    """`container` is FFmpeg's name for the format.

    FFmpeg is not left to guess it, since some formats are playlists, which open other files.
    """

    frame_count = None  # headers often have none, or count frames that are edited out

    def __init__(self, file: IO[bytes], container: str, closing: ExitStack) -> None:
        with _decoding():
            opened = av.open(file, "r", format=container, metadata_errors="replace")
        self._opened = closing.enter_context(opened)
        # A song's cover is a video stream too.
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in opened.streams.video if not stream.disposition & cover]
        if not streams:
            raise InputError("it holds no video. Convert a sound: ffmpeg -i IN OUT.flac")
        self._stream = streams[0]
        if self._stream.codec_context is None:
            raise InputError("its video is in a coding that PyAV cannot decode")
        self._stream.thread_type = "AUTO"
        self.size = self._stream.width, self._stream.height
        check_size(4 * self._stream.width * self._stream.height)

    def frames(self, least: tuple[int, int] | None = None) -> Iterator[Frame]:
        """Decode each frame at its full size. Times count from the first."""
        stream, first, end = self._stream, None, 0.0
        period = 1 / (stream.average_rate or stream.guessed_rate or 25)
        with _decoding():
            for frame in self._opened.decode(stream):
                if frame.pts is None or frame.time_base is None:
                    time, length = end, period
                else:
                    first = frame.pts if first is None else first
                    time = float((frame.pts - first) * frame.time_base)
                    length = frame.duration * frame.time_base if frame.duration else period
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                image, end = Image.fromarray(pixels), time + float(length)
                yield Frame(image, image.size, time, end)
        if not end or end + _MOST_MISSING < self._duration():
            raise InputError(f"it is cut short, after {end:.3f} s")

    def _duration(self) -> float:
        """Return the length that the header claims for the video, or 0."""
        stream, opened = self._stream, self._opened
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        alone = len(opened.streams) == 1  # or else the file may last as long as its sound
        return ((opened.duration or 0) - (opened.start_time or 0)) / av.time_base if alone else 0


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(f"the video cannot be decoded ({error.strerror})") from error
