"""The OpenCL backend. Importing it is cheap: pyopencl is loaded only when a device is wanted."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from tflrun.backends.acl_cl.runtime.early_start import start_drivers
from tflrun.errors import BackendError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tflrun.backends.acl_cl.runtime.devices import DeviceInfo
    from tflrun.backends.base import Backend, Settings

INSTALL_ADVICE = (
    "Install your GPU's OpenCL driver: it comes with NVIDIA's; on Debian and Ubuntu the others are "
    "intel-opencl-icd and mesa-opencl-icd. With no GPU, `apt install pocl-opencl-icd` runs OpenCL "
    "on the CPU."
)
_GPU_NODES = (
    "nvidia*",
    "dri/render*",
    "kfd",
    "dxg",
    "mali*",
    "kgsl*",
    "galcore",
    "nvgpu*",
    "nvhost*",
)


def list_devices() -> list[DeviceInfo]:
    """Return the OpenCL devices, best first. There are none without a driver."""
    try:
        from tflrun.backends.acl_cl.runtime.devices import describe, discover
    except ImportError:
        return []
    return [describe(index, device) for index, device in enumerate(discover())]


def fault_hiding_devices(found: Sequence[DeviceInfo]) -> str | None:
    """Return what may be keeping a device out of this list, if anything is."""
    from tflrun.backends.acl_cl.runtime.drivers import driver_fault

    try:
        import pyopencl  # noqa: F401
    except ImportError as error:
        return f"pyopencl cannot be loaded ({error})"
    return driver_fault(working=len({device.platform for device in found}))


def has_gpu() -> bool:
    """Return whether there is an OpenCL GPU. Raise if a broken driver may be hiding one."""
    import glob

    # Asking OpenCL takes longer than most models run, and Linux shows at once when there is none.
    asks = sys.platform != "linux" or "OCL_ICD_VENDORS" in os.environ
    if not (asks or any(glob.glob(f"/dev/{node}") for node in _GPU_NODES)):
        return False
    start_drivers(open_gpu=True)
    devices = list_devices()
    if any(device.kind == "GPU" for device in devices):
        return True
    if fault := fault_hiding_devices(devices):
        raise BackendError(fault)
    return False


def open_backend(settings: Settings) -> Backend:
    start_drivers(open_gpu=settings.device is None)
    try:
        from tflrun.backends.acl_cl.backend import OpenCL
        from tflrun.backends.acl_cl.runtime.devices import open_device
    except ImportError as error:
        raise BackendError(f"pyopencl cannot be loaded ({error}). {INSTALL_ADVICE}") from error
    return OpenCL(open_device(settings.device), settings.precision)
