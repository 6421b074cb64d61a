"""Describes the processor that this process runs on.

Only LLVM knows its own names for the processor and its features, and importing llvmlite takes
longer than most models run. So LLVM's answer is kept in the disk cache.
"""

import ctypes
import functools
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from tflrun.backends.cpu.target import Target
from tflrun.cache import DiskCache, cache_key
from tflrun.errors import BackendError

_CPUINFO_FIELDS = (b"vendor_id", b"cpu family", b"model", b"stepping", b"flags")
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def import_jit() -> ModuleType:
    """Import the module that wraps llvmlite, or raise a BackendError that says why it failed."""
    try:
        from tflrun.backends.cpu.llvm import jit
    except (ImportError, OSError) as error:
        raise BackendError(f"llvmlite cannot be imported: {error}".partition("\n")[0]) from error
    return jit


@functools.cache
def host_target() -> Target:
    """Return the target for this process."""
    cache, key = DiskCache("cpu"), _host_key()
    stored = cache.get(key) if key else None
    if stored is None:
        stored = "\n".join(import_jit().describe_host()).encode()
        if key:
            cache.put(key, stored)
    version, triple, processor, *features = stored.decode().split("\n")
    if triple.startswith(("aarch64", "arm64")) and _has_arm_dot_products():
        features = [*(feature for feature in features if feature[1:] != "dotprod"), "+dotprod"]
    target = Target.of(triple, processor, features)
    amx = target.amx and _request_amx()
    return target._replace(
        amx=amx,
        cache_bytes=_cache_bytes(2, 256, 2048) or target.cache_bytes,
        l1_bytes=_cache_bytes(0, 32, 64) or target.l1_bytes,
        llvmlite=version,
    )


def _host_key() -> str | None:
    """Identify the processor and the installed llvmlite, or return None if that is not cheap."""
    try:
        # An emulator such as Valgrind hides features from CPUID, which NumPy has asked, but not
        # from /proc/cpuinfo.
        cpuid = import_module("numpy._core._multiarray_umath").__cpu_features__
        with open("/proc/cpuinfo", "rb", buffering=0) as file:
            first_core = file.read(1 << 13).partition(b"\n\n")[0]
        spec = find_spec("llvmlite")
        if not (spec and spec.origin and b"\nflags" in first_core):
            return None
        installed = spec.origin, os.stat(spec.origin).st_ctime_ns
    except (AttributeError, ImportError, OSError, ValueError):
        return None
    fields = [line for line in first_core.splitlines() if line.startswith(_CPUINFO_FIELDS)]
    return cache_key("host", repr((fields, cpuid, installed)))


def _has_arm_dot_products() -> bool:
    """Ask the system whether every core has `sdot`. LLVM does not list it among the features."""
    if sys.platform != "linux":
        return sys.platform == "darwin"  # every Apple processor has it
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)


def _request_amx() -> bool:
    """Ask Linux for AMX. It kills a process that has not asked; forks inherit the permission."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    linux = sys.platform == "linux"
    return linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def _cache_bytes(index: int, least: int, most: int) -> int | None:
    """Return the size of L1 (index 0) or L2 (index 2), kept between two numbers of KiB."""
    try:
        with open(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size", "rb") as file:
            return min(max(int(file.read().strip().removesuffix(b"K")), least), most) << 10
    except (OSError, ValueError):
        return None
