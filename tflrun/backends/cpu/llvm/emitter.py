"""Emits the instructions for expressions, for one vector of positions at a time.

An expression that depends on the coordinate `LANE` or on the accumulator is a vector. Any other is
a scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from tflrun.backends.cpu.llvm import access
from tflrun.backends.cpu.llvm.access import LANE, VARYING, Pattern, pattern_of
from tflrun.backends.cpu.llvm.arithmetic import convert, emit_operation, register_of
from tflrun.backends.cpu.llvm.routine import Bindings, Frame, element_of
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, literals
from tflrun.backends.cpu.target import Target
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, substitute, walk
from tflrun.ir.index import Index, Terms, coordinate
from tflrun.ir.kernel import Store
from tflrun.ir.reduction import STEP, Reduction, identity, reductions
from tflrun.ir.sizes import divides, equals, fitted, hint, is_free
from tflrun.ir.types import BOOL, FLOAT16, INT32
from tflrun.ir.view import Load

_SPECIAL = (Index, Load, Reduction)
_MOST_UNROLLED_WORK = 8  # operations in the body of a reduction
_SUM_BLOCK = 64  # terms; a long float sum is a sum of such blocks, and so on


def work(roots: Iterable[Expr], involving: frozenset[str] | None = None) -> int:
    """Estimate the instructions for some expressions, not counting their addresses.

    With `involving`, only the operations that depend on one of those variables count.
    """

    def counts(expr: Expr) -> bool:
        wanted = involving is None or not involving.isdisjoint(expr.variables)
        return wanted and bool(expr.args) and (not isinstance(expr, Index) or expr.op == "bounded")

    return sum(1 for _ in walk(roots, counts))


def reduction_lanes(part: Reduction, target: Target) -> int:
    """Choose the lanes for a reduction that is vectorized along its own steps.

    Several registers at once overlap their latencies.
    """
    width = target.vector_bytes // 4
    whole = [count for count in (4 * width, 2 * width) if divides(count, part.extent)]
    return (
        whole[0]
        if whole
        else fitted(min(width, 1 << hint(part.extent).bit_length() - 1), part.extent)
    )


class Emitter:
    """Emits expressions at one position, which `bound` gives as a value for each coordinate."""

    def __init__(
        self, code: Frame, lanes: int, bound: Bindings, known: Mapping[Expr, Value] | None = None
    ) -> None:
        self.code, self.lanes, self.bound = code, lanes, bound
        self._values = dict(known or {})
        self._shared_offsets: dict[Pattern, Offset] = {}
        self._parent: Emitter | None = None
        self._own_variables: frozenset[str] = frozenset()

    def nested(self, bound: Bindings, known: Mapping[Expr, Value]) -> Emitter:
        """Return an emitter with more variables. It reuses this one's values where it can."""
        child = Emitter(self.code, self.lanes, self.bound | bound, known)
        child._parent = self
        child._own_variables = frozenset(bound).union(*[expr.variables for expr in known])
        return child

    def value(self, root: Expr) -> Value:
        values, pending = self._values, [root]
        while pending:
            expr = pending.pop()
            if expr in values:
                continue
            if self._parent and self._own_variables.isdisjoint(expr.variables):
                values[expr] = self._parent._values.get(expr) or self._parent.value(expr)
            elif not expr.args or isinstance(expr, _SPECIAL):
                values[expr] = self._special(expr)
            elif missing := [arg for arg in expr.args if arg not in values]:
                pending.append(expr)
                pending += missing[::-1]
            else:
                values[expr] = self._operate(expr, [values[arg] for arg in expr.args])
        return values[root]

    def offset(self, index: Index) -> Offset:
        """Emit an index that is the same in all lanes."""
        code = self.code
        match index.op:
            case "constant" | "size":
                return Offset(None, index.offset)
            case "coordinate":
                name, extent = index.payload
                # Guards may have narrowed a free extent to 1, and such an axis gets no loop.
                return Offset() if name not in self.bound and extent == 1 else self.bound[name]
            case "linear":
                return self._sum(index.terms, index.offset)
            case "bounded":
                return Offset(code.convert("sext", self.value(index.args[0]), "i64"))
        op = "udiv" if index.op == "quotient" else "urem"
        return code.divided(self.offset(index.args[0]), index.payload, op)

    def pointer(self, buffer: Buffer, address: Index) -> Value:
        return self.code.pointer(buffer, self.offset(address))

    def store(self, stores: Sequence[Store]) -> None:
        code = self.code
        for store in stores:
            value, mask = self.value(store.value), self._mask(store.mask)
            value = code.convert("zext", value, element_of(store.buffer.dtype))
            pattern = pattern_of(store.address, self.lanes)
            pointer = code.pointer(store.buffer, self._shared(store.address, pattern))
            whole_vectors = not _varies(mask) or 4 * self.lanes % code.target.vector_bytes == 0
            if pattern.is_uniform and value.lanes == 1 and whole_vectors:
                access.store_run(code, pointer, value, mask and access.any_lane(code, mask))
                continue
            value = code.splat(value, self.lanes)
            if (runs := pattern.runs(exactly=True)) and (
                pattern.is_contiguous or not _varies(mask)
            ):
                access.store_runs(code, pointer, value, runs, mask)
            else:
                access.scatter(code, pointer, value, self._steps(pattern), mask)

    def _sum(self, terms: Terms, constant: int) -> Offset:
        parts = [(self.offset(term), weight) for term, weight in terms.items()]
        return self.code.weighted_sum(parts, constant)

    def _shared(self, address: Index, pattern: Pattern) -> Offset:
        """Return the part of an address that all lanes share."""
        if (offset := self._shared_offsets.get(pattern)) is None:
            offset = self._shared_offsets[pattern] = self._sum(pattern.shared, pattern.least)
        return offset.plus(address.offset)

    def _special(self, expr: Expr) -> Value:
        """Emit an expression that is not simply an operation on the values of its arguments."""
        if expr.is_constant:
            number = expr.payload.view("i2") if expr.dtype == FLOAT16 else expr.payload
            return literal(number, register_of(expr.dtype))
        if isinstance(expr, Index):
            return self._index(expr)
        if isinstance(expr, Load):
            loaded = self._load(expr)
            return self.code.binary("icmp ne", loaded, 0) if expr.dtype.kind == "b" else loaded
        if expr.op == "variable":  # of a sequential kernel
            return self.code.materialize(self.bound[expr.payload])
        assert isinstance(expr, Reduction), f"{expr} has no value here"
        return self._reduce(expr)

    def _operate(self, expr: Expr, args: list[Value]) -> Value:
        source = expr.args[0].dtype
        if expr.op == "bitcast" and BOOL not in (source, expr.dtype):
            return self.code.convert("bitcast", args[0], element_of(expr.dtype))
        if expr.op in ("cast", "bitcast", "whole"):
            return convert(self.code, args[0], source, expr.dtype)
        return emit_operation(self.code, expr.op, source, args)

    def _index(self, index: Index) -> Value:
        code = self.code
        if self.lanes == 1 or VARYING.isdisjoint(index.variables):
            return self._narrowed(self.offset(index))
        if index.op == "bounded":
            return self.value(index.args[0])
        if index.op in ("quotient", "modulo"):
            op = "udiv" if index.op == "quotient" else "urem"
            return code.binary(op, self.value(index.args[0]), index.payload)
        pattern = pattern_of(index, self.lanes)
        steps = self._steps(pattern)
        return code.binary("add", steps, self._narrowed(self._shared(index, pattern)))

    def _narrowed(self, offset: Offset) -> Value:
        return self.code.convert("trunc", self.code.materialize(offset), element_of(INT32))

    def _steps(self, pattern: Pattern) -> Value:
        """Return each lane's distance from the shared part of an address."""
        total = literals(pattern.steps)
        for term, weight in pattern.remainder.items():
            total = self.code.binary(
                "add", total, self.code.binary("mul", self.value(term), weight)
            )
        return total

    def _mask(self, mask: Expr) -> Value | None:
        return None if mask is TRUE else self.value(mask)

    def _load(self, load: Load) -> Value:
        code, element, mask = self.code, element_of(load.dtype), self._mask(load.mask)
        pattern = pattern_of(load.address, self.lanes)
        pointer = code.pointer(load.payload, self._shared(load.address, pattern))
        if (runs := pattern.runs(exactly=False)) and (pattern.is_contiguous or not _varies(mask)):
            return access.load_runs(code, pointer, element, runs, mask)
        if mask is None and access.can_look_up(code.target, load.payload, self.lanes):
            table = code.pointer(load.payload, Offset())
            return access.look_up(code, table, load.payload.size, self.value(load.address))
        return access.gather(code, pointer, element, self._steps(pattern), mask)

    def _reduce(self, part: Reduction) -> Value:
        """Emit a reduction: one for each lane if it varies by lane, else across the lanes."""
        code = self.code
        known: dict[Expr, Value] = {inner: self.value(inner) for inner in reductions([part.body])}

        def sweep(at: Index, lanes: int, count: int) -> Value:
            (body,) = substitute([part.body], {STEP: at})

            def term(step: Offset) -> Value:
                value = Emitter(code, lanes, self.bound | {STEP: step}, known).value(body)
                return code.splat(value, lanes)

            return self._total(part, term, lanes, Offset(), count)

        depths = [self.bound[name].depth for name in part.variables & self.bound.keys() - {LANE}]
        with code.outside(max(depths, default=0)):
            if LANE in part.variables:
                return sweep(part.step, self.lanes, part.extent)
            width = reduction_lanes(part, code.target)
            vectors, rest, lane = part.extent // width, part.extent % width, coordinate(LANE, width)
            total = sweep(coordinate(STEP, vectors) * width + lane, width, vectors)
            if not equals(rest, 0):
                # The last vector steps back, so its repeated lanes are replaced by the identity.
                last = sweep(lane + part.extent - width, width, 1)
                total = self._combined(part, [total, self._neutral_below(part, last, width - rest)])
            return self._across_lanes(part, total)

    def _neutral_below(self, part: Reduction, value: Value, count: int) -> Value:
        """Replace the first `count` lanes with the reduction's identity."""
        code, lanes = self.code, range(value.lanes)
        neutral = self._neutral(part, value.lanes)
        if is_free(count):
            return code.select(
                code.binary("icmp ult", literals(tuple(lanes)), count), neutral, value
            )
        return code.shuffle(value, [n + value.lanes * (n < count) for n in lanes], neutral)

    def _neutral(self, part: Reduction, lanes: int) -> Value:
        return self.code.splat(self.value(identity(part.combine, part.dtype)), lanes)

    def _total(
        self,
        part: Reduction,
        term: Callable[[Offset], Value],
        lanes: int,
        first: Offset,
        count: int,
    ) -> Value:
        """Combine `count` terms. Blocks of them hide latency, and keep float sums accurate."""
        code = self.code
        if is_free(count):
            return self._free_total(
                part, term, lanes, code.number(0), code.number(count), hint(count)
            )
        narrow = 4 * lanes <= code.target.vector_bytes
        block = 4 if narrow and work([part.body]) <= _MOST_UNROLLED_WORK else 1
        if count <= block:
            return self._combined(part, [term(first.plus(step)) for step in range(count)])
        while part.dtype.kind == "f" and part.combine == "add" and count > 2 * _SUM_BLOCK * block:
            block *= _SUM_BLOCK
        with code.loop(0, count // block, [self._neutral(part, lanes)]) as loop:
            at = code.weighted_sum([(first, 1), (loop.index, block)])
            partial = self._total(part, term, lanes, at, block)
            loop.carried = [self._combined(part, [partial, *loop.carried])]
        if rest := count % block:
            loop.carried.append(self._total(part, term, lanes, first.plus(count - rest), rest))
        return self._combined(part, loop.carried)

    def _free_total(
        self,
        part: Reduction,
        term: Callable[[Offset], Value],
        lanes: int,
        first: Value,
        end: Value,
        expected: int,
    ) -> Value:
        """Combine a range of terms that only a run knows. A long float sum is a sum of blocks."""
        code, block = self.code, 1
        while part.dtype.kind == "f" and part.combine == "add" and expected > _SUM_BLOCK * block:
            block *= _SUM_BLOCK
        if block == 1:
            with code.loop(first, end, [self._neutral(part, lanes)]) as loop:
                loop.carried = [self._combined(part, [term(loop.index), *loop.carried])]
            return loop.carried[0]
        blocks = code.divided(Offset(code.binary("sub", end, first), block - 1), block)
        with code.loop(0, code.materialize(blocks), [self._neutral(part, lanes)]) as loop:
            start = code.materialize(code.weighted_sum([(Offset(first), 1), (loop.index, block)]))
            stop = code.intrinsic("umin", code.binary("add", start, block), end)
            partial = self._free_total(part, term, lanes, start, stop, block)
            loop.carried = [self._combined(part, [partial, *loop.carried])]
        return loop.carried[0]

    def _combined(self, part: Reduction, values: Sequence[Value]) -> Value:
        """A running total comes last, since an extreme tests its first operand for NaN."""
        if len(values) == 1:
            return values[0]
        middle = len(values) // 2
        halves = [self._combined(part, half) for half in (values[:middle], values[middle:])]
        return emit_operation(self.code, part.combine, part.dtype, halves)

    def _across_lanes(self, part: Reduction, value: Value) -> Value:
        while half := value.lanes // 2:
            halves = [self.code.shuffle(value, range(start, start + half)) for start in (0, half)]
            value = self._combined(part, halves)
        return value


def _varies(mask: Value | None) -> bool:
    return mask is not None and mask.lanes > 1
