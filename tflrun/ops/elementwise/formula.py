"""Declares an elementwise operator by one formula, and optionally another for quantized operands.

@formula("DIV", kinds="fi")
def div(node, x, y): ...

@div.quantized
def quantized_div(node, x, y): ...

@div.requires("division by zero")
def is_divisible(node, x, y): ...
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from functools import partial

from tflrun.classes import dataclass
from tflrun.ir.builder import Builder
from tflrun.ir.evaluate import Formula
from tflrun.ir.expr import TRUE, Expr, variable
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.operands import check_kind, is_quantized, narrowed, widened
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.shortcuts import tabulated


@dataclass
class Elementwise:
    """The formulas and run-time conditions of one elementwise operator."""

    plain: Formula
    kinds: str
    on_quantized: Formula | None = None
    conditions: list[tuple[Formula, str]] = field(default_factory=list)

    def quantized(self, variant: Formula) -> Formula:
        """Declare the formula for quantized operands. Otherwise `plain` gets stored values."""
        self.on_quantized = variant
        return variant

    def requires(self, message: str) -> Callable[[Formula], Formula]:
        """Declare a condition on the operands. Where it is false, the run fails with `message`."""

        def declare(condition: Formula) -> Formula:
            self.conditions.append((condition, message))
            return condition

        return declare

    def lower(self, build: Builder, node: Node, *operands: View) -> View:
        result = build.apply(partial(self.element, node), *operands)
        for condition, message in self.conditions:
            holds = partial(condition, node)
            if holds(*(variable("x", operand.dtype) for operand in operands)) is not TRUE:
                build.require(build.apply(holds, *operands), message)
        return result

    def element(self, node: Node, *operands: Expr) -> Expr:
        if self.on_quantized and is_quantized(node.input(0)):
            return tabulated(partial(self.on_quantized, node), *operands)
        check_kind(node.input(0), self.kinds)
        return narrowed(node, self.plain(node, *map(widened, operands)))


def formula(*names: str, kinds: str = "f") -> Callable[[Formula], Elementwise]:
    """Declare operators by `plain(node, *elements)`. `kinds` are the accepted NumPy kinds."""

    def declare(plain: Formula) -> Elementwise:
        declared = Elementwise(plain, kinds)
        in_primitives(*names)(declared.lower)
        return declared

    return declare
