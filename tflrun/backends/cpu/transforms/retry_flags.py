"""Stores by which generated code asks for a run to be repeated with another variant."""

import math

from tflrun.backends.cpu.executable import NEEDS_DIRECT
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr, constant
from tflrun.ir.index import as_index
from tflrun.ir.kernel import Store
from tflrun.ir.types import INT32

FLAG_WORDS = Buffer(2, INT32)  # the linker binds it to the FLAGS cell


def set_flag(flag: int, condition: Expr) -> Store:
    return Store(FLAG_WORDS, as_index(flag), constant(1, INT32), condition)


def retry_unless_finite(probe: Expr) -> Store:
    return set_flag(NEEDS_DIRECT, ~(abs(probe) < math.inf))
