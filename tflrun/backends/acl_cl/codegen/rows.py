"""Specializes `rows.cl`, for kernels with reductions."""

import math
from collections.abc import Sequence

from tflrun.backends.acl_cl.codegen import short_rows
from tflrun.backends.acl_cl.codegen.expressions import (
    combination,
    literal,
    register_type,
    stored_type,
)
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.expr import Expr, rewrite, substitute, variable
from tflrun.ir.index import coordinate, positioned, unravel
from tflrun.ir.kernel import Kernel
from tflrun.ir.long_reductions import steps_are_adjacent
from tflrun.ir.reduction import Reduction, identity, reductions
from tflrun.ir.types import FLOAT16, FLOAT32, ceil_div

_SECTOR = 32  # bytes: the least that a GPU fetches


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    rows = math.prod(kernel.shape[: kernel.row_rank])
    found = reductions(kernel.expressions)
    extents = [reduction.extent for reduction in found]
    across = rows > 1 and not steps_are_adjacent(found[0])

    def cycles(team: int) -> float:
        teams = traits.threads // team
        neighbours = min(teams, rows) if across else team
        waste = max(_SECTOR / (4 * neighbours), 1) if traits.is_gpu else 1
        iterations = sum(ceil_div(extent, team) for extent in (*extents, kernel.size // rows))
        combining = 0 if team == 1 else len(found) * (4 if traits.is_gpu else 16)
        return ceil_div(ceil_div(rows, teams), traits.units) * (
            6 + combining + iterations * math.sqrt(waste)
        )

    teams = [1 << bit for bit in range(traits.threads.bit_length())]
    return [{"TEAM": team, "ACROSS": int(across)} for team in sorted(teams, key=cycles)]


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    if traits.has_warps and short_rows.fit(kernel, tiling["TEAM"]) and not tiling["ACROSS"]:
        return short_rows.routine(kernel, tiling["TEAM"], traits)
    outer, inner = kernel.shape[: kernel.row_rank], kernel.shape[kernel.row_rank :]
    rows, columns = math.prod(outer), math.prod(inner)
    lanes = lanes_for(
        columns, most=ceil_div(columns, tiling["TEAM"]) + 1 if columns < 4 * tiling["TEAM"] else 4
    )
    column = coordinate("column", columns // lanes) * lanes + lane(lanes)
    at = positioned((*unravel(coordinate("row", rows), outer), *unravel(column, inner)))
    placed = kernel.with_expressions(lambda parts: substitute(parts, at))

    pointers = Pointers(kernel, [])
    parameters: dict[str, int | str] = {"ROWS": rows, "COLUMNS": columns // lanes, **tiling}
    functions: list[str] = []
    found: list[tuple[Reduction, Expr]] = []

    def named(expr: Expr) -> Expr:
        """Emit a reduction's term, and replace the reduction with a variable for its result."""
        if not isinstance(expr, Reduction):
            return expr
        n = len(found)
        signature = f"term{n}(BUFFERS, int row, int r{_declared(found)})"
        functions.append(Function(pointers).returning(signature, expr.body))
        parameters[f"COMBINE{n}(a, b)"] = combination(expr.combine, expr.dtype)
        found.append((expr, variable(f"result{n}", expr.dtype)))
        return found[-1][1]

    stores = placed.with_expressions(
        lambda parts: rewrite(parts, named, lambda e: e.reduces)
    ).stores
    signature = f"int row, int column{_declared(found)}"
    functions.append(Function(pointers, lanes).finishing(signature, stores))
    names = [result.payload for _, result in found]
    parameters["RESULTS"] = ", ".join(names)
    parameters["REDUCTIONS"] = " ".join(
        _emit_reduction(n, reduction, names[:n]) for n, (reduction, _) in enumerate(found)
    )
    groups = ceil_div(rows, traits.threads // tiling["TEAM"])
    return Routine(
        kernel, "rows", parameters, functions, pointers, groups, traits.threads, 16 * traits.threads
    )


def _declared(found: Sequence[tuple[Reduction, Expr]]) -> str:
    return "".join(f", {register_type(result.dtype)} {result.payload}" for _, result in found)


def _emit_reduction(n: int, reduction: Reduction, earlier: Sequence[str]) -> str:
    kind = stored_type(FLOAT32 if reduction.dtype == FLOAT16 else reduction.dtype)
    start = literal(identity(reduction.combine, reduction.dtype).payload, reduction.dtype)
    term = f"term{n}({', '.join(['PASS', 'row', 'r', *earlier])})"
    return f"REDUCE({kind}, result{n}, COMBINE{n}, {start}, {reduction.extent}, {term})"
