"""Generates straight-line code for kernels whose rows fit the registers of a work-group.

A row's elements are dealt out to a team in vectors, and its reductions and its stores all see the
same ones. Equal expressions are one object, so each element is loaded and computed once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tflrun.backends.acl_cl.codegen.attention import Heads
from tflrun.backends.acl_cl.codegen.expressions import combination, literal, register_type
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for
from tflrun.backends.acl_cl.codegen.routine import Routine
from tflrun.backends.acl_cl.prologues import Prefaced, fits_registers, rows_of
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.expr import Expr, substitute, variable, walk
from tflrun.ir.functions import where
from tflrun.ir.index import coordinate, positioned, unravel
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.reduction import STEP, Reduction, identity, reductions
from tflrun.ir.types import BOOL, FLOAT32, ceil_div
from tflrun.ir.view import Load

_MOST_OWN_ELEMENTS = 16


def fit(kernel: Kernel, team: int) -> bool:
    return fits_registers(kernel, team * _MOST_OWN_ELEMENTS)


def routine(kernel: Kernel, team: int, traits: Traits) -> Routine:
    pointers, teams = Pointers(kernel, []), traits.threads // team
    function = _function("compute_rows", [(kernel, team)], pointers, traits.threads)
    groups = ceil_div(rows_of(kernel), teams)
    return Routine(
        kernel, "short_rows", {}, [function], pointers, groups, traits.threads, 16 * traits.threads
    )


def with_prologue(routine: Routine) -> Routine:
    """Return the routine with the code of its kernel's prologue, if that has one."""
    if not isinstance(routine.kernel, Prefaced) or routine.kernel.is_inlined:
        return routine
    threads, kernels, own = routine.threads, routine.kernel.prologue, ""
    call = "prologue(PASS, scratch, 0);"
    if routine.kernel.kind == "attention":
        kernels = tuple(_for_own_keys(kernel, routine.kernel) for kernel in kernels)
        own, call = ", int batch, int first, int last", "prologue(PASS, scratch, 0, OWN_PART);"
    teams = [(k, threads >> (rows_of(k) - 1).bit_length()) for k in kernels]
    call += " barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);"
    function = _function("prologue", teams, routine.pointers, threads, own)
    return replace(
        routine,
        parameters={**routine.parameters, "HAS_PROLOGUE": 1, "PROLOGUE": call},
        functions=[*routine.functions, function],
        scratch_bytes=max(routine.scratch_bytes, 16 * threads),
    )


def _for_own_keys(kernel: Kernel, attention: Prefaced) -> Kernel:
    """Have a work-group add a token to the cache only where it reads the cache.

    Stores to one address take turns, so it takes microseconds if all work-groups make them all.
    """
    heads = Heads.of(attention)
    in_epilogue = {buffer for expr in attention.expressions for buffer in expr.buffers}
    stores = (
        each if each.buffer in in_epilogue else replace(each, mask=each.mask & heads.is_own(each))
        for each in kernel.stores
    )
    return replace(kernel, stores=tuple(stores))


def _function(
    name: str, teams: Sequence[tuple[Kernel, int]], pointers: Pointers, threads: int, more: str = ""
) -> str:
    """Emit independent kernels, each with the size of its teams. All loads come first."""
    lines: list[str] = []
    kernels = [_Rows(kernel, team, threads, pointers, lines) for kernel, team in teams]
    for kernel in kernels:
        kernel.load()
    done = 0
    for kernel in kernels:
        done = kernel.reduce(done)
    lines += [statement for kernel in kernels for statement in kernel.stores()]
    signature = f"INLINE void {name}(BUFFERS, local void* scratch, int group{more}) {{"
    return "\n    ".join([signature, *lines]) + "\n}\n"


