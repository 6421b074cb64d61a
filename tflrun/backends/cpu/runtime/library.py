"""Loads compiled code into executable memory.

Stored code has one of two forms. Each starts with a line of text that names it.

    image      For x86-64 Linux, position-independent code that llvm/elf.py has linked. Two more
               lines list `name=offset` pairs: the functions that it exports, and the slots for the
               addresses of the C functions that it calls. The image itself follows.
    objects    For other systems, object files, which LLVM's MCJIT links at each load. One more
               line lists their sizes.
"""

import ctypes
import mmap
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

from tflrun.backends.cpu.host import host_target, import_jit
from tflrun.errors import BackendError

FORMAT = "1"  # for cache keys; it changes with the stored forms
FORBIDDEN = "this system does not let a process run generated code"


def pack_image(image: bytes, exports: Mapping[str, int], imports: Mapping[str, int]) -> bytes:
    lists = [" ".join(f"{name}={at}" for name, at in pairs.items()) for pairs in (exports, imports)]
    return b"\n".join([b"image", *map(str.encode, lists), image])


def pack_objects(objects: Sequence[bytes]) -> bytes:
    sizes = " ".join(str(len(each)) for each in objects)
    return b"\n".join([b"objects", sizes.encode(), b"".join(objects)])


class Library:
    """Compiled code, which stays in executable memory for as long as this object lives."""

    address: Callable[[str], int]  # returns the address of the function with this name

    def __init__(self, code: bytes) -> None:
        form, _, rest = bytes(code).partition(b"\n")
        if form == b"image":
            exports, imports, image = rest.split(b"\n", 2)
            self._memory, start = _map_image(image, _offsets(imports))
            self.address = {name: start + at for name, at in _offsets(exports).items()}.__getitem__
        else:
            sizes, _, body = rest.partition(b"\n")
            ends = accumulate(map(int, sizes.split()), initial=0)
            objects = [body[a:b] for a, b in pairwise(ends)]
            # The bound method keeps the engine alive.
            self.address = import_jit().load_objects(objects, host_target()).address

    def keep_forever(self) -> None:
        """Never unload the code, since threads may be running it as the interpreter shuts down."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _offsets(line: bytes) -> dict[str, int]:
    pairs = (pair.rpartition("=") for pair in line.decode().split())
    return {name: int(offset) for name, _, offset in pairs}


def _map_image(image: bytes, imports: Mapping[str, int]) -> tuple[mmap.mmap, int]:
    """Copy an image into fresh pages, fill in its imports, and make the pages executable."""
    process = ctypes.CDLL(None)
    memory = mmap.mmap(-1, len(image) or 1, mmap.MAP_PRIVATE)
    memory.write(image)
    for name, at in imports.items():
        memory[at : at + 8] = _c_function(process, name).to_bytes(8, "little")
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    size, protection = ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC
    if process.mprotect(ctypes.c_void_p(start), size, protection):
        raise BackendError(FORBIDDEN)
    return memory, start


def _c_function(process: ctypes.CDLL, name: str) -> int:
    """Return the address of a function of the C library, which Python has loaded with libm."""
    try:
        return ctypes.cast(process[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise BackendError(f"generated code calls {name}, which the C library lacks") from None
