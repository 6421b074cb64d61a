"""What recurrent layers share: operands by position, stacked weights, and the loop over time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tflrun.classes import dataclass
from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.control import counted_loop, write_slice
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.index import Index
from tflrun.ir.sizes import is_free
from tflrun.ir.types import FLOAT32, INT32, Array
from tflrun.ir.view import View
from tflrun.limits import PYTHON_STEP, spend
from tflrun.ops.layers.products import matrix_product
from tflrun.ops.movement.parts import join, part
from tflrun.ops.quant.hybrid import hybrid_product, quantize_rows, signed_weights

# An unrolled step saves some tens of nanoseconds in a run, and takes milliseconds to compile.
_MOST_UNROLLED = 32

State = list[View]  # the first view is also the step's output
Step = Callable[[View, State], State]


class Operand(NamedTuple):
    tensor: Tensor
    view: View

    @property
    def scale(self) -> np.float32:
        """The scale as a float32, in which LiteRT computes a recurrent layer's multipliers."""
        return np.float32(self.tensor.quantized.scale)

    @property
    def zero_point(self) -> int:
        return self.tensor.quantized.zero_point

    def as_float(self, build: Builder) -> View:
        """Return the operand as floats, dequantizing it if it is a hybrid layer's weights."""
        if self.view.dtype.kind == "f":
            return self.view
        return build.apply(lambda w: w.cast(FLOAT32) * self.scale, signed_weights(build, self.view))


class Operands:
    """A node's operands by position. Indexing an absent one is an error; `get` gives None."""

    def __init__(self, node: Node, views: Sequence[View | None]) -> None:
        pairs = enumerate(zip(node.inputs, views, strict=True))
        self._present = {i: Operand(tensor, view) for i, (tensor, view) in pairs if tensor and view}

    def __getitem__(self, position: int) -> Operand:
        if position not in self._present:
            raise ModelError(f"operand {position} is missing")
        return self._present[position]

    def get(self, position: int) -> Operand | None:
        return self._present.get(position)


@dataclass(frozen=True)
class Weights:
    """Matrices that multiply the same float input, stacked so that one product serves them all."""

    build: Builder
    matrix: View
    scales: Array | None = None  # of each row, in a hybrid layer

    @staticmethod
    def stacked(build: Builder, matrices: Sequence[Operand]) -> Weights:
        matrix = stack(build, matrices)
        if matrix.dtype.kind == "f":
            return Weights(build, matrix)
        scales = [np.broadcast_to(m.tensor.quantized.scales, m.view.shape[:1]) for m in matrices]
        return Weights(build, signed_weights(build, matrix), np.concatenate(scales, dtype=FLOAT32))

    def times(self, x: View) -> View:
        """Multiply [..., depth] by the matrix, giving [..., rows]."""
        build, w = self.build, self.matrix
        if x.dtype != FLOAT32:
            raise ModelError(f"an operand is {x.dtype} where float32 is needed")
        if self.scales is None:
            return rowwise(build, lambda rows: build.matmul(rows, w), x)
        scales, asymmetric = self.scales, bool(build.node.options["asymmetric_quantize_inputs"])

        def hybrid(rows: View) -> View:
            product = matrix_product(build, build.matmul)
            quantized = quantize_rows(build, rows, 1, asymmetric)
            return hybrid_product(build, lambda q, z: product(q, w, INT32, z, 0), quantized, scales)

        return rowwise(build, hybrid, x)


def stack(build: Builder, operands: Sequence[Operand]) -> View:
    """Concatenate the gates' operands along their first axis."""
    if len({(operand.view.shape, operand.view.dtype) for operand in operands}) > 1:
        raise ModelError("the operands of its gates differ in shape or type")
    return join(build, [operand.view for operand in operands], 0)


