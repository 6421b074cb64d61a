"""Calls OpenCL through ctypes, where importing pyopencl and NumPy would take too long.

It imports only the standard library. Handles are plain integers.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from importlib.machinery import PathFinder
from importlib.util import find_spec

GPUS, ALL_DEVICES = 1 << 2, 0xFFFFFFFF
_MAX_COMPUTE_UNITS, _BINARY_SIZES, _BINARIES = 0x1002, 0x1165, 0x1166
_HOST_UNIFIED_MEMORY = 0x1035
_MOST_HANDLES = 64


def loader_path() -> str:
    """Return a library whose OpenCL functions are the ones that pyopencl calls.

    pyopencl's wheels bring their own ICD loader, and a symbol that is looked up in its extension
    module is found in the libraries that the module links to.
    """
    package = find_spec("pyopencl")
    folders = list(package.submodule_search_locations or ()) if package else []
    extension = PathFinder.find_spec("_cl", folders) if folders else None
    if not (extension and extension.origin):
        raise OSError("pyopencl is not installed")
    # pyopencl sets this on import. Its loader reads it once, to find drivers that pip installed.
    os.environ["PYOPENCL_HOME"] = os.path.abspath(folders[0])
    return "OpenCL.dll" if sys.platform == "win32" else extension.origin


class CApi:
    """Every method raises OSError if the driver reports a failure."""

    def __init__(self, path: str) -> None:
        self._cl = ctypes.CDLL(path)

    def platforms(self) -> list[int]:
        return self._handles("clGetPlatformIDs")

    def devices(self, platform: int, kinds: int) -> list[int]:
        return self._handles("clGetDeviceIDs", c_void_p(platform), c_uint64(kinds))

    def best_gpu(self) -> int | None:
        """Guess the device that `devices.discover` ranks first. A wrong guess only costs time."""
        gpus = [gpu for platform in self.platforms() for gpu in self.devices(platform, GPUS)]
        return max(gpus, key=self._merit, default=None)

    def create_context(self, device: int) -> int:
        return self._create("clCreateContext", None, 1, byref(c_void_p(device)), None, None)

    def build(self, context: int, source: bytes, options: bytes) -> bytes:
        """Build a program for the context's one device, and return its binary."""
        sources = (1, byref(c_char_p(source)), None)
        program = c_void_p(self._create("clCreateProgramWithSource", c_void_p(context), *sources))
        self._call("clBuildProgram", program, 0, None, options, None, None)
        size = c_size_t()
        self._query("clGetProgramInfo", program, _BINARY_SIZES, size)
        binary = ctypes.create_string_buffer(size.value)
        self._query("clGetProgramInfo", program, _BINARIES, c_void_p(ctypes.addressof(binary)))
        return binary.raw

    def _merit(self, device: int) -> tuple[bool, int]:
        units, integrated = c_uint(), c_uint()
        self._query("clGetDeviceInfo", c_void_p(device), _MAX_COMPUTE_UNITS, units)
        self._query("clGetDeviceInfo", c_void_p(device), _HOST_UNIFIED_MEMORY, integrated)
        return not integrated.value, units.value

    def _handles(self, name: str, *arguments: object) -> list[int]:
        """OpenCL reports an empty list as a failure, so a failure gives an empty list."""
        handles = (c_void_p * _MOST_HANDLES)()
        failed = self._cl[name](*arguments, _MOST_HANDLES, handles, None)
        return [] if failed else [handle for handle in handles if handle]

    def _query(
        self, name: str, handle: c_void_p, key: int, into: c_uint | c_size_t | c_void_p
    ) -> None:
        self._call(name, handle, key, c_size_t(ctypes.sizeof(into)), byref(into), None)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._cl[name](*arguments):
            raise OSError(f"{name} failed with status {status}")

    def _create(self, name: str, *arguments: object) -> int:
        function, status = self._cl[name], c_int()
        function.restype = c_void_p
        if not (handle := function(*arguments, byref(status))):
            raise OSError(f"{name} failed with status {status.value}")
        return int(handle)
