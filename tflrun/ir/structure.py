"""Describes a segment without naming its buffers, so that equal layers can share their code."""

from dataclasses import fields

import numpy as np

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr, walk
from tflrun.ir.kernel import Segment
from tflrun.ir.view import View


def structure(segment: Segment) -> tuple[str, list[Buffer]]:
    """Return a text that covers all but the constants' numbers, and the buffers in its order."""
    buffers = {buffer: number for number, buffer in enumerate(segment.inputs)}
    expressions: dict[Expr, int] = {}
    parts: list[object] = [len(segment.inputs), len(segment.outputs)]

    def described(item: object) -> object:
        if isinstance(item, Buffer):
            return buffers.setdefault(item, len(buffers))
        if isinstance(item, View):
            return described(item.buffer), item.layout
        return item.tobytes() if isinstance(item, np.generic) else item

    parts += [described(view.buffer) for view in segment.outputs]
    for kernel in segment.kernels:
        for expr in walk(kernel.expressions, lambda expr: expr not in expressions):
            args = [expressions[arg] for arg in expr.args]
            parts.append((expr.op, expr.dtype.char, described(expr.payload), args))
            expressions[expr] = len(expressions)
        parts.append((kernel.shape, [expressions[root] for root in kernel.expressions]))
        parts.append([described(store.buffer) for store in kernel.stores])
        parts += map(described, kernel.outline)
        if core := kernel.core:
            parts.append((kernel.kind, [described(getattr(core, f.name)) for f in fields(core)]))
    for jump in segment.jumps:
        watch = jump.watch and (jump.watch.operator, jump.watch.deciding is None)
        shape = (jump.position, jump.distance, jump.repeats, len(jump.moves), watch)
        parts.append((shape, list(map(described, jump.buffers))))
    parts += [(buffer.size, buffer.dtype.char, buffer.data is None) for buffer in buffers]
    return repr(parts), list(buffers)