def rowwise(build: Builder, compute: Callable[[View], View], x: View) -> View:
    """Flatten the leading axes of x, apply `compute` to that matrix, and restore them."""
    result = compute(build.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
    return build.reshape(result, (*x.shape[:-1], result.shape[-1]))


def scan(
    build: Builder,
    step: Step,
    projected: View,
    state: State,
    backward: bool = False,
) -> list[View]:
    """Repeat `step` over time. Return the outputs of all steps, then the final state.

    `projected` is the part of the sums that does not depend on the state, computed for the whole
    sequence at once. It is [batch, width] for a single step, or also has a time axis where
    `time_major` says.
    """
    if projected.ndim not in (2, 3):
        raise ModelError(f"its input must have 2 or 3 axes, not {projected.ndim}")
    sequence = projected if projected.ndim == 3 else projected.expand(0)
    time = 1 if projected.ndim == 3 and not build.node.options.get("time_major", True) else 0
    steps, batch = sequence.shape[time], sequence.shape[1 - time]
    shapes = [view.shape for view in state]
    if any(len(shape) == 2 and shape[0] != batch for shape in shapes):
        raise ModelError(f"its state {list(shapes[0])} is not for a batch of {batch}")
    state = [build.reshape(view, (batch, view.size // batch)) for view in state]
    is_long = is_free(steps) or steps > _MOST_UNROLLED
    repeat = _looped if is_long and projected.data is None else _unrolled
    output, state = repeat(build, step, sequence, time, state, backward)
    output = build.reshape(output, (*projected.shape[:-1], state[0].shape[1]))
    return [output, *map(build.reshape, state, shapes)]


def _unrolled(
    build: Builder, step: Step, sequence: View, time: int, state: State, backward: bool
) -> tuple[View, State]:
    steps, shape = sequence.shape[time], (sequence.shape[1 - time], sequence.shape[2])
    spend(steps * 5 * PYTHON_STEP)
    outputs = []
    for t in reversed(range(steps)) if backward else range(steps):
        state = step(build.reshape(part(sequence, time, t, 1), shape), state)
        outputs.append(state[0].expand(time))
    if not steps:
        return View.new((0,), state[0].dtype), state
    return join(build, outputs[::-1] if backward else outputs, time), state


def _looped(
    build: Builder, step: Step, sequence: View, time: int, state: State, backward: bool
) -> tuple[View, State]:
    steps, shape = sequence.shape[time], (sequence.shape[1 - time], sequence.shape[2])
    output = View.new((*sequence.shape[:2], state[0].shape[1]), state[0].dtype)

    def iterate(count: Index, state: State) -> State:
        t = steps - 1 - count if backward else count
        now = build.map(shape, sequence.dtype, lambda at: sequence[(*at[:time], t, *at[time:])])
        updated = step(now, state)
        if [(x.shape, x.dtype) for x in updated] != [(x.shape, x.dtype) for x in state]:
            raise ModelError("its weights do not fit its state")
        write_slice(build, output, time, t, updated[0])
        return updated

    return output, counted_loop(build, steps, state, iterate)


def bidirectional(
    build: Builder,
    operands: Operands,
    run: Callable[[dict[int, int], bool], list[View]],
    backward_weights: int,
    auxiliary: int,
    gates: int,
) -> list[View]:
    """Run a layer forward and backward. Return both outputs, or their merger, then the states.

    `run(sources, backward)` lowers one direction. `sources` maps the position of each set of input
    weights to the position of the input that they multiply. The `auxiliary` operand is followed by
    `gates` weights for each direction. If those are absent, it is the backward direction's input.
    """
    forward_sources, backward_sources = {1: 0}, {backward_weights: 0}
    if any(operands.get(auxiliary + 1 + gate) for gate in range(gates)):
        forward_sources[auxiliary + 1] = backward_sources[auxiliary + 1 + gates] = auxiliary
    elif operands.get(auxiliary):
        backward_sources[backward_weights] = auxiliary
    forward, backward = run(forward_sources, False), run(backward_sources, True)
    outputs = [forward[0], backward[0]]
    if build.node.options["merge_outputs"]:
        outputs = [join(build, outputs, -1)]
    return [*outputs, *forward[1:], *backward[1:]]
