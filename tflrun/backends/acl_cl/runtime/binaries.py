"""Gets OpenCL programs from memory, from the cache of binaries, or by building them."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import cast

import pyopencl as cl

from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork
from tflrun.cache import DiskCache, StaleExecutable, cache_key, cache_root


def build_programs(device: Device, sources: Sequence[str]) -> list[cl.Program]:
    """Equal segments and repeated loads share a program, since PoCL never frees one."""
    places = {
        source: _recent(device, cache_root(), binary_key(device, source)) for source in sources
    }
    if unbuilt := [source for source, place in places.items() if not place]:
        from tflrun.backends.acl_cl.runtime.parallel_build import build_all

        for source, program in build_all(device, unbuilt).items():
            places[source].append(leak_after_fork(program))
    return [places[source][0] for source in sources]


def load_programs(device: Device, keys: Sequence[str]) -> list[cl.Program]:
    """Return programs from the cache alone."""
    places = [_recent(device, cache_root(), key) for key in keys]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always say something
        for key, place in zip(keys, places, strict=True):
            if not place:
                if (program := from_binary(device, DiskCache("opencl").get(key))) is None:
                    raise StaleExecutable
                place.append(leak_after_fork(program))
    return [place[0] for place in places]


def largest_group(device: Device, program: cl.Program, kernel: str) -> int:
    """Return the most work-items that a built kernel allows, given the registers that it takes."""
    with driver_errors("building kernels"):
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return cast("int", cl.Kernel(program, kernel).get_work_group_info(query, device.handle))


def binary_key(device: Device, source: str) -> str:
    return cache_key(device.identity, *build_options(device), source)


def from_binary(device: Device, binary: bytes | None) -> cl.Program | None:
    """Return None if there is no binary, or the driver turns its own down."""
    if binary:
        with suppress(cl.Error):
            program = cl.Program(device.context, [device.handle], [binary])
            program.build(build_options(device))
            return program
    return None


def from_source(device: Device, source: str) -> cl.Program:
    """Build a program, and put its binary in the cache."""
    # From the handle, since pyopencl would otherwise keep a second cache of its own.
    program = cl.Program(cl._cl._Program(device.context, source))
    program.build(build_options(device))
    DiskCache("opencl").put(binary_key(device, source), bytes(program.binaries[0]))
    return program


@lru_cache(maxsize=64)
def _recent(device: Device, root: str, key: str) -> list[cl.Program]:
    """Return a place for one program, which is empty until that is built."""
    return []


def build_options(device: Device) -> list[str]:
    options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * device.traits.exact_division]
    if device.traits.dot_products:  # OpenCL C 1.2, the default, does not declare them
        options.append("-cl-std=CL3.0")
    if "Oclgrind" in device.name:  # it cannot run what inlining a restrict pointer leaves behind
        options.append("-Drestrict=")
    return options
