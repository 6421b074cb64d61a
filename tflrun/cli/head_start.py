"""Prepares libraries before the command line is parsed, since parsing it imports NumPy."""

import os
from collections.abc import Sequence
from itertools import pairwise


def calm_blas() -> None:
    """Have OpenBLAS's threads sleep after 2**20 idle cycles.

    By default they spin for 0.1 s once NumPy is imported, on cores that a start needs.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def prepare_opencl(words: Sequence[str]) -> None:
    """Start the drivers if the words plainly run a model on OpenCL. A miss only costs time."""
    parts = [part for word in words for part in word.split("=", 1)]
    is_run = words and (words[0] in ("run", "generate") or "." in words[0])
    if not is_run or "--plugin" in parts:  # a plugin may fork, or set the drivers' variables
        return
    if "--stream" not in parts:
        # One run uses one queue. NVIDIA's driver would set up eight, at about 10 ms each.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    backend = [value for option, value in pairwise(parts) if option in ("--backend", "-b")][-1:]
    if backend in (["acl_cl"], ["gpu"], ["opencl"]):
        from tflrun.backends.acl_cl.runtime.early_start import start_drivers

        start_drivers(open_gpu="--device" not in parts, defer=True)
