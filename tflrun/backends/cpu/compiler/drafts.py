"""The list of kernels that a segment becomes, as each of its own is prepared."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr, variable
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.types import INT32, Shape
from tflrun.ir.view import View

Element = Callable[[Sequence[Index]], Expr]

ALARM_WORD = Buffer(1, INT32)  # what the blueprint's ALARM cell points to


class Draft(NamedTuple):
    kernel: Kernel
    label: str
    origin: int  # which of the segment's kernels it serves


class Drafts:
    def __init__(self) -> None:
        self.origin = 0
        self._drafts: list[Draft] = []
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        self._recoded: dict[tuple[Buffer, Hashable], Buffer] = {}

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

    def recoded(self, view: View, recode: Callable[[Expr], Expr]) -> View:
        """The view of a twin of its buffer, which the kernels that write that buffer also write."""
        buffer = view.buffer
        if (buffer, recode) not in self._recoded:
            twin = View.new((buffer.size,), recode(variable("x", buffer.dtype)).dtype)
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
        needed, kept = {*outputs, ALARM_WORD}, []
        for draft in reversed(self._drafts):
            if stores := tuple(store for store in draft.kernel.stores if store.buffer in needed):
                kept.append(draft._replace(kernel=replace(draft.kernel, stores=stores)))
                needed.update(kept[-1].kernel.reads)
        return kept[::-1]
