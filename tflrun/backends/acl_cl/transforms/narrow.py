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

LEAST_ROUNDED_BYTES = 4 << 20  # a smaller input may be copied by NumPy, which rounds slowly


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


def narrow_inputs(segment: Segment, backend: OpenCL) -> Segment:
    """Have the host round each large input that is only ever rounded, which halves its upload."""
    is_plain = not (segment.jumps or segment.resident or segment.donated)
    if backend.precision != "float16" or not backend.device.traits.is_gpu or not is_plain:
        return segment
    returned = {view.buffer for view in segment.outputs}
    halves = {
        buffer: Buffer(buffer.size, FLOAT16)
        for buffer in segment.inputs
        if buffer.dtype == FLOAT32 and buffer.nbytes >= LEAST_ROUNDED_BYTES
        if buffer not in returned
        if all(_only_rounds(kernel) for kernel in segment.kernels if buffer in kernel.reads)
    }
    if not halves:
        return segment
    inputs = [halves.get(buffer, buffer) for buffer in segment.inputs]
    return replace(segment, inputs=inputs, kernels=[_retyped(k, halves) for k in segment.kernels])


def _only_rounds(kernel: Kernel) -> bool:
    """Return whether a kernel stores what it loads as halves, with nothing but padding between."""

    def moves(expr: Expr) -> bool:
        if expr.op == "where":
            return not expr.args[0].buffers and all(map(moves, expr.args[1:]))
        return expr.is_constant or (
            isinstance(expr, Load) and not any(x.buffers for x in expr.args)
        )

    return not kernel.core and all(
        (store.value.op, store.value.dtype) == ("cast", FLOAT16)
        and moves(store.value.args[0])
        and not (store.address.buffers or store.mask.buffers)
        for store in kernel.stores
    )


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
