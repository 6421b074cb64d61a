"""Starts the OpenCL drivers before the command line is parsed, since parsing it imports NumPy."""

from collections.abc import Sequence
from itertools import pairwise


def start_opencl_if_named(words: Sequence[str]) -> None:
    """Start the drivers if the words plainly run a model on OpenCL. A miss only costs time."""
    if not (words and (words[0] == "run" or words[0].endswith(".tflite"))):
        return
    parts = [part for word in words for part in word.split("=", 1)]
    backend = [value for option, value in pairwise(parts) if option in ("--backend", "-b")][-1:]
    # A plugin may fork, or set the variables that a driver reads.
    if backend in (["acl_cl"], ["gpu"], ["opencl"]) and "--plugin" not in parts:
        from tflrun.backends.acl_cl.runtime.early_start import start_drivers

        start_drivers(open_gpu="--device" not in parts)
