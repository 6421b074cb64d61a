"""Reads a source for each input in step, and yields their samples in blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.source import Chunk, Origin, Source, origins_of
from tflrun.ir.types import ceil_div, round_up

# A block is large enough to hide the cost of passing it between threads, yet takes little memory.
_BLOCK_BYTES, _BLOCK_SAMPLES = 1 << 20, 16384


class Block(NamedTuple):
    """Consecutive samples from number `start` on, as `columns[input][sample]`.

    `origins` is empty if the samples are the rows of an array.
    """

    start: int
    columns: Sequence[Chunk]
    origins: Sequence[Origin] = ()

    @property
    def size(self) -> int:
        return len(self.columns[0])


class Samples(NamedTuple):
    """With `are_pixels`, the blocks hold pictures' bytes, which are yet to be normalized."""

    total: int | None
    blocks: Iterator[Block]
    are_pixels: bool = False


def from_sources(sources: Sequence[Source], batch: int, live: bool = False) -> Samples:
    """Stream a source for each input. With `live`, one of them is a pipe."""
    counts = list(map(count_of, sources))
    if len(set(counts) - {None}) > 1:
        raise unequal_lengths(sources)
    if 0 in counts:
        raise InputError(f"{sources[counts.index(0)].name} holds no samples")
    each = sum(source.sample_bytes() for source in sources)
    # A pipe may be fed in real time, so none of its samples waits for a block to fill.
    size = round_up(1 if live else min(ceil_div(_BLOCK_BYTES, each or 1), _BLOCK_SAMPLES), batch)
    return Samples(next(filter(None, counts), None), blocks_of(sources, size))


def blocks_of(sources: Sequence[Source], size: int) -> Iterator[Block]:
    columns, start = [_chunks(source, size) for source in sources], 0
    for chunks in itertools.zip_longest(*columns, fillvalue=np.empty(0)):
        if len({len(chunk) for chunk in chunks}) > 1:
            for column in columns:
                next(column, None)  # a truncated file raises here, with a better message
            raise InputError("the inputs have different numbers of samples")
        yield Block(start, chunks, origins_of(sources))
        start += len(chunks[0])


def count_of(source: Source) -> int | None:
    with naming_errors(source.name):
        return source.count()


def unequal_lengths(sources: Iterable[Source]) -> InputError:
    listed = ", ".join(f"{source.name} has {source.count()}" for source in sources)
    return InputError(f"the inputs must have the same number of samples, but {listed}")


def _chunks(source: Source, size: int) -> Iterator[Chunk]:
    with naming_errors(source.name):
        yield from source.chunks(size)
