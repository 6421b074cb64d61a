"""Stores the operands of cores as float16, for `precision="float16"`. Sums stay float32."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tflrun.backends.acl_cl.backend import OpenCL
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr, rewrite
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Kernel, Segment, Store
from tflrun.ir.types import FLOAT16, FLOAT32
from tflrun.ir.view import Load, View, load


def narrow_to_float16(segment: Segment, backend: OpenCL) -> Segment:
    if backend.precision != "float16":
        return segment
    fixed = {*segment.inputs, *(view.buffer for view in segment.outputs)}
    retyped = {
        view.buffer: Buffer(view.buffer.size, FLOAT16)
        for kernel in segment.kernels
        for view in kernel.operands[:3]  # attention's mask keeps its range
        if view.dtype == FLOAT32 and view.buffer.data is None and view.buffer not in fixed
    }
    halves = dict(retyped)
    kernels: list[Kernel] = []

    def operand(view: View, reader: Kernel) -> View:
        """Return the operand to read. A contraction needs both as float16, so it gets copies."""
        buffer = view.buffer
        if reader.kind != "contract" or not all(map(_fits, reader.operands)):
            return View(retyped.get(buffer, buffer), view.layout)
        if buffer.dtype == FLOAT32 and buffer not in halves:
            data = None if buffer.data is None else buffer.data.astype(FLOAT16)
            halves[buffer] = Buffer(buffer.size, FLOAT16, data)
            if data is None:
                (at,) = coordinates((buffer.size,))
                store = Store(halves[buffer], at, load(buffer, at).cast(FLOAT16))
                kernels.append(
                    Kernel((buffer.size,), (store,), None, reader.nodes, origin=reader.origin)
                )
        return View(halves.get(buffer, buffer), view.layout)

    for kernel in segment.kernels:
        kernels.append(_retyped(kernel.with_operands(partial(operand, reader=kernel)), retyped))
    return replace(segment, kernels=kernels)


def _fits(view: View) -> bool:
    data = view.buffer.data
    return data is None or bool(max(-float(data.min()), float(data.max())) <= np.finfo(FLOAT16).max)


def _retyped(kernel: Kernel, halves: dict[Buffer, Buffer]) -> Kernel:
    def widened(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.payload in halves:
            return load(halves[expr.payload], expr.address, expr.mask).cast(FLOAT32)
        return expr

    def change(parts: Sequence[Expr]) -> Sequence[Expr]:
        return rewrite(parts, widened, lambda expr: any(b in halves for b in expr.buffers))

    stores = [
        replace(store, buffer=halves[store.buffer], value=store.value.cast(FLOAT16))
        if store.buffer in halves
        else store
        for store in kernel.with_expressions(change).stores
    ]
    return replace(kernel, stores=tuple(stores))
