"""Chooses how to vectorize a map or a reduction: which positions share a vector."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tflrun.backends.cpu.llvm.access import LANE, family, pattern_of
from tflrun.backends.cpu.llvm.emitter import reduction_lanes, work
from tflrun.backends.cpu.llvm.routine import Axis, tile_count
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.classes import dataclass
from tflrun.ir.expr import Expr, substitute, walk
from tflrun.ir.index import Index, coordinate, coordinates
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.reduction import STEP, Reduction, reductions
from tflrun.ir.sizes import below, divides, fitted, hint, is_free
from tflrun.ir.types import BOOL, ceil_div
from tflrun.ir.view import Load

_MOST_LANES = 64
_LONGEST_CHAIN = 14  # of dependent operations that a core overlaps well with the next iteration's


@dataclass(frozen=True)
class Lanes:
    """The positions in one vector: a tile of up to two axes."""

    axes: tuple[Axis, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(axis.tile for axis in self.axes)

    def spread(self, roots: Sequence[Expr]) -> list[Expr]:
        """Rewrite expressions in terms of the tile's position and the lane."""
        rest, at = coordinate(LANE, self.count), {}
        for axis in reversed(self.axes):
            at[axis.name], rest = axis.start + rest % axis.tile, rest // axis.tile
        return substitute(roots, at)


def choose_lanes(kernel: Kernel, target: Target) -> tuple[Lanes, float]:
    """Return the fastest vectorization, and its estimated cycles."""
    estimate = _Estimate(kernel, target)
    costs = {lanes: estimate.cycles(lanes) for lanes in _candidates(kernel, estimate.item, target)}
    return min(costs.items(), key=lambda item: item[1])


def reduced_names(kernel: Kernel) -> set[str]:
    """Return the coordinates that some reduction depends on."""
    return {name for part in reductions(kernel.expressions) for name in part.variables}


