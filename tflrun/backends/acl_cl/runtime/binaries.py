"""Builds OpenCL programs side by side, through a binary cache on disk.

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
from functools import lru_cache
from pathlib import Path

import pyopencl as cl

from tflrun.backends.acl_cl.runtime.devices import Device, discover, driver_errors, open_device
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork
from tflrun.cache import DiskCache, cache_key, cache_root

_MOST_PROCESSES = 5
_PROCESS_SECONDS = 300


def build_programs(device: Device, sources: Sequence[str]) -> list[cl.Program]:
    """Equal stages and repeated loads share a program: each takes memory that PoCL never frees."""
    places = {source: _recent(device, cache_root(), source) for source in sources}
    if unbuilt := [source for source, place in places.items() if not place]:
        for source, program in _build(device, unbuilt).items():
            places[source].append(leak_after_fork(program))
    return [places[source][0] for source in sources]


@lru_cache(maxsize=64)
def _recent(device: Device, root: Path, source: str) -> list[cl.Program]:
    """A place for one program, empty until that is built."""
    return []


def _build(device: Device, sources: Sequence[str]) -> dict[str, cl.Program]:
    cache = DiskCache("opencl")
    binaries = {source: cache.get(_key(device, source)) for source in sources}
    missing = [source for source, binary in binaries.items() if binary is None]
    shares = _shares(missing) if device.traits.is_gpu else []
    delegated = {source for share in shares for source in share}
    cores = os.cpu_count() or 1

    def built(wanted: Sequence[str]) -> dict[str, cl.Program]:
        programs = pool.map(lambda s: _program(device, s, binaries[s], cache), wanted)
        return dict(zip(wanted, programs, strict=True))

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
            binaries |= {source: cache.get(_key(device, source)) for source in share}
            programs |= built(share)
    return programs


def _shares(missing: Sequence[str]) -> list[Sequence[str]]:
    """For each other process. Starting one takes about as long as this one takes over a program."""
    processes = min(len(missing) // 2, (os.cpu_count() or 1) - 1, _MOST_PROCESSES)
    if len(missing) < 4 or not sys.executable or getattr(sys, "frozen", False):
        return []
    divided = sorted(missing, key=len, reverse=True)[1:]
    return [divided[first :: processes + 1] for first in range(processes)]


def _build_elsewhere(device: Device, sources: Sequence[str]) -> None:
    """From the folder that holds the package: `-m` imports from wherever it starts."""
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(
            [sys.executable, "-m", __name__, str(discover().index(device.handle))],
            input=json.dumps(sources).encode(),
            cwd=Path(__file__).parents[4],
            capture_output=True,
            timeout=_PROCESS_SECONDS,
        )


def _options(device: Device) -> list[str]:
    options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * device.traits.exact_division]
    if "Oclgrind" in device.name:  # it cannot run what inlining a restrict pointer leaves behind
        options.append("-Drestrict=")
    return options


def _key(device: Device, source: str) -> str:
    return cache_key(device.identity, *_options(device), source)


def _program(device: Device, source: str, binary: bytes | None, cache: DiskCache) -> cl.Program:
    options = _options(device)
    if binary:
        with suppress(cl.Error):  # a driver may turn down its own binary: build it again
            program = cl.Program(device.context, [device.handle], [binary])
            program.build(options)
            return program
    # From the handle, since pyopencl would otherwise keep a second cache of its own.
    program = cl.Program(cl._cl._Program(device.context, source))
    program.build(options)
    cache.put(_key(device, source), bytes(program.binaries[0]))
    return program


if __name__ == "__main__":
    for given in json.load(sys.stdin):
        _program(open_device(int(sys.argv[1])), given, None, DiskCache("opencl"))