class _Rows:
    """One kernel's part of a function."""

    def __init__(
        self, kernel: Kernel, team: int, threads: int, pointers: Pointers, lines: list[str]
    ) -> None:
        outer, inner = kernel.shape[: kernel.row_rank], kernel.shape[kernel.row_rank :]
        rows, lanes = math.prod(outer), lanes_for(math.prod(inner))
        vectors, tag = math.prod(inner) // lanes, len(lines)
        self._team, self._lines, self._function = team, lines, Function(pointers, lanes, lines)
        # Past an edge a work-item computes the last row or vector again, and stores nothing.
        row = f"group * {threads // team} + THREAD / {team}u"
        lines.append(f"const int row{tag} = min((int)({row}), {rows - 1});")
        at = unravel(coordinate(f"row{tag}", rows), outer)
        self._results = {
            reduction: variable(f"result{tag}_{n}", reduction.dtype)
            for n, reduction in enumerate(reductions(kernel.expressions))
        }
        self._terms: dict[Reduction, list[Expr]] = {reduction: [] for reduction in self._results}
        self._stores: list[Store] = []
        named = kernel.with_expressions(self._named)
        for chunk in range(ceil_div(vectors, team)):
            name, vector = f"vector{tag}_{chunk}", f"THREAD % {team}u + {chunk * team}"
            lines.append(f"const int {name} = min({vector}, {vectors - 1}u);")
            lines.append(f"const bool has_{name} = {vector} < {vectors} && {row} < {rows};")
            inside = variable(f"has_{name}", BOOL)
            column = coordinate(name, vectors) * lanes + lane(lanes)
            placed = {**positioned((*at, *unravel(column, inner))), STEP: column}
            for reduction, terms in self._terms.items():
                (term,) = substitute(self._named([reduction.body]), placed)
                terms.append(where(inside, term, identity(reduction.combine, reduction.dtype)))
            for store in named.with_expressions(partial(substitute, values=placed)).stores:
                self._stores.append(replace(store, mask=store.mask & inside))

    def load(self) -> None:
        """Emit the loads that wait for no reduction."""
        parts = [term for terms in self._terms.values() for term in terms]
        parts += [part for s in self._stores for part in (s.address, s.value, s.mask)]
        results = {result.payload for result in self._results.values()}
        for expr in walk(parts, lambda expr: bool(expr.buffers)):
            if isinstance(expr, Load) and results.isdisjoint(expr.variables):
                self._function.values(expr)

    def reduce(self, number: int) -> int:
        """Emit the reductions, numbered from `number`. Return the next number."""
        pending = list(self._results)
        while pending:
            ready = [r for r in pending if not set(pending).intersection(reductions([r.body]))]
            pending = [reduction for reduction in pending if reduction not in ready]
            arguments = [self._own_part(each, n) for n, each in enumerate(ready, number)]
            number += len(ready)
            self._lines += [f"REDUCE_IN_WARPS({each})" for each in arguments]
            if self._team > 32:
                self._lines.append("barrier(CLK_LOCAL_MEM_FENCE);")
                self._lines += [f"REDUCE_ACROSS_WARPS({each})" for each in arguments]
        return number

    def stores(self) -> list[str]:
        return [statement for store in self._stores for statement in self._function.store(store)]

    def _own_part(self, reduction: Reduction, number: int) -> str:
        """Emit a work-item's share of a reduction, and return the arguments of ptx.cl's macros."""
        dtype, name = reduction.dtype, self._results[reduction].payload
        kind, combine = register_type(dtype), f"COMBINE{number}"
        values = [value for term in self._terms[reduction] for value in self._function.values(term)]
        start = literal(identity(reduction.combine, dtype).payload, dtype)
        step = combination(reduction.combine, dtype)
        if dtype == FLOAT32 and reduction.combine in ("min", "max"):
            step = f"{reduction.combine}_of_floats(a, b)"
        self._lines.append(f"\n#define {combine}(a, b) {step}")
        self._lines.append(f"{kind} {name} = {start};")
        self._lines += [f"{name} = {combine}({name}, {value});" for value in values]
        return f"{kind}, {name}, {combine}, {self._team}, {number}"

    def _named(self, parts: Sequence[Expr]) -> list[Expr]:
        """Replace each reduction with the variable for its result."""
        done: dict[Expr, Expr] = dict(self._results.items())
        for expr in walk(parts, lambda expr: expr.reduces and expr not in done):
            done[expr] = expr.with_args([done.get(arg, arg) for arg in expr.args])
        return [done.get(part, part) for part in parts]
