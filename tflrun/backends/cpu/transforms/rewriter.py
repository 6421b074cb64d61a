"""What the CPU's passes share: their context, and a way to replace each kernel with several."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import field, replace

from tflrun.backends.cpu.executable import Packing, Variant
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.recode import Recode
from tflrun.classes import dataclass
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Kernel, Segment, Store
from tflrun.ir.types import Shape
from tflrun.ir.view import View

Element = Callable[[Sequence[Index]], Expr]


@dataclass
class Context:
    """The options of one compilation, and what its passes tell each other."""

    target: Target
    variant: Variant
    threads: int
    several_signatures: bool = False  # if so, shapes as unlike as prefill and decode share weights
    free_axes: bool = False  # if so, other shapes are likely to share the large weights
    fits_cache: bool = False  # whether the segment's constants stay in a core's cache between runs
    # How each shared constant is packed, by its use: as earlier programs did, or as chosen here.
    packings: dict[Buffer, dict[str, Packing]] = field(default_factory=dict)
    recoded: dict[tuple[Buffer, Recode], Buffer] = field(default_factory=dict)
    # What packed products have computed from an x, for those that share it.
    prepared: dict[object, View] = field(default_factory=dict)
    # The recoded copies that a buffer's own writers store, by that buffer.
    duplicates: dict[Buffer, tuple[Buffer, Recode]] = field(default_factory=dict)


class Rewriter:
    """Collects the kernels that a pass makes, in order."""

    def __init__(self, segment: Segment, context: Context) -> None:
        self.context, self.target = context, context.target
        self.kernels: list[Kernel] = []
        self.origin = 0  # that of the kernel which is being rewritten
        self._inputs = set(segment.inputs)
        self._writers: dict[Buffer, list[int]] = defaultdict(list)

    def add(self, label: str, kernel: Kernel) -> None:
        for buffer in kernel.writes:
            self._writers[buffer].append(len(self.kernels))
        self.kernels.append(kernel.tagged(label, self.origin))

    def map(self, label: str, shape: Shape, element: Element) -> View:
        """Add a map that fills a new tensor, and return that tensor."""
        value = element(coordinates(shape))
        result = View.new(shape, value.dtype)
        self.fill(label, result, lambda _: value)
        return result

    def fill(self, label: str, result: View, element: Element) -> None:
        at = coordinates(result.shape)
        store = Store(result.buffer, result.layout.address(at), element(at))
        self.add(label, Kernel(result.shape, (store,)))

    def recoded(self, view: View, recode: Recode) -> View:
        """Return the same view of a recoded copy of its buffer.

        The kernels that write the buffer get a duplicate store, which saves a pass over memory.
        """
        buffer, known = view.buffer, self.context.recoded
        if (buffer, recode) not in known:
            copy = View.new((buffer.size,), recode.dtype)
            # An input that is updated in place has writers, but they store only a part of it.
            writers = [] if buffer in self._inputs else self._writers[buffer]
            writers = [n for n in writers if self.kernels[n].kind != "sequential"]
            self._writers[copy.buffer] = list(writers)
            for number in writers:
                kernel = self.kernels[number]
                added = [
                    replace(store, buffer=copy.buffer, value=recode(store.value))
                    for store in kernel.stores
                    if store.buffer is buffer
                ]
                self.kernels[number] = replace(kernel, stores=(*kernel.stores, *added))
            if not writers:
                self.fill(
                    "convert", copy, lambda at: recode.in_bytes(View(buffer, copy.layout)[at])
                )
            elif recode.dtype.itemsize <= 2:
                self.context.duplicates[buffer] = (copy.buffer, recode)
            known[buffer, recode] = copy.buffer
        return View(known[buffer, recode], view.layout)


def kernel_pass(
    rewrite: Callable[[Kernel, Rewriter], Kernel],
) -> Callable[[Segment, Context], Segment]:
    """Make a pass from a function that returns a kernel's replacement, and may add others first."""

    def run(segment: Segment, context: Context) -> Segment:
        out = Rewriter(segment, context)
        for kernel in segment.kernels:
            out.origin = kernel.origin
            replacement = rewrite(kernel, out)
            out.add(replacement.label, replacement)
        return replace(segment, kernels=out.kernels)

    return run


def is_plain_contraction(kernel: Kernel) -> bool:
    """Whether it is a contraction for which no earlier pass has chosen an algorithm."""
    return kernel.kind == "contract" and not kernel.label
