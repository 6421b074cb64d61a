"""Builds OpenCL programs side by side.

NVIDIA's driver compiles one program at a time in a process, however many threads ask. So a large
build is shared with other processes, which run this module and only fill the cache: whatever they
fail to leave there is built here after all.
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyopencl as cl

from tflrun.backends.acl_cl.runtime.binaries import binary_key, from_binary, from_source
from tflrun.backends.acl_cl.runtime.devices import Device, discover, driver_errors, open_device
from tflrun.cache import DiskCache

_MOST_PROCESSES = 5
_PROCESS_SECONDS = 300


def build_all(device: Device, sources: Sequence[str]) -> dict[str, cl.Program]:
    cache = DiskCache("opencl")
    binaries = {source: cache.get(binary_key(device, source)) for source in sources}
    missing = [source for source, binary in binaries.items() if binary is None]
    shares = _shares(missing) if device.traits.is_gpu else []
    delegated = {source for share in shares for source in share}
    cores = os.cpu_count() or 1

    def program(source: str) -> cl.Program:
        return from_binary(device, binaries[source]) or from_source(device, source)

    def built(wanted: Sequence[str]) -> dict[str, cl.Program]:
        return dict(zip(wanted, pool.map(program, wanted), strict=True))

    with (
        driver_errors("building kernels"),
        warnings.catch_warnings(),
        ThreadPoolExecutor(len(shares) + cores) as pool,
    ):
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always say something
        elsewhere = [pool.submit(_build_elsewhere, device, share) for share in shares]
        programs = built([source for source in sources if source not in delegated])
        for share, process in zip(shares, elsewhere, strict=True):
            process.result()
            binaries |= {source: cache.get(binary_key(device, source)) for source in share}
            programs |= built(share)
    return programs


def _shares(missing: Sequence[str]) -> list[Sequence[str]]:
    """Return the sources for each other process. Starting one takes about as long as one build."""
    processes = min(len(missing) // 2, (os.cpu_count() or 1) - 1, _MOST_PROCESSES)
    if len(missing) < 4 or not sys.executable or getattr(sys, "frozen", False):
        return []
    divided = sorted(missing, key=len, reverse=True)[1:]
    return [divided[first :: processes + 1] for first in range(processes)]


def _build_elsewhere(device: Device, sources: Sequence[str]) -> None:
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(
            [sys.executable, "-m", __name__, str(discover().index(device.handle))],
            input=json.dumps(sources).encode(),
            cwd=Path(__file__).parents[4],  # `-m` imports from the folder that it starts in
            capture_output=True,
            timeout=_PROCESS_SECONDS,
        )


if __name__ == "__main__":
    for given in json.load(sys.stdin):
        from_source(open_device(int(sys.argv[1])), given)
