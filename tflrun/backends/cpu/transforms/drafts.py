"""The list of kernels that a segment becomes, as each of its own is prepared."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tflrun.backends.cpu.executable import NEEDS_DIRECT
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import where
from tflrun.ir.index import Index, as_index, coordinates
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.types import INT32, INT64, DType, Shape
from tflrun.ir.view import Load, View, load, replace_loads

Element = Callable[[Sequence[Index]], Expr]

FLAG_WORDS = Buffer(2, INT32)  # what the blueprint's FLAGS cell points to


def set_flag(flag: int, condition: Expr) -> Store:
    return Store(FLAG_WORDS, as_index(flag), constant(1, INT32), condition)


def retry_unless_finite(probe: Expr) -> Store:
    return set_flag(NEEDS_DIRECT, ~(abs(probe) < math.inf))


@dataclass(frozen=True)
class Recode:
    """An element of an operand in a dot's type, with `shift` added."""

    dtype: DType
    shift: int

    def __call__(self, x: Expr) -> Expr:
        if not self.shift:
            return x.cast(self.dtype)
        if self.dtype.kind == "f":
            return x.cast(self.dtype) + self.shift
        return (x.cast(INT64 if self.dtype == INT64 else INT32) + self.shift).cast(self.dtype)


class Draft(NamedTuple):
    kernel: Kernel
    label: str
    origin: int  # which of the segment's kernels it serves


class Drafts:
    def __init__(self) -> None:
        self.origin = 0
        self._drafts: list[Draft] = []
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        self._recoded: dict[tuple[Buffer, Recode], Buffer] = {}

    def add(self, label: str, kernel: Kernel) -> None:
        for buffer in kernel.writes:
            self._writers[buffer].append(len(self._drafts))
        self._drafts.append(Draft(kernel, label, self.origin))

    def map(self, label: str, shape: Shape, element: Element) -> View:
        value = element(coordinates(shape))
        result = View.new(shape, value.dtype)
        self.fill(label, result, lambda _: value)
        return result

    def fill(self, label: str, result: View, element: Element) -> None:
        at = coordinates(result.shape)
        store = Store(result.buffer, result.layout.address(at), element(at))
        self.add(label, Kernel(result.shape, (store,)))

    def recoded(self, view: View, recode: Recode) -> View:
        """The view of a twin of its buffer, which the kernels that write that buffer also write."""
        buffer = view.buffer
        if (buffer, recode) not in self._recoded:
            twin = View.new((buffer.size,), recode.dtype)
            writers = self._writers[buffer]
            self._writers[twin.buffer] = list(writers)
            for number in writers:
                kernel = self._drafts[number].kernel
                added = [
                    replace(store, buffer=twin.buffer, value=recode(store.value))
                    for store in kernel.stores
                    if store.buffer is buffer
                ]
                kernel = replace(kernel, stores=(*kernel.stores, *added))
                self._drafts[number] = self._drafts[number]._replace(kernel=kernel)
            if not writers:
                self.fill("convert", twin, lambda at: recode(View(buffer, twin.layout)[at]))
            self._recoded[buffer, recode] = twin.buffer
        return View(self._recoded[buffer, recode], view.layout)

    def needed_for(self, outputs: Sequence[Buffer]) -> list[Draft]:
        """Without the stores that twins have made needless."""
        needed, kept = {*outputs, FLAG_WORDS}, []
        stand_ins = self._stand_ins(needed)

        def from_twin(read: Load) -> Expr:
            twin, recode = stand_ins[read.payload]
            value = Recode(read.dtype, -recode.shift)(load(twin, read.address, read.mask))
            return where(read.mask, value, 0)

        for draft in reversed(self._drafts):
            if stores := tuple(store for store in draft.kernel.stores if store.buffer in needed):
                kernel = replace(draft.kernel, stores=stores)
                if swapped := stand_ins.keys() & kernel.reads:
                    kernel = kernel.with_expressions(
                        partial(replace_loads, buffers=swapped, value=from_twin)
                    )
                kept.append(draft._replace(kernel=kernel))
                needed.update(kernel.reads)
        return kept[::-1]

    def _stand_ins(self, outputs: set[Buffer]) -> dict[Buffer, tuple[Buffer, Recode]]:
        """Twins that can serve a buffer's other readers too, such as a residual sum."""
        essential = outputs | {x.buffer for draft in self._drafts for x in draft.kernel.operands}
        return {
            buffer: (twin, recode)
            for (buffer, recode), twin in self._recoded.items()
            if self._writers[buffer] and buffer not in essential and twin.dtype.itemsize <= 2
        }
