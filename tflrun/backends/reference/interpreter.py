"""Runs a segment in NumPy, one kernel at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tflrun.backends.base import Backend, Program, Timing
from tflrun.backends.reference.sequential import run_sequential
from tflrun.backends.values import Value, on_host
from tflrun.ir.buffer import Buffer
from tflrun.ir.cores import evaluate_core
from tflrun.ir.evaluate import evaluate, position_grid
from tflrun.ir.kernel import ACCUMULATOR, Contract, Core, Kernel, Segment
from tflrun.ir.sequential import SequentialKernel
from tflrun.ir.types import FLOAT64, Array
from tflrun.ir.view import View
from tflrun.limits import budget_in_force

Memory = dict[Buffer, Array]


class KernelInterpreter(Backend):
    name = "interpreter"
    device_name = "NumPy"
    runs_jumps = runs_attention = True

    def refusal(self, kernel: Kernel) -> str | None:
        types = {buffer.dtype for buffer in (*kernel.reads, *kernel.writes)}
        return next((f"no kernels for {t}" for t in types if t.kind not in "biufc"), None)

    def compile(self, segment: Segment, *unused: object) -> Program:
        return _Interpreted(segment)


class _Interpreted(Program):
    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        return self.profile(inputs)[0]

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        arrays = [on_host(value).flatten() for value in inputs]
        memory = dict(zip(self._segment.inputs, arrays, strict=True))
        timings, began = [], time.perf_counter()
        for number in _kernel_order(self._segment, memory):
            kernel = self._segment.kernels[number]
            start = time.perf_counter()
            run_kernel(kernel, memory)
            timings.append(
                Timing(kernel.kind, start - began, time.perf_counter() - start, (number,))
            )
        return [view.over(memory[view.buffer]) for view in self._segment.outputs], timings


def _kernel_order(segment: Segment, memory: Memory) -> Iterator[int]:
    """Yield the position of each kernel to run, and follow the jumps as the results decide."""
    starts, block = [0, *(jump.position for jump in segment.jumps)], 0
    while block < len(segment.jumps):
        jump = segment.jumps[block]
        yield from range(starts[block], jump.position)
        memory.update({target: memory[source].copy() for target, source in jump.moves})
        if jump.watch:
            budget_in_force().iterate(1)
        block += jump.distance if jump.condition is None or memory[jump.condition][0] else 1
    yield from range(starts[-1], len(segment.kernels))


@np.errstate(all="ignore")
def run_kernel(kernel: Kernel, memory: Memory) -> None:
    """Perform a kernel's stores, allocating their buffers in `memory` on first use."""
    if isinstance(kernel, SequentialKernel):
        run_sequential(kernel, memory)
        return
    shape = (*kernel.shape, 1)  # the last axis is for the steps of reductions
    variables = position_grid(kernel.shape)
    if kernel.core is not None:
        variables[ACCUMULATOR] = _accumulators(kernel.core, memory).reshape(shape)
    results: Iterator[Array] = (
        np.broadcast_to(result, shape) for result in evaluate(kernel.expressions, variables, memory)
    )
    for store, address, value, mask in zip(kernel.stores, results, results, results, strict=True):
        if store.buffer not in memory:
            memory[store.buffer] = np.zeros(store.buffer.size, store.buffer.dtype)
        memory[store.buffer][address[mask]] = value[mask]


def _accumulators(core: Core, memory: Memory) -> Array:
    def read(view: View) -> Array:
        data = view.data
        return view.over(memory[view.buffer]) if data is None else data

    # Backends are checked against these sums, so they must be more accurate than a backend's.
    if isinstance(core, Contract) and core.dtype.kind == "f":
        return evaluate_core(replace(core, dtype=FLOAT64), read).astype(core.dtype)
    return evaluate_core(core, read)
