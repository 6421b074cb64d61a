"""Finds OpenCL devices, opens one, and reads its limits."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property

import pyopencl as cl

from tflrun.backends.acl_cl import INSTALL_ADVICE
from tflrun.backends.acl_cl.runtime.early_start import is_deferred, take_context, wait_for_drivers
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork, require_own_driver
from tflrun.backends.acl_cl.traits import Traits
from tflrun.errors import BackendError, Error, InputError
from tflrun.ir.types import Array

_KINDS = {
    cl.device_type.GPU: "GPU",
    cl.device_type.ACCELERATOR: "accelerator",
    cl.device_type.CPU: "CPU",
}

_connections: dict[cl.Device, tuple[cl.Context, cl.CommandQueue]] = {}
_connecting = threading.Lock()


class DeferredOpenError(Error):
    """A requested device failed to open after planning. A BackendError would cause a fallback."""

    exit_status = BackendError.exit_status


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    platform: str
    kind: str
    version: str
    driver: str
    compute_units: int
    memory_bytes: int


@dataclass(frozen=True, eq=False)
class Device:
    """An open device. All models share its one queue, so their launches never compete for it."""

    handle: cl.Device
    traits: Traits

    @cached_property
    def context(self) -> cl.Context:
        return _connect(self.handle)[0]

    @cached_property
    def queue(self) -> cl.CommandQueue:
        return _connect(self.handle)[1]

    @property
    def name(self) -> str:
        return self.handle.name.strip()

    @cached_property
    def identity(self) -> str:
        """Changes whenever compiled code might no longer fit."""
        return f"{self.handle.platform.version}/{self.name}/{self.handle.driver_version}"

    def upload(self, content: Array) -> cl.Buffer:
        """Return a read-only buffer on the device with these bytes."""
        with driver_errors(f"allocating {content.nbytes:,} bytes"):
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_ONLY, content.nbytes)
            cl.enqueue_copy(self.queue, buffer, content)
        return buffer

    @cached_property
    def upload_queue(self) -> cl.CommandQueue:
        """For transfers that go on beside the launches."""
        return cl.CommandQueue(self.context)

    @cached_property
    def timing_queue(self) -> cl.CommandQueue:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.context, properties=timed)


@contextmanager
def driver_errors(doing: str) -> Iterator[None]:
    require_own_driver()
    try:
        yield
    except cl.Error as error:
        summary, *log = str(error).splitlines()
        once = " - ".join(dict.fromkeys(summary.split(" - ")))  # pyopencl repeats itself
        raise BackendError("\n".join([f"OpenCL failed while {doing}: {once}", *log])) from error


def discover() -> tuple[cl.Device, ...]:
    """Return the devices, best first. A broken driver hides no other."""
    require_own_driver()
    wait_for_drivers()
    return _discovered()


@cache
def _discovered() -> tuple[cl.Device, ...]:
    devices: list[cl.Device] = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += [
                    d for d in platform.get_devices() if d.available and d.compiler_available
                ]
    return tuple(sorted(devices, key=_merit, reverse=True))


def describe(index: int, device: cl.Device) -> DeviceInfo:
    return DeviceInfo(
        index=index,
        name=device.name.strip(),
        platform=device.platform.name,
        kind=_kind(device),
        version=device.version.strip(),
        driver=device.driver_version,
        compute_units=device.max_compute_units,
        memory_bytes=device.global_mem_size,
    )


def open_device(wanted: int | str | None) -> Device:
    """By its index or a part of its name, or else the best."""
    devices = discover()
    if not devices:
        from tflrun.backends.acl_cl.runtime.drivers import driver_fault

        fault = driver_fault(working=0) or "there is no OpenCL device"
        raise BackendError(f"{fault}. {INSTALL_ADVICE}")
    for index, device in enumerate(devices):
        if wanted is None or str(wanted) == str(index):
            return _opened(device)
    by_name = not (str(wanted).isdigit() and int(wanted or 0) < 32)  # "4090" is a name
    for device in devices:
        if by_name and str(wanted).lower() in f"{device.platform.name} {device.name}".lower():
            return _opened(device)
    listed = "; ".join(f"{index}: {device.name.strip()}" for index, device in enumerate(devices))
    raise InputError(f"there is no OpenCL device {wanted!r}. There are: {listed}")


@cache
def _opened(handle: cl.Device) -> Device:
    with driver_errors(f"opening {handle.name}"):
        device = leak_after_fork(Device(handle, _traits(handle)))
    if not is_deferred(handle.int_ptr):
        _ = device.context, device.queue
    return device


def _connect(device: cl.Device) -> tuple[cl.Context, cl.CommandQueue]:
    """Return the device's one context and queue."""
    try:
        with driver_errors(f"opening {device.name}"), _connecting:
            if device not in _connections:
                context = _early_context(device) or cl.Context([device])
                _connections[device] = context, cl.CommandQueue(context)
            return _connections[device]
    except BackendError as error:
        if is_deferred(device.int_ptr):
            raise DeferredOpenError(str(error)) from error
        raise


def _early_context(device: cl.Device) -> cl.Context | None:
    """Return the context that was created ahead of time. One for another device is released."""
    if (handle := take_context()) is None:
        return None
    context = cl.Context.from_int_ptr(handle, retain=False)
    return context if context.devices == [device] else None


def _kind(device: cl.Device) -> str:
    return next((name for bit, name in _KINDS.items() if device.type & bit), "other")


def _merit(device: cl.Device) -> tuple[bool, bool, bool, int]:
    """Rank a device. Vendors count compute units differently, so size only breaks ties."""
    size = device.max_compute_units * device.max_clock_frequency
    # Only NVIDIA's own driver has its extensions; PoCL may offer the same card.
    return _kind(device) == "GPU", _is_modern_nvidia(device), _is_discrete(device), size


def _is_discrete(device: cl.Device) -> bool:
    with suppress(cl.Error):  # OpenCL 2.0 deprecated the query
        return not device.host_unified_memory
    return False


def _is_modern_nvidia(device: cl.Device) -> bool:
    queryable = "cl_nv_device_attribute_query" in device.extensions
    return (
        queryable and "NVIDIA" in device.platform.name and device.compute_capability_major_nv >= 8
    )


def _traits(device: cl.Device) -> Traits:
    is_gpu, nvidia = _kind(device) == "GPU", _is_modern_nvidia(device)
    largest = min(device.max_work_group_size, device.max_work_item_sizes[0])
    # Elsewhere a kernel with many registers seldom allows a group as large as the device's limit.
    threads = min(256 if nvidia else 64, largest, device.local_mem_size // 16)
    floats, extensions = cl.device_fp_config, device.extensions.split()
    has_float16 = "cl_khr_fp16" in extensions and bool(device.half_fp_config & floats.DENORM)
    is_version_3 = device.version.split()[1] >= "3"
    return Traits(
        units=device.max_compute_units,
        threads=1 << (threads.bit_length() - 1),
        local_bytes=device.local_mem_size - 64,
        allocation_bytes=device.max_mem_alloc_size // 1024 * 1024,
        arguments=device.max_parameter_size // 8,
        is_gpu=is_gpu,
        has_float16=has_float16 and not nvidia,
        has_float64="cl_khr_fp64" in extensions,
        has_fma=bool(device.single_fp_config & floats.FMA),
        exact_division=bool(device.single_fp_config & floats.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        dot_products="cl_khr_integer_dot_product" in extensions and is_version_3 and not nvidia,
        matrix_units=nvidia,
        persistent=nvidia,
        host_addresses=nvidia and sys.platform == "linux",
    )
