"""Describes kernels without naming their buffers, so that equal layers can share their code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr, walk
from tflrun.ir.view import Load, View

if TYPE_CHECKING:
    from tflrun.ir.kernel import Kernel, Segment


class Structure(NamedTuple):
    text: str  # covers all but the constants' numbers
    buffers: list[Buffer]  # in the order that the text numbers them


def segment_structure(segment: Segment) -> Structure:
    numbers = {buffer: number for number, buffer in enumerate(segment.inputs)}

    def numbered(buffers: list[Buffer]) -> list[int]:
        return [numbers.setdefault(buffer, len(numbers)) for buffer in buffers]

    parts: list[object] = [len(segment.inputs), numbered([v.buffer for v in segment.outputs])]
    texts: dict[str, int] = {}
    for text, buffers in (kernel.structure for kernel in segment.kernels):
        parts.append((texts.setdefault(text, len(texts)), numbered(buffers)))
    for jump in segment.jumps:
        watch = jump.watch and (jump.watch.operator, jump.watch.deciding is None)
        shape = (jump.position, jump.distance, jump.repeats, len(jump.moves), watch)
        parts.append((shape, numbered(jump.buffers)))
    return Structure("\n".join([*texts, repr(parts), _storage(numbers)]), list(numbers))


def kernel_structure(kernel: Kernel) -> Structure:
    """Compute `Kernel.structure`."""
    numbers: dict[Buffer, int] = {}

    def described(item: object) -> object:
        if isinstance(item, Buffer):
            return numbers.setdefault(item, len(numbers))
        return (described(item.buffer), item.layout) if isinstance(item, View) else item

    names: dict[Expr, str] = {}

    def name(expr: Expr) -> str:
        return names.get(expr) or _spelled_out(expr)

    lines = []
    for expr in walk(kernel.expressions, lambda expr: bool(expr.buffers)):
        payload = described(expr.payload) if isinstance(expr, Load) else expr.payload
        lines.append(_line(expr, payload, name))
        names[expr] = str(len(names))
    parts = [kernel.shape, *map(described, [*(s.buffer for s in kernel.stores), *kernel.outline])]
    if core := kernel.core:
        parts.append((kernel.kind, [described(getattr(core, f.name)) for f in fields(core)]))
    lines += [",".join(map(name, kernel.expressions)), repr(parts), _storage(numbers)]
    return Structure(";".join(lines), list(numbers))


@lru_cache(maxsize=4096)
def _spelled_out(root: Expr) -> str:
    """Describe an expression that loads nothing. Layers share most of those, such as addresses."""
    names: dict[Expr, str] = {}
    lines = []
    for expr in walk([root]):
        payload = expr.payload.tobytes() if isinstance(expr.payload, np.generic) else expr.payload
        lines.append(_line(expr, payload, names.__getitem__))
        names[expr] = str(len(names))
    return f"[{';'.join(lines)}]"


def _line(expr: Expr, payload: object, name: Callable[[Expr], str]) -> str:
    return f"{expr.op} {expr.dtype.char} {payload!r}({','.join(map(name, expr.args))})"


def _storage(buffers: dict[Buffer, int]) -> str:
    return repr([(buffer.size, buffer.dtype.char, buffer.data is None) for buffer in buffers])
