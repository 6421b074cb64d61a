"""Emits vector loads and stores, with the cheapest instructions that their addresses allow."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import Frame
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, load_instruction
from tflrun.backends.cpu.target import Target
from tflrun.ir.buffer import Buffer
from tflrun.ir.evaluate import evaluate
from tflrun.ir.expr import walk
from tflrun.ir.index import Index, Terms, has_free_sizes
from tflrun.ir.kernel import ACCUMULATOR
from tflrun.ir.sizes import is_free

LANE = "lane"
VARYING = frozenset([LANE, ACCUMULATOR])

_WIDEST_BYTES = 4096  # of any one access
_MOST_SHUFFLED = 4  # elements that a shuffled load may read for each lane
_MOST_RUNS = 16
_PREFETCHED_BYTES = 2048
_ZEROS = f"@zeros = private constant [{_WIDEST_BYTES} x i8] zeroinitializer, align 64"


class Runs(NamedTuple):
    """Contiguous ranges of memory. In their concatenation, lane n's element is at `places[n]`."""

    starts: list[int]
    length: int
    places: list[int]


class Pattern:
    """How an address varies across the lanes of a vector, apart from its constant.

    A lane's address is the constant + `least` + the `shared` terms + its own entry of `steps` + the
    `remainder`, whose terms vary by lane in a way that is known only at run time.
    """

    def __init__(self, terms: Terms, lanes: int) -> None:
        self.shared: Terms = {}
        self.remainder: Terms = {}
        steps = [0] * lanes
        for term, weight in terms.items():
            if lanes == 1 or VARYING.isdisjoint(term.variables):
                self.shared[term] = weight
            elif not is_free(weight) and (numbers := _by_lane(term)) is not None:
                steps = [step + weight * n for step, n in zip(steps, numbers, strict=True)]
            else:
                self.remainder[term] = weight
        self.least = min(steps)
        self.steps = tuple([step - self.least for step in steps])
        self.is_uniform = not self.remainder and not any(self.steps)
        self.is_contiguous = not self.remainder and self.steps == tuple(range(lanes))

    def runs(self, exactly: bool) -> Runs | None:
        """Find a few runs that hold every lane's element; for a store, `exactly` those, once."""
        return None if self.remainder else _runs(self.steps, exactly)


@lru_cache(maxsize=1024)
def _runs(steps: tuple[int, ...], exactly: bool) -> Runs | None:
    lanes, distinct = len(steps), set(steps)
    span = max(distinct) + 1
    if exactly and len(distinct) < lanes:
        return None
    if span <= (lanes if exactly else _MOST_SHUFFLED * lanes):
        return Runs([0], span, list(steps))
    length = next(n for n in range(1, span) if n not in distinct)
    ordered = sorted(distinct)
    starts = ordered[::length]
    if length == 1 or len(starts) > _MOST_RUNS:
        return None
    if [start + n for start in starts for n in range(length)] != ordered:
        return None
    return Runs(starts, length, [bisect_left(ordered, step) for step in steps])


def family(address: Index) -> Hashable:
    """Return a key that is equal for addresses that differ only by a constant."""
    return (address.args, address.payload[0]) if address.op == "linear" else address


def pattern_of(address: Index, lanes: int) -> Pattern:
    if address.buffers:  # the cache must not keep a buffer alive
        return Pattern(address.terms, lanes)
    if address.op == "linear":
        return _cached_pattern(address.args, address.payload[0], lanes)
    return _cached_pattern(tuple(address.terms), (1,), lanes)


@lru_cache(maxsize=1024)
def _cached_pattern(terms: tuple[Index, ...], weights: tuple[int, ...], lanes: int) -> Pattern:
    return Pattern(dict(zip(terms, weights, strict=False)), lanes)


def _by_lane(term: Index) -> Sequence[int] | None:
    """Return a term's value in each lane, or None if it depends on more than the lane."""
    if term.op == "coordinate":
        return range(term.high + 1)
    if term.variables != {LANE} or any(part.op == "bounded" for part in walk([term])):
        return None
    if has_free_sizes([term]):
        return None
    return list(map(int, evaluate([term], {})[0]))


def load_runs(code: Frame, pointer: Value, element: str, runs: Runs, mask: Value | None) -> Value:
    """Load runs and shuffle them into place. Only contiguous lanes may have masks of their own."""
    pointers = [code.advanced(pointer, element, start) for start in runs.starts]
    whole = concatenate(code, [_load_run(code, at, element, runs.length, mask) for at in pointers])
    return whole if whole.lanes == 1 else code.shuffle(whole, runs.places)


