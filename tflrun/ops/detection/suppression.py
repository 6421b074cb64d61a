"""NON_MAX_SUPPRESSION_V4 and V5."""

import heapq

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, exp, maximum, minimum, where
from tflrun.ir.graph import Node
from tflrun.ir.sequential_builder import SequentialBuilder, index, sequential
from tflrun.ir.sizes import below
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, Array
from tflrun.ir.view import View
from tflrun.limits import NUMPY_ELEMENT, check_tensor, spend
from tflrun.ops.detection.boxes import Box, ChosenBoxes, overlap, overlap_matrix
from tflrun.ops.detection.heap import Heap
from tflrun.ops.operands import mismatch_error, scalar
from tflrun.ops.registry import lowering, operation

_NAMES = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
_CHOSEN = -1  # in place of the number of boxes that a candidate has been compared with


class _Candidate(float):
    """A box's negated score. The heap breaks ties in the same way as LiteRT's."""

    __slots__ = ("box",)
    box: int


def _push(queue: list[_Candidate], box: int, score: float) -> None:
    candidate = _Candidate(-score)
    candidate.box = box
    heapq.heappush(queue, candidate)


def _check_operands(
    node: Node, boxes: Array | View, scores: Array | View, limit: Array, sigma: Array | None
) -> None:
    if boxes.dtype != FLOAT32 or scores.dtype != FLOAT32:
        raise ModelError("boxes and scores must be float32")
    if scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise ModelError(f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    for position, operand in ((2, limit), (5, sigma)):
        if operand is not None and operand < 0:
            raise mismatch_error(node, f"operand {position} may not be negative", position)
    check_tensor([limit.item()], INT32.itemsize)


@operation(*_NAMES, cpu_only=True)
def non_max_suppression(
    node: Node,
    boxes: Array,
    scores: Array,
    limit: Array,
    overlap_threshold: Array,
    score_threshold: Array,
    sigma: Array | None = None,
) -> list[Array]:
    """Select boxes greedily. A positive `sigma` (soft NMS) lowers overlapping boxes' scores."""
    _check_operands(node, boxes, scores, limit, sigma)
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)  # any two opposite corners
    chosen, chosen_scores = np.zeros(limit.item(), INT32), np.zeros(limit.item(), FLOAT32)
    scores, alive = scores.copy(), scores > score_threshold
    queue: list[_Candidate] = []
    spend(scores.size * 100 * NUMPY_ELEMENT)  # a heap of Python objects
    for box in np.flatnonzero(alive).tolist():
        _push(queue, box, scores[box])

    count = 0
    while queue and count < chosen.size:
        candidate = heapq.heappop(queue)
        box = candidate.box
        if not alive[box]:
            continue
        if scores[box] == -candidate:  # nothing has lowered it since it was queued
            chosen[count], chosen_scores[count], alive[box] = box, scores[box], False
            count += 1
            (overlaps,) = overlap_matrix(boxes[box, None], boxes)
            if sigma:
                scores *= np.exp(-0.5 / sigma * overlaps * overlaps)
            alive &= (overlaps < overlap_threshold) & (scores > score_threshold)
            # LiteRT queues a chosen box again, and later ties depend on that.
            _push(queue, box, chosen_scores[count - 1])
        else:
            _push(queue, box, scores[box])
    total = np.array(count, INT32)
    return [chosen, total] if sigma is None else [chosen, chosen_scores, total]


@lowering(*_NAMES)
def lower_non_max_suppression(
    build: Builder,
    node: Node,
    boxes: View,
    scores: View,
    limit: View,
    overlap_threshold: View,
    score_threshold: View,
    sigma: View | None = None,
) -> list[View]:
    """Take candidates from a heap, and compare each only with the boxes chosen since it last left.

    The order of equal scores depends on every push and pop, so these are the same as LiteRT's.
    """
    _check_operands(node, boxes, scores, build.value(limit), sigma.data if sigma else None)
    (length,), softness = build.integers(limit), None
    if sigma and (sigma.data is None or sigma.data > 0):
        build.require(build.apply(lambda x: ~(x < 0), sigma), "operand 5 may not be negative")
        softness = scalar(build, sigma)
    if length and scores.size:
        thresholds = scalar(build, overlap_threshold), scalar(build, score_threshold)
        with sequential(build) as code:
            results = _select(code, boxes, scores, length, *thresholds, softness)
    else:
        results = [View.of(0, dtype).broadcast([length]) for dtype in (INT32, FLOAT32)]
        results.append(View.of(0, INT32))
    return results if sigma else results[::2]


