"""Transposes and sums 32-bit elements across vectors, mostly within 128-bit *quads* of lanes.

A shuffle that stays within quads is cheap on every processor, and one that crosses them is not.
"""

from collections.abc import Sequence

from tflrun.backends.cpu.llvm.access import concatenate
from tflrun.backends.cpu.llvm.routine import Frame
from tflrun.backends.cpu.llvm.writer import Value

QUAD = 4  # lanes


def load_columns(code: Frame, rows: Sequence[Value], element: str) -> list[Value]:
    """Load four consecutive elements at each pointer, and return a vector for each of the four."""
    quads = [code.load(row, element, QUAD) for row in rows]
    return _transposed(code, [concatenate(code, quads[n::QUAD]) for n in range(QUAD)])


def as_rows(code: Frame, columns: Sequence[Value]) -> list[Value]:
    """Return, for each lane of four vectors, its element of each."""
    parts = _transposed(code, columns)
    starts = range(0, parts[0].lanes, QUAD)
    return [code.shuffle(part, range(at, at + QUAD)) for at in starts for part in parts]


def lane_sums(code: Frame, vectors: Sequence[Value]) -> Value:
    """Return a vector with the sum of each of these. Their number is 4 times a power of two."""
    add = "fadd" if vectors[0].element == "float" else "add"
    quads = vectors[0].lanes // QUAD
    for run in (1, 2):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.binary(add, *_interleaved(code, a, b, run)) for a, b in pairs]
    # Each quad now has a part of four sums. Add neighbouring quads until each sum has one part.
    for _ in range(quads.bit_length() - 1):
        groups = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
        vectors = [code.binary(add, *_even_and_odd_quads(code, *group)) for group in groups]
    return concatenate(code, vectors)


def _transposed(code: Frame, vectors: Sequence[Value]) -> list[Value]:
    """Transpose the 4 by 4 matrix that four vectors have in each quad."""
    a, b, c, d = vectors
    halves = zip(_interleaved(code, a, b, 1), _interleaved(code, c, d, 1), strict=True)
    return [vector for pair in halves for vector in _interleaved(code, *pair, 2)]


def _interleaved(code: Frame, a: Value, b: Value, run: int) -> list[Value]:
    """Alternate runs of a and b: from the lower half of each quad, and from the upper."""
    picks = (0, a.lanes, 1, a.lanes + 1) if run == 1 else (0, 1, a.lanes, a.lanes + 1)
    starts = range(0, a.lanes, QUAD)
    return [code.shuffle(a, [at + half + n for at in starts for n in picks], b) for half in (0, 2)]


def _even_and_odd_quads(code: Frame, a: Value, b: Value | None = None) -> list[Value]:
    lanes = range(a.lanes * (2 if b else 1))
    return [code.shuffle(a, [n for n in lanes if n // QUAD % 2 == odd], b) for odd in (0, 1)]
