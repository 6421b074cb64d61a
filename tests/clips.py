"""Writes and reads small videos."""

from fractions import Fraction

import av
import numpy as np


def write_clip(name, frames, times=None, rotation=0):
    """`times` are in milliseconds. By default there are ten frames a second."""
    with av.open(name, "w") as file:
        stream = file.add_stream("libvpx-vp9" if name.endswith(".webm") else "h264", 10)
        stream.height, stream.width = frames[0].shape[:2]
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return name


def read_clip(name):
    """Return the frames and their times."""
    with av.open(name) as file:
        frames = list(file.decode(video=0))
        return np.array([f.to_ndarray(format="rgb24") for f in frames]), [f.time for f in frames]
