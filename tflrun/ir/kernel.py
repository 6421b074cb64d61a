"""The primitives that operators lower to, and that the fast backends implement.

A kernel visits every position of its `shape` and performs its stores there. Their expressions are
in `coordinates(shape)`, and in `accumulator(...)` if the kernel has a core, such as a
contraction, whose hot loop each backend designs by hand. Without a core it is a map, or, if its
expressions hold reductions, a reduce. `sequential.py` has the one kernel that is no loop nest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from tflrun.classes import cached_property, dataclass
from tflrun.ir.attention import Attention
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, variable, walk
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, coordinates, has_free_sizes, ravel
from tflrun.ir.packed import PackedProduct
from tflrun.ir.reduction import reductions
from tflrun.ir.sizes import FreeSizes, hint, is_free
from tflrun.ir.sliding import Sliding
from tflrun.ir.structure import Structure, kernel_structure
from tflrun.ir.types import DType, Shape
from tflrun.ir.view import Load, View, load, replace_loads
from tflrun.limits import KERNEL_ELEMENT

ACCUMULATOR = "accumulator"


def accumulator(dtype: DType) -> Expr:
    """Return the variable that holds the core's result at the kernel's position."""
    return variable(ACCUMULATOR, dtype)


@dataclass(frozen=True, slots=True)
class Contract:
    """The sum of (x - x_zero) * (w - w_zero) over taps and channels; taps outside add nothing.

    x is [*groups, batch, height, width, channels], w is [*groups, outputs, *size, channels], and
    the kernel's shape is [*groups, batch, *sliding.output, outputs]. Integer sums wrap in `dtype`.
    """

    x: View
    w: View
    sliding: Sliding
    dtype: DType
    x_zero: int = 0
    w_zero: int = 0
    noise_sensitive: bool = False  # if so, a float result may depend only on its own window
    sparse_input: bool = False  # if so, the zeros in x are probably many, and may be skipped
    dense_weights: bool = False  # if so, every result depends on all channels of x about equally

    kind: ClassVar[Literal["contract"]] = "contract"
    operand_names: ClassVar[tuple[str, ...]] = ("x", "w")

    @property
    def depth(self) -> int:
        return self.sliding.taps * self.x.shape[-1]


@dataclass(frozen=True, slots=True)
class Window:
    """The sum or the largest of x * w over the taps, channel by channel; x is `fill` outside.

    x is [batch, height, width, channels], w is [*size, channels] or None for 1, and the kernel's
    shape is [batch, *sliding.output, channels]. Both are converted to `dtype` first.
    The largest skips NaN, and is -inf if there is nothing else.
    """

    x: View
    w: View | None
    sliding: Sliding
    dtype: DType
    combine: Literal["add", "max"] = "add"
    fill: float = 0

    kind: ClassVar[Literal["window"]] = "window"
    operand_names: ClassVar[tuple[str, ...]] = ("x", "w")

    @property
    def depth(self) -> int:
        return self.sliding.taps


Core: TypeAlias = Contract | Window | PackedProduct | Attention
Kind = Literal[
    "contract", "window", "packed", "attention", "reduce", "permute", "map", "sequential"
]


@dataclass(frozen=True, slots=True)
class Store:
    """Writes `value` where `mask` holds. No element of a buffer is written twice."""

    buffer: Buffer
    address: Index
    value: Expr
    mask: Expr = TRUE


@dataclass(frozen=True, eq=False)
class Kernel:
    """A loop nest. It never reads a buffer that it writes. `nodes` are the operators it runs."""

    shape: Shape
    stores: tuple[Store, ...]
    core: Core | None = None
    nodes: tuple[Node, ...] = ()
    label: str = ""  # what a backend's pass made it for, such as "pad"
    origin: int = 0  # after a backend's passes, the position of the fused kernel that it serves

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def expressions(self) -> list[Expr]:
        return [part for store in self.stores for part in (store.address, store.value, store.mask)]

    @property
    def dense_store(self) -> Store | None:
        """Its only store, if that writes every position, in row-major order."""
        if len(self.stores) != 1 or (store := self.stores[0]).mask is not TRUE:
            return None
        return store if store.address is ravel(coordinates(self.shape), self.shape) else None

    @cached_property
    def has_free_sizes(self) -> bool:
        numbers = [*self.shape, *self.outline, *(buffer.size for buffer in self.writes)]
        in_operands = any(view.layout.has_free_sizes for view in self.operands)
        return is_free(*numbers) or in_operands or has_free_sizes(self.expressions)

    @property
    def operands(self) -> list[View]:
        """The views that the core reads."""
        if self.core is None:
            return []
        return [view for name in self.core.operand_names if (view := getattr(self.core, name))]

    @cached_property
    def loads(self) -> list[Load]:
        parts = walk(self.expressions, lambda expr: bool(expr.buffers))
        return [expr for expr in parts if isinstance(expr, Load)]

    @cached_property
    def reads(self) -> list[Buffer]:
        """The buffers that it reads, in an order that depends only on its structure."""
        operands = [view.buffer for view in self.operands]
        loaded = [buffer for expr in self.expressions for buffer in expr.buffers]
        return list(dict.fromkeys(operands + loaded))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list({store.buffer: None for store in self.stores})

    @cached_property
    def kind(self) -> Kind:
        if self.core is not None:
            return self.core.kind
        if any(expr.reduces for expr in self.expressions):
            return "reduce"
        return "permute" if all(isinstance(s.value, Load) for s in self.stores) else "map"

    @cached_property
    def row_rank(self) -> int:
        """How many leading axes the reductions depend on: the other axes share their results."""
        used = {name for part in reductions(self.expressions) for name in part.variables}
        return max((a + 1 for a in range(len(self.shape)) if f"i{a}" in used), default=0)

    @property
    def is_one_row(self) -> bool:
        """Whether all positions share its reductions, so that each share of them repeats those."""
        return self.kind == "reduce" and hint(math.prod(self.shape[: self.row_rank])) == 1

    @property
    def flops(self) -> int:
        if self.core is not None:
            return self.size * self.core.depth * min(len(self.operands), 2)
        rows = math.prod(self.shape[: self.row_rank])
        return self.size + rows * sum(part.extent for part in reductions(self.expressions))

    @property
    def work(self) -> int:
        """Its cost, in the units of the limit on work."""
        if self.core and self.kind != "window":
            return self.size * (self.core.depth + KERNEL_ELEMENT)
        return self.flops * KERNEL_ELEMENT

    @property
    def traffic(self) -> int:
        """The bytes of every buffer that it touches."""
        return sum(buffer.nbytes for buffer in (*self.reads, *self.writes))

    @property
    def outline(self) -> list[object]:
        """Its control flow, for a fingerprint. Only a sequential kernel has any."""
        return []

    @cached_property
    def structure(self) -> Structure:
        return kernel_structure(self)

    def tagged(self, label: str, origin: int) -> Kernel:
        """Return it with another label and origin. Unlike `replace`, this keeps cached analyses."""
        if (label, origin) == (self.label, self.origin):
            return self
        kernel = object.__new__(type(self))
        vars(kernel).update(vars(self), label=label, origin=origin)
        return kernel

    def with_operands(self, change: Callable[[View], View]) -> Kernel:
        core = self.core
        if core is None:
            return self
        views = {name: getattr(core, name) for name in core.operand_names}
        changed: dict[str, Any] = {name: change(view) for name, view in views.items() if view}
        return replace(self, core=replace(core, **changed))

    def with_buffers(self, instead: Mapping[Buffer, Buffer]) -> Kernel:
        """Return the kernel with each buffer that is a key of `instead` replaced."""

        def redirected(old: Load) -> Expr:
            return load(instead[old.payload], old.address, old.mask)

        read = [buffer for buffer in self.reads if buffer in instead]
        kernel = self.with_expressions(lambda parts: replace_loads(parts, read, redirected))
        kernel = kernel.with_operands(lambda x: replace(x, buffer=instead.get(x.buffer, x.buffer)))
        stores = (replace(s, buffer=instead.get(s.buffer, s.buffer)) for s in kernel.stores)
        return replace(kernel, stores=tuple(stores))

    def with_expressions(self, change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Kernel:
        """Return the kernel with all its addresses, values and masks rewritten together."""
        changed = change(self.expressions)
        if changed == self.expressions:  # it then keeps its cached analyses
            return self
        parts, stores = iter(changed), []
        for store, address, value, mask in zip(self.stores, parts, parts, parts, strict=True):
            assert isinstance(address, Index)
            stores.append(Store(store.buffer, address, value, mask))
        return replace(self, stores=tuple(stores))


class Watch(NamedTuple):
    """Marks a loop that may never end, and that the limits on iterations must therefore stop."""

    operator: str  # for messages
    deciding: tuple[Buffer, ...] | None  # the variables that decide when it ends, if they are known


@dataclass(frozen=True, eq=False, slots=True)
class Jump:
    """Ends a basic block, before the kernel at `position`. `control.py` emits these.

    It first copies each of `moves`, a target and a source. Then it goes `distance` blocks on from
    its own, so that 0 repeats that one; but if the bool in `condition` is false, to the next.
    """

    position: int
    distance: int
    condition: Buffer | None = None
    moves: tuple[tuple[Buffer, Buffer], ...] = ()
    repeats: int = 1  # the iterations of a counted loop
    watch: Watch | None = None

    @property
    def buffers(self) -> list[Buffer]:
        moved = [buffer for move in self.moves for buffer in move]
        watched = self.watch.deciding or () if self.watch else ()
        return [*moved, *watched, *filter(None, [self.condition])]

    def shifted(self, kernels: int) -> Jump:
        return replace(self, position=self.position + kernels)


@dataclass(frozen=True, eq=False)
class Segment:
    """Kernels that one backend runs in order. Each output is a dense view of a whole buffer."""

    inputs: Sequence[Buffer]
    outputs: Sequence[View]
    kernels: Sequence[Kernel]
    resident: frozenset[Buffer] = frozenset()  # outputs that may stay in the program's memory
    jumps: Sequence[Jump] = ()  # its loops and branches, by position
    # The first inputs, which are also the first outputs. Their memory is the run's, not the
    # program's, and kernels overwrite only a window of each.
    donated: Sequence[Buffer] = ()
    sizes: FreeSizes | None = None  # what its free sizes refer to, if it has any

    @property
    def updates_in_place(self) -> bool:
        """Whether a resident output is also an input. Kernels overwrite only a part of it."""
        return not self.resident.isdisjoint(self.inputs)

    def numbered(self) -> Segment:
        """Return it with each kernel's position as that kernel's `origin`."""
        return replace(self, kernels=[k.tagged(k.label, n) for n, k in enumerate(self.kernels)])


def without_dead_stores(kernels: Sequence[Kernel], outputs: Iterable[Buffer]) -> list[Kernel]:
    """Drop the stores that no output depends on, and the kernels that are left with none."""
    needed, kept = set(outputs), []
    for kernel in reversed(kernels):
        if needed.isdisjoint(kernel.writes):
            continue
        if kernel.stores and not needed.issuperset(kernel.writes):  # a sequential one stays whole
            kernel = replace(kernel, stores=tuple(s for s in kernel.stores if s.buffer in needed))
        kept.append(kernel)
        needed.update(kernel.reads)
    return kept[::-1]