def concatenate(code: Frame, parts: Sequence[Value]) -> Value:
    """Join vectors of one type, repeating the last until their count is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [code.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
    return parts[0]


def store_runs(code: Frame, pointer: Value, value: Value, runs: Runs, mask: Value | None) -> None:
    lanes = sorted(range(value.lanes), key=runs.places.__getitem__)
    for number, start in enumerate(runs.starts):
        part = code.shuffle(value, lanes[number * runs.length :][: runs.length])
        store_run(code, code.advanced(pointer, value.element, start), part, mask)


def _load_run(code: Frame, pointer: Value, element: str, lanes: int, mask: Value | None) -> Value:
    """Load consecutive elements, with zeros where the mask is false."""
    if mask is None:
        return code.load(pointer, element, lanes)
    if mask.lanes == 1:
        return code.load(code.select(mask, pointer, _zeros(code)), element, lanes)
    zeros = Value("zeroinitializer", element, lanes)
    masked = code.masked_load(pointer, mask, zeros)
    family = code.target.family
    if family == "avx512" or (family == "avx2" and element not in ("i8", "i16")):
        with code.outside(pointer.depth):  # masked loads do not start Zen's own prefetcher
            code.prefetch(code.advanced(pointer, "i8", _PREFETCHED_BYTES), level=1)
        return code.pure(element, lanes, masked, pointer, mask)
    # This target emulates a masked load with a branch for each lane, so avoid it if all are true.
    whole = code.call(f"llvm.vector.reduce.and.{mask.mangled}", literal(0, "i1"), mask)
    with code.outside(max(pointer.depth, mask.depth)):
        return code.either(whole, zeros, load_instruction(pointer, element, lanes), masked)


def store_run(code: Frame, pointer: Value, value: Value, mask: Value | None) -> None:
    """Store consecutive elements where the mask is true."""
    if mask is None:
        code.store(pointer, value)
    elif mask.lanes == 1:
        code.store(code.select(mask, pointer, code.discard(_WIDEST_BYTES)), value)
    else:
        code.masked_store(pointer, value, mask)


def any_lane(code: Frame, mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return code.call(f"llvm.vector.reduce.or.{mask.mangled}", literal(0, "i1"), mask)


def look_up(code: Frame, table: Value, size: int, index: Value) -> Value:
    """Look bytes up in a table of at most 256, which AVX-512 keeps in four registers."""
    if index.lanes > 16:
        parts = (code.shuffle(index, range(at, at + 16)) for at in range(0, index.lanes, 16))
        return concatenate(code, [look_up(code, table, size, part) for part in parts])
    words = code.shuffle(code.load(table, "i8", size), [min(n, size - 1) for n in range(256)])
    words = code.convert("bitcast", words, "i32", 64)
    quarters = [code.shuffle(words, range(first, first + 16)) for first in range(0, 64, 16)]
    word, name = code.binary("lshr", index, 2), "llvm.x86.avx512.vpermi2var.d.512"
    low, high = (code.call(name, index, quarters[n], word, quarters[n + 1]) for n in (0, 2))
    chosen = code.select(code.binary("icmp ult", index, 128), low, high)
    # A rotation counts modulo 32, which leaves just the byte's place within its word.
    rotated = code.intrinsic("fshr", chosen, chosen, code.binary("shl", index, 3))
    return code.convert("trunc", rotated, "i8")


def can_look_up(target: Target, buffer: Buffer, lanes: int) -> bool:
    small = buffer.dtype.itemsize == 1 and not is_free(buffer.size) and 1 < buffer.size <= 256
    return small and target.family == "avx512" and lanes in (16, 32, 64)


def gather(code: Frame, pointer: Value, element: str, steps: Value, mask: Value | None) -> Value:
    pointers = code.advanced(pointer, element, Offset(steps))
    if mask is not None:
        pointers = code.select(mask, pointers, _zeros(code))
    unused = Value("poison", element, steps.lanes)
    text = code.masked_load(pointers, _every_lane(code, steps.lanes), unused)
    return code.pure(element, steps.lanes, text, pointers)


def scatter(code: Frame, pointer: Value, value: Value, steps: Value, mask: Value | None) -> None:
    pointers = code.advanced(pointer, value.element, Offset(steps))
    if mask is not None:
        pointers = code.select(mask, pointers, code.discard(_WIDEST_BYTES))
    code.masked_store(pointers, value, _every_lane(code, steps.lanes))


def _every_lane(code: Frame, lanes: int) -> Value:
    """Return a mask that is all true. Masked-off lanes get a harmless address instead.

    A real mask would be moved to a general register, to be tested lane by lane. LLVM 22 does that
    with `vmovmskps` even from ymm16 and above, which cannot be encoded and reads another register.
    """
    return code.splat(literal(1, "i1"), lanes)


def _zeros(code: Frame) -> Value:
    code.declarations[_ZEROS] = None
    return Value("@zeros", "ptr")
