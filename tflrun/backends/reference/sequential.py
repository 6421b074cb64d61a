"""Runs a sequential kernel in NumPy, one statement at a time."""

import numpy as np

from tflrun.ir.buffer import Buffer
from tflrun.ir.evaluate import evaluate, position_grid
from tflrun.ir.sequential import Assign, Block, If, Loop, SequentialKernel, Write
from tflrun.ir.types import INT32, Array


def run_sequential(kernel: SequentialKernel, memory: dict[Buffer, Array]) -> None:
    """Run the kernel. Its buffers start as ones, so that a test notices if it assumes zeros."""
    memory.update({buffer: np.ones(buffer.size, buffer.dtype) for buffer in kernel.writes})
    _run(kernel.body, {}, memory)


def _run(block: Block, variables: dict[str, Array], memory: dict[Buffer, Array]) -> None:
    for statement in block:
        match statement:
            case Assign(name, value):
                (variables[name],) = evaluate([value], variables, memory)
            case Write(buffer, address, value, extent):
                results = evaluate([address, value], variables | position_grid((extent,)), memory)
                addresses, values = np.broadcast_arrays(*results)
                memory[buffer][addresses] = values
            case If(condition, body):
                if evaluate([condition], variables, memory)[0]:
                    _run(body, variables, memory)
            case Loop(counter, limit, _, condition, body):
                for count in range(limit):
                    variables[counter] = np.array(count, INT32)
                    if not evaluate([condition], variables, memory)[0]:
                        break
                    _run(body, variables, memory)
