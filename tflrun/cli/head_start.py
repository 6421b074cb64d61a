"""Prepares libraries before the command line is parsed, since parsing it imports NumPy."""

import gc
import os
from collections.abc import Sequence
from itertools import pairwise


def prepare_python(words: Sequence[str]) -> None:
    """Keep the garbage collector and NumPy's threads from slowing the start."""
    # Imports and compiling make many objects and hardly any cycles. A long job may make more.
    is_short = _runs_a_model(words) and "--stream" not in words
    gc.set_threshold(2_000_000 if is_short else 50_000)
    # OpenBLAS's threads then sleep after 2**20 idle cycles, and do not spin for the first 0.1 s.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def prepare_opencl(words: Sequence[str]) -> None:
    """Start the drivers if the words plainly run a model on OpenCL. A miss only costs time."""
    parts = [part for word in words for part in word.split("=", 1)]
    # A plugin may fork, or set the drivers' variables.
    if not _runs_a_model(words) or "--plugin" in parts:
        return
    if "--stream" not in parts:
        # One run uses one queue. NVIDIA's driver would set up eight, at about 10 ms each.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    backend = [value for option, value in pairwise(parts) if option in ("--backend", "-b")][-1:]
    if backend in (["acl_cl"], ["gpu"], ["opencl"]):
        from tflrun.backends.acl_cl.runtime.early_start import start_drivers

        start_drivers(open_gpu="--device" not in parts, defer=True)


def _runs_a_model(words: Sequence[str]) -> bool:
    return bool(words) and (words[0] in ("run", "generate") or "." in words[0])
