"""Lets two pixels share a tile's last vector, where the outputs fill at most half of it.

The last vector overlaps the one before, so only its upper half is new. For 24 outputs, p and q take

    p0 .. p15 | q0 .. q15 | p16 .. p23, q16 .. q23      instead of
    p0 .. p15 | p8 .. p23 | q0 .. q15 | q8 .. q23

A blend of the two pixels' x then replaces a dot. The weights are packed as usual, and each sum
keeps its order.
"""

from collections.abc import Sequence

from tflrun.backends.cpu.llvm.writer import Value, Writer


def upper_half_twice(code: Writer, vector: Value) -> Value:
    return code.shuffle(vector, [*range(vector.lanes // 2, vector.lanes)] * 2)


def blended(code: Writer, lower: Value, upper: Value) -> Value:
    lanes = lower.lanes
    return code.shuffle(lower, [*range(lanes // 2), *range(lanes + lanes // 2, 2 * lanes)], upper)


def shared(code: Writer, initial: Sequence[Value], vectors: int) -> list[Value]:
    """Rearrange a tile's initial totals, which are the same for each pixel."""
    *whole, last = initial[:vectors]
    return [*whole, *whole, upper_half_twice(code, last)] * (len(initial) // vectors // 2)


def separated(code: Writer, totals: Sequence[Value], vectors: int, outputs: int) -> list[Value]:
    """Give each pixel its own last vector again, as the epilogue expects."""
    lanes, results = totals[0].lanes, []
    half, overlap = lanes // 2, outputs % lanes
    for pair in range(0, len(totals), 2 * vectors - 1):
        *own, last = totals[pair : pair + 2 * vectors - 1]
        for start, whole in ((lanes, own[: vectors - 1]), (lanes + half, own[vectors - 1 :])):
            picks = [*range(overlap, overlap + half), *range(start, start + half)]
            results += [*whole, code.shuffle(whole[-1], picks, last)]
    return results
