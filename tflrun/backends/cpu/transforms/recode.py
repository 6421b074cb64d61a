"""Converts an operand's elements to the type that a dot-product instruction takes."""

from tflrun.classes import dataclass
from tflrun.ir.expr import Expr
from tflrun.ir.types import INT32, INT64, UINT8, DType


@dataclass(frozen=True)
class Recode:
    """Adds `shift` to an element, and casts it to `dtype`."""

    dtype: DType
    shift: int

    def __call__(self, x: Expr) -> Expr:
        if not self.shift:
            return x.cast(self.dtype)
        if self.dtype.kind == "f":
            return x.cast(self.dtype) + self.shift
        return (x.cast(INT64 if self.dtype == INT64 else INT32) + self.shift).cast(self.dtype)

    def in_bytes(self, x: Expr) -> Expr:
        """Do the same, without widening a byte that only changes its sign bit.

        That suits a plain copy. In an epilogue, the wider sum joins the requantizing for nothing.
        """
        flips = self.shift and x.dtype.itemsize == self.dtype.itemsize == 1
        return (x.bitcast(UINT8) ^ 0x80).bitcast(self.dtype) if flips else self(x)
