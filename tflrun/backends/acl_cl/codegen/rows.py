"""Kernels with reductions: `rows.cl`."""

import math
from collections.abc import Sequence

from tflrun.backends.acl_cl.codegen.expressions import (
    combination,
    literal,
    register_type,
    stored_type,
)
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for
from tflrun.backends.acl_cl.codegen.task import Task, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.expr import Expr, rewrite, substitute, variable, walk
from tflrun.ir.index import coordinate, positioned, unravel
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import Reduction, identity, reductions
from tflrun.ir.types import FLOAT16, FLOAT32, ceil_div
from tflrun.ir.view import Load

_SECTOR = 32  # bytes: the least that a GPU fetches


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    rows = math.prod(kernel.shape[: kernel.row_rank])
    stages = reductions(kernel.expressions)
    extents = [stage.extent for stage in stages]
    across = rows > 1 and not steps_are_adjacent(stages[0])

    def cycles(team: int) -> float:
        teams = traits.threads // team
        neighbours = min(teams, rows) if across else team
        waste = max(_SECTOR / (4 * neighbours), 1) if traits.is_gpu else 1
        turns = sum(ceil_div(extent, team) for extent in (*extents, kernel.size // rows))
        combining = 0 if team == 1 else len(stages) * (4 if traits.is_gpu else 16)
        return ceil_div(ceil_div(rows, teams), traits.units) * (
            6 + combining + turns * math.sqrt(waste)
        )

    teams = [1 << bit for bit in range(traits.threads.bit_length())]
    return [{"TEAM": team, "ACROSS": int(across)} for team in sorted(teams, key=cycles)]


def steps_are_adjacent(stage: Reduction) -> bool:
    loads = [expr for expr in walk([stage.body]) if isinstance(expr, Load)]
    strides = [
        abs(weight)
        for load in loads
        for term, weight in load.address.terms.items()
        if term.variables & stage.step.variables
    ]
    return min(strides, default=1) == 1


def task(kernel: Kernel, tiling: Tiling, traits: Traits) -> Task:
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
    stages: list[tuple[Reduction, Expr]] = []

    def named(expr: Expr) -> Expr:
        """Each reduction becomes a stage, and then just the name of that stage's result."""
        if not isinstance(expr, Reduction):
            return expr
        n = len(stages)
        signature = f"term{n}(BUFFERS, int row, int r{_declared(stages)})"
        functions.append(Function(pointers).returning(signature, expr.body))
        parameters[f"COMBINE{n}(a, b)"] = combination(expr.combine, expr.dtype)
        stages.append((expr, variable(f"result{n}", expr.dtype)))
        return stages[-1][1]

    stores = placed.with_expressions(
        lambda parts: rewrite(parts, named, lambda e: e.reduces)
    ).stores
    signature = f"int row, int column{_declared(stages)}"
    functions.append(Function(pointers, lanes).finishing(signature, stores))
    names = [result.payload for _, result in stages]
    parameters["RESULTS"] = ", ".join(names)
    parameters["STAGES"] = " ".join(
        _stage(n, stage, names[:n]) for n, (stage, _) in enumerate(stages)
    )
    groups = ceil_div(rows, traits.threads // tiling["TEAM"])
    return Task(
        kernel, "rows", parameters, functions, pointers, groups, traits.threads, 16 * traits.threads
    )


def _declared(stages: Sequence[tuple[Reduction, Expr]]) -> str:
    return "".join(f", {register_type(result.dtype)} {result.payload}" for _, result in stages)


def _stage(n: int, stage: Reduction, earlier: Sequence[str]) -> str:
    kind = stored_type(FLOAT32 if stage.dtype == FLOAT16 else stage.dtype)
    start = literal(identity(stage.combine, stage.dtype).payload, stage.dtype)
    term = f"term{n}({', '.join(['PASS', 'row', 'r', *earlier])})"
    return f"REDUCE({kind}, result{n}, COMBINE{n}, {start}, {stage.extent}, {term})"
