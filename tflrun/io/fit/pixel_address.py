"""Finds a picture's pixels without copying them, through Pillow's export to Apache Arrow."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image


class _ArrowArray(ctypes.Structure):
    """The first fields of the structure in Arrow's C data interface."""


_ArrowArray._fields_ = (
    ("counts", ctypes.c_int64 * 5),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def pixel_address(image: Image.Image) -> Iterator[int | None]:
    """Yield the address of an RGB image's rows, which have four bytes a pixel.

    It is None if Pillow holds them in several blocks, as it does beyond 16 MB.
    """
    try:
        _, capsule = image.__arrow_c_array__()
    except ValueError:
        yield None
    else:
        yield _open_capsule(capsule, b"arrow_array")[0].children[0][0].buffers[1]