def _candidates(kernel: Kernel, itemsize: int, target: Target) -> Iterator[Lanes]:
    """A tile along a free axis becomes a guard even if it is not chosen, so few are offered."""
    axes, most, reduces = _axes(kernel), target.vector_bytes // itemsize, kernel.kind == "reduce"
    if kernel.writes == [FLAG_WORDS] and is_free(*kernel.shape):  # a check of each Winograd tile
        axes = []

    def tiled(axis: Axis, tile: int) -> Axis:
        return Axis(axis.number, axis.extent, fitted(tile, axis.extent))

    streams = bool(axes) and not reduces and _streams_along(kernel, axes[-1], most)
    for axis in axes[-1:] if streams else reversed(axes):
        # Several registers overlap their latencies, and read whole runs of cache lines.
        if itemsize == 4 and (reduces or (axis is axes[-1] and _is_long_chain(kernel))):
            long = not (reduces or is_free(axis.extent)) and axis.extent > _MOST_LANES * most
            wide = [count for count in (4 * most, 2 * most) if long or divides(count, axis.extent)]
            yield from (Lanes((tiled(axis, count),)) for count in wide[:1])
        yield Lanes((tiled(axis, most),))
    if len(axes) > 1:
        *others, last = axes
        # A short last axis goes into the vector whole, several times over.
        if not is_free(last.extent) and last.extent < most:
            outer = tiled(others[-1], most // math.gcd(most, last.extent))
            if outer.tile * last.extent <= _MOST_LANES:
                yield Lanes((outer, tiled(last, last.extent)))
        for axis in () if reduces else _transposed_axes(kernel, others, last):
            run = min(most, _MOST_LANES // 4)
            yield from (Lanes((tiled(axis, a), tiled(last, b))) for a, b in ((4, run), (run, 4)))
    yield Lanes()


def _streams_along(kernel: Kernel, axis: Axis, lanes: int) -> bool:
    """Return whether the axis fills a vector, and no access is strided along it."""
    at = coordinates(kernel.shape)[axis.number]
    strides = (access.address.stride(at) for access in _grouped(kernel.loads, kernel.stores))
    return hint(axis.extent) >= lanes and all(s is not None and hint(s) in (0, 1) for s in strides)


def _is_long_chain(kernel: Kernel) -> bool:
    first, *others = (store.value for store in kernel.stores)
    return not others and first.depth > _LONGEST_CHAIN and work([first]) > _LONGEST_CHAIN


def _axes(kernel: Kernel) -> list[Axis]:
    return [
        Axis(number, extent) for number, extent in enumerate(kernel.shape) if not below(extent, 2)
    ]


def _transposed_axes(kernel: Kernel, others: Sequence[Axis], last: Axis) -> list[Axis]:
    """Find the axes along which an access is contiguous, if it is strided along the last."""
    at = coordinates(kernel.shape)
    addresses = [access.address for access in _grouped(kernel.loads, kernel.stores)]
    strided = [address for address in addresses if address.stride(at[last.number]) not in (0, 1)]
    return [axis for axis in others if any(a.stride(at[axis.number]) == 1 for a in strided)]


def _widest_item(kernel: Kernel) -> int:
    """Return the bytes of the widest computed type, at most 4: wider ones take two vectors."""
    parts = walk([store.value for store in kernel.stores], lambda e: not isinstance(e, Index))
    sizes = [1 if part.dtype == BOOL else part.dtype.itemsize for part in parts if part.variables]
    indirect = any(load.address.buffers for load in kernel.loads)
    return 4 if indirect or not sizes else min(max(sizes), 4)


def loop_order(kernel: Kernel, lanes: Lanes) -> list[Axis]:
    """Order the loops. Those that a reduction depends on are outermost, so that it is hoisted."""
    tiled = {axis.number: axis for axis in lanes.axes}
    axes = [tiled.get(axis.number, axis) for axis in _axes(kernel)]
    reduced = reduced_names(kernel)
    return sorted(axes, key=lambda axis: axis.name not in reduced)


@dataclass
class _Access:
    """A group of `count` loads or stores whose addresses differ only by constants."""

    address: Index
    itemsize: int
    stores: bool
    count: int = 0


def _grouped(loads: Iterable[Load], stores: Iterable[Store] = ()) -> list[_Access]:
    each = [_Access(load.address, load.dtype.itemsize, False) for load in loads]
    each += [_Access(store.address, store.buffer.dtype.itemsize, True) for store in stores]
    groups: dict[Hashable, _Access] = {}
    for one in each:
        groups.setdefault((family(one.address), one.itemsize, one.stores), one).count += 1
    return list(groups.values())


class _Estimate:
    """Estimates a kernel's cycles, well enough to rank the ways to vectorize it."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self.item = _widest_item(kernel)
        self._work = work(store.value for store in kernel.stores)
        once = [load for load in kernel.loads if STEP not in load.variables]
        self._accesses = _grouped(once, kernel.stores)

    def cycles(self, lanes: Lanes) -> float:
        axes = loop_order(self._kernel, lanes)

        def iterations(variables: frozenset[str]) -> int:
            """Count the iterations of the innermost loop over any of these variables."""
            used = [place + 1 for place, axis in enumerate(axes) if axis.name in variables]
            return hint(tile_count(axes[: max(used, default=0)]))

        total = hint(tile_count(axes)) * self._computing(self._work, lanes.count)
        spread = lanes.spread([access.address for access in self._accesses])
        for access, address in zip(self._accesses, spread, strict=True):
            total += iterations(access.address.variables) * self._moving(
                access, address, lanes.count
            )
        for part in reductions(self._kernel.expressions):
            total += iterations(part.variables) * self._reducing(part, lanes)
        return total

    def _reducing(self, part: Reduction, lanes: Lanes) -> float:
        inside = walk([part.body], lambda expr: STEP in expr.variables)
        accesses = _grouped(expr for expr in inside if isinstance(expr, Load))
        addresses = [access.address for access in accesses]
        if any(axis.name in part.variables for axis in lanes.axes):
            count, steps, folding, spread = (
                lanes.count,
                hint(part.extent),
                0,
                lanes.spread(addresses),
            )
        else:
            count = reduction_lanes(part, self._target)
            steps, folding = ceil_div(hint(part.extent), count), 3 * count.bit_length()
            at = coordinate(STEP, part.extent // count) * count + coordinate(LANE, count)
            spread = substitute(addresses, {STEP: at})
        moving = sum(self._moving(*both, count) for both in zip(accesses, spread, strict=True))
        return steps * (self._computing(work([part.body]), count) + moving) + folding

    def _computing(self, operations: int, lanes: int) -> float:
        return 1 + operations * ceil_div(lanes * self.item, self._target.vector_bytes) / 2

    def _moving(self, access: _Access, address: Expr, lanes: int) -> float:
        assert isinstance(address, Index)
        pattern = pattern_of(address, lanes)
        if pattern.is_uniform:
            return access.count
        if runs := pattern.runs(exactly=access.stores):
            size = runs.length * access.itemsize
            moves: float = len(runs.starts) * ceil_div(size, self._target.vector_bytes)
            if access.stores:  # so that a transposition has short loads, not short stores
                moves += 0.1 * (len(runs.starts) - 1)
            shuffles = 2 * ceil_div(len(runs.starts) * size, self._target.vector_bytes)
            return access.count * (moves + shuffles * (runs.places != list(range(lanes))))
        return access.count * lanes * (2 if access.stores else 1.5) * (1 + (access.itemsize < 4))