def _select(
    code: SequentialBuilder,
    boxes: View,
    scores: View,
    length: int,
    overlap_threshold: Expr,
    score_threshold: Expr,
    sigma: Expr | None,
) -> list[View]:
    """Emit the selection, and return the chosen positions, their scores and their count."""
    size = scores.size
    most = size if below(size, length) else length
    positions, final_scores = code.filled([length], INT32), code.filled([length], FLOAT32)
    compared, chosen = code.filled([size], INT32), ChosenBoxes(code, most)
    queue = _queue_of_candidates(code, scores, score_threshold)

    # A candidate returns to the queue once it is chosen, and whenever its score is lowered.
    pops = size + most if sigma is None else size * (most + 1)
    with code.loop(pops, lambda _: (queue.size > 0) & (chosen.count < most)):
        queued_score, position = queue.pop()
        at = index(position, size)
        with code.when(compared[at] > _CHOSEN):
            corners = [boxes[at, edge] for edge in range(4)]  # any two opposite ones
            ordered = (pick(*corners[axis::2]) for pick in (minimum, maximum) for axis in (0, 1))
            box, score = [code.let(edge) for edge in ordered], code.let(queued_score)
            suppressed = chosen.any(
                lambda rank: ~(overlap(box, chosen[rank]) < overlap_threshold),
                start=None if sigma is None else compared[at],
            )
            with code.when(~suppressed):
                if sigma is not None:
                    _soften(code, score, box, chosen, compared[at], sigma, score_threshold)
                    code.set(compared[at], chosen.count)
                with code.when(equal(score, queued_score)):
                    code.set(positions[chosen.next_rank], position)
                    code.set(final_scores[chosen.next_rank], score)
                    code.set(compared[at], _CHOSEN)
                    chosen.append(box)
                with code.when(score > score_threshold):
                    queue.push(score, position)
    return [positions, final_scores, code.stored(chosen.count)]


def _queue_of_candidates(code: SequentialBuilder, scores: View, threshold: Expr) -> Heap:
    """Queue the scores above a threshold. Listing them first avoids an unpredictable branch."""
    listed, count = View.new(scores.shape, INT32), code.let(0)
    with code.loop(scores.size) as position:
        code.set(listed[index(count, scores.size)], position)
        code.set(count, count + (scores[position] > threshold).cast(INT32))
    queue = Heap(code, scores.size)
    with code.loop(scores.size, lambda number: number < count) as number:
        queue.push(code.let(scores[index(listed[number], scores.size)]), code.let(listed[number]))
    return queue


def _soften(
    code: SequentialBuilder,
    score: Expr,
    box: Box,
    chosen: ChosenBoxes,
    compared: Expr,
    sigma: Expr,
    threshold: Expr,
) -> None:
    """Lower a score for each chosen box after the first `compared`, from the latest backwards."""
    rank, first = code.let(chosen.count - 1), code.let(where(sigma > 0, compared, chosen.count))
    capacity = chosen.padded_capacity
    with code.loop(capacity, lambda _: (rank >= first) & (score > threshold), amortized=1):
        shared = code.let(overlap(box, chosen[index(rank, capacity)]))
        with code.when(shared > 0):
            # In float64, since a later comparison of scores may hang on the last bit.
            weight = exp((-0.5 / sigma * shared * shared).cast(FLOAT64)).cast(FLOAT32)
            code.set(score, score * weight)
        code.set(rank, rank - 1)
