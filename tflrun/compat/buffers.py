"""LiteRT's `TensorBuffer`, through which a `CompiledModel` takes and gives its tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tflrun.compat.errors import also
from tflrun.errors import InputError
from tflrun.ir.types import Array, Shape


class TensorBuffer:
    """A tensor's elements, in host memory. It is written and read flat, from its start."""

    def __init__(self, array: Array, borrowed: bool = False) -> None:
        self._array: Array | None = array
        self._borrowed = borrowed

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> TensorBuffer:
        """Wrap an array with no copy, so that a run reads or writes the array itself."""
        if not (isinstance(data_array, np.ndarray) and data_array.flags.c_contiguous):
            raise also(ValueError, InputError("a buffer needs a C-contiguous NumPy array"))
        return cls(data_array.reshape(-1), borrowed=True)

    def write(self, data_array: Array) -> None:
        if not isinstance(data_array, np.ndarray):
            raise also(ValueError, InputError("a buffer is written from a NumPy array"))
        self._first(data_array.size, data_array.dtype)[:] = data_array.reshape(-1)

    def read(self, num_elements: int, output_dtype: DTypeLike) -> Array:
        return self._first(num_elements, output_dtype).copy()

    def get_tensor_details(self) -> dict[str, Any]:
        array = self._whole()
        return {"dtype": array.dtype.name, "shape": list(array.shape)}

    def destroy(self) -> None:
        self._array = None

    def _whole(self) -> Array:
        if self._array is None:
            raise also(ValueError, InputError("the buffer has been destroyed"))
        return self._array

    def _first(self, count: int, dtype: DTypeLike) -> Array:
        """Return the first elements, or all the bytes. LiteRT would reinterpret any type."""
        array = self._whole()
        if np.dtype(dtype).itemsize == 1 and count == array.nbytes > array.size:
            return array.reshape(-1).view(dtype)
        if np.dtype(dtype) != array.dtype:
            problem = f"the buffer holds {array.dtype}, not {np.dtype(dtype)}"
            raise also(ValueError, InputError(problem))
        if not 0 <= count <= array.size:
            raise also(
                RuntimeError, InputError(f"the buffer has {array.size} elements, not {count}")
            )
        return array.reshape(-1)[:count]

    def _as_input(self, shape: Shape) -> Array:
        return self._first(math.prod(shape), self._whole().dtype).reshape(shape)

    def _receive(self, result: Array) -> None:
        """Take a run's result. Unless it is the caller's memory, the buffer takes its size too."""
        if self._borrowed:
            self.write(result)
        else:
            self._whole()
            self._array = result.copy()
