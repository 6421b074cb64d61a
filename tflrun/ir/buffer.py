"""Flat storage, which kernels read and write."""

from dataclasses import field

from tflrun.classes import dataclass
from tflrun.ir.types import Array, DType


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Storage for `size` elements. For a constant, `data` is a flat array of them."""

    size: int
    dtype: DType
    data: Array | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize
