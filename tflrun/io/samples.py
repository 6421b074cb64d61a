"""Reads a stream's samples in blocks, from one file for each input or from lists of files."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from tflrun.cores import usable_cores
from tflrun.errors import InputError
from tflrun.io.binding import Argument, parse_arguments
from tflrun.io.decode.files import PICTURE_SUFFIXES, SOUND_SUFFIXES, STANDARD_INPUT, VIDEO_SUFFIXES
from tflrun.io.decode.reading import check_size, naming_errors
from tflrun.io.fit.source import Chunk, Origin, Source, in_groups, origins_of
from tflrun.io.fit.target import Target
from tflrun.io.folders import expand
from tflrun.io.inputs import open_sources, share_one_text
from tflrun.ir.types import Array, ceil_div, round_up

T = TypeVar("T")
R = TypeVar("R")
_Row = Sequence[Argument]  # a file for each input
_Sample = tuple[Origin, list[Array]]

# A block is large enough to hide the cost of passing it between threads, yet takes little memory.
_BLOCK_BYTES, _BLOCK_SAMPLES = 1 << 20, 16384
_MOST_THREADS, _MOST_WORKERS = 4, 32
_LEAST_ROWS_PER_WORKER = 64  # a process takes as long to start as that many photos to decode
_TASK_BYTES, _MOST_TASK_ROWS = 2 << 20, 16
# Such files often hold several samples.
_SERIES_SUFFIXES = (*SOUND_SUFFIXES, *VIDEO_SUFFIXES, ".gif", ".tif", ".tiff")
_STILL_SUFFIXES = tuple(set(PICTURE_SUFFIXES) - set(_SERIES_SUFFIXES))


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
    total: int | None
    blocks: Iterator[Block]


def open_samples(
    targets: Sequence[Target], arguments: Sequence[str], batch: int, closing: ExitStack
) -> Samples:
    """Open a stream. Every block but the last holds a multiple of `batch` samples."""
    if not targets:
        raise InputError("the model has no inputs, so there is nothing to stream")
    targets = [unbatched(target, batch) for target in targets]
    with naming_errors(f"--batch {batch}"):
        check_size(batch * sum(target.nbytes for target in targets))
    parsed = parse_arguments(arguments)
    lists = [[Argument(name, file) for file in expand(path)] for name, path in parsed]
    unnamed = [argument.name is None for argument in parsed]
    if sum(unnamed) > (
        1 if share_one_text(targets) and _all_text(lists) else len(targets)
    ):  # the shell has expanded a wildcard
        merged = [file for files in itertools.compress(lists, unnamed) for file in files]
        lists = [merged, *(files for files in lists if files[0].name is not None)]
    elif lists == [[argument] for argument in parsed]:
        return _from_one_file_each(targets, parsed, batch, closing)
    total = max(map(len, lists))
    if any(len(files) not in (1, total) for files in lists):
        counts = " and ".join(str(len(files)) for files in lists)
        raise InputError(f"each input needs as many files as the others, or one: not {counts}")
    if any(files[0].path == STANDARD_INPUT for files in lists):
        raise InputError("standard input cannot be streamed beside a list of files")
    rows = [[files[i % len(files)] for files in lists] for i in range(total)]
    blocks = from_lists(targets, rows, batch, lists.index(max(lists, key=len)))
    series = any(file.path.lower().endswith(_SERIES_SUFFIXES) for files in lists for file in files)
    return Samples(None if series else total, blocks)


def submit_ahead(submit: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Yield `submit(item)` for each item in order, keeping `ahead` more items submitted.

    If `items` raises an input error, those already submitted are yielded first.
    """
    started: deque[R] = deque()
    try:
        for item in items:
            started.append(submit(item))
            if len(started) > ahead:
                yield started.popleft()
    except InputError:
        yield from started
        raise
    yield from started


def unbatched(target: Target, batch: int) -> Target:
    """If the input's first axis is fixed at `batch`, return a target for one sample of it."""
    port = target.port
    if batch == 1 or port.shape_signature[:1] != (batch,):
        return target
    shape, free = (1, *port.shape[1:]), (1, *port.shape_signature[1:])
    return target.changed(replace(port, shape=shape, shape_signature=free))


def _all_text(lists: Sequence[Sequence[Argument]]) -> bool:
    return all(file.path.lower().endswith(".txt") for files in lists for file in files)


def _from_one_file_each(
    targets: Sequence[Target], arguments: Sequence[Argument], batch: int, closing: ExitStack
) -> Samples:
    sources = list(open_sources(targets, arguments, closing).values())
    live = not all(os.path.isfile(argument.path) for argument in arguments)
    return from_sources(sources, batch, live)


def from_sources(sources: Sequence[Source], batch: int, live: bool = False) -> Samples:
    """Stream a source for each input. With `live`, one of them is a pipe."""
    counts = list(map(_count, sources))
    if len(set(counts) - {None}) > 1:
        raise _unequal_lengths(sources)
    if 0 in counts:
        raise InputError(f"{sources[counts.index(0)].name} holds no samples")
    each = sum(source.sample_bytes() for source in sources)
    # A pipe may be fed in real time, so none of its samples waits for a block to fill.
    size = round_up(1 if live else min(ceil_div(_BLOCK_BYTES, each or 1), _BLOCK_SAMPLES), batch)
    return Samples(next(filter(None, counts), None), _blocks(sources, size))


def _blocks(sources: Sequence[Source], size: int) -> Iterator[Block]:
    columns, start = [_chunks(source, size) for source in sources], 0
    for chunks in itertools.zip_longest(*columns, fillvalue=np.empty(0)):
        if len({len(chunk) for chunk in chunks}) > 1:
            for column in columns:
                next(column, None)  # a truncated file raises here, with a better message
            raise InputError("the inputs have different numbers of samples")
        yield Block(start, chunks, origins_of(sources))
        start += len(chunks[0])


def from_lists(
    targets: Sequence[Target], rows: Sequence[_Row], batch: int, naming: int
) -> Iterator[Block]:
    """Decode rows of files side by side. File `naming` of a row names its samples."""
    if (workers := _worker_count(targets, rows)) > _MOST_THREADS:
        each = sum(target.nbytes for target in targets)
        size = min(ceil_div(_TASK_BYTES, each), _MOST_TASK_ROWS)
        samples = _on_workers(targets, rows, naming, workers, size)
    else:
        size, samples = 1, _on_threads(targets, rows, naming)
    done = 0
    try:
        with contextlib.closing(samples):
            for group in in_groups(samples, round_up(size, batch)):
                origins, arrays = zip(*group, strict=True)
                yield Block(done, list(zip(*arrays, strict=True)), origins)
                done += len(group)
    except InputError as error:
        if "add --stream" in str(error):  # that advice alone would puzzle a user who did
            raise InputError(f"{error}, and give it alone: a listed array is one sample") from error
        raise


def _worker_count(targets: Sequence[Target], rows: Sequence[_Row]) -> int:
    """Return how many processes would gain. They take only pictures, for inputs of a fixed size."""
    paths = (file.path.lower() for row in rows for file in row)
    if (
        not all(target.has_picture_size and not target.options.keep_pictures for target in targets)
        or not all(path.endswith(_STILL_SUFFIXES) for path in paths)
        or getattr(sys, "frozen", not sys.executable)  # there is no interpreter to start
    ):
        return 0
    return min(usable_cores(), len(rows) // _LEAST_ROWS_PER_WORKER, _MOST_WORKERS)


def _on_threads(
    targets: Sequence[Target], rows: Sequence[_Row], naming: int
) -> Generator[_Sample, None, None]:
    def start(number: int) -> Iterator[_Sample]:
        """Decode the first sample in the pool. Further ones are decoded as they are taken."""
        samples = _samples_in(targets, rows[number], naming, quiet=number > 0)
        return itertools.chain([next(samples)], samples)

    threads = min(usable_cores(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for future in submit_ahead(lambda at: pool.submit(start, at), range(len(rows)), threads):
            yield from future.result()


def _on_workers(
    targets: Sequence[Target], rows: Sequence[_Row], naming: int, count: int, size: int
) -> Generator[_Sample, None, None]:
    """Give `count` processes tasks of `size` rows. A thread waits on each process."""
    from tflrun.io.workers import Workers

    workers = Workers(partial(_only_sample, targets, naming), count)
    # The first task is decoded here, so that the model is prepared while the workers start.
    tasks = [rows[at : at + size] for at in range(size, len(rows), size)]
    with contextlib.closing(workers), ThreadPoolExecutor(count) as pool:
        futures = submit_ahead(lambda task: pool.submit(workers.apply, task), tasks, 2 * count)
        futures = itertools.chain([next(futures)], futures)
        for number, row in enumerate(rows[:size]):
            yield from _samples_in(targets, row, naming, quiet=number > 0)
        for task, future in zip(tasks, futures, strict=True):
            for row, sample in zip(task, future.result(), strict=True):
                yield from [sample] if sample else _samples_in(targets, row, naming, quiet=True)


def _only_sample(targets: Sequence[Target], naming: int, row: _Row) -> _Sample | None:
    """Return a row's sample, or None for an animation, which has too many to send at once."""
    first, *others = itertools.islice(_samples_in(targets, row, naming, quiet=True), 2)
    return None if others else first


def _samples_in(
    targets: Sequence[Target], files: _Row, naming: int, quiet: bool
) -> Iterator[_Sample]:
    """Yield the samples of one row of files: one for each window of a sound or frame of a picture.

    Beside such a series, a file with a single sample is repeated.
    """
    with ExitStack() as closing:
        sources = list(open_sources(targets, files, closing, quiet=quiet).values())
        series = [source for source in sources if source.is_series and _count(source) != 1]
        if len(set(map(_count, series)) - {None}) > 1:
            raise _unequal_lengths(series)
        fixed = {}
        for source in (source for source in sources if source not in series):
            with naming_errors(source.name):
                fixed[source] = source.read()
        for block in _blocks(series, 1) if series else [Block(0, [], origins_of(sources))]:
            arrays = fixed | {s: chunk[0] for s, chunk in zip(series, block.columns, strict=True)}
            origin = block.origins[0] if block.origins else Origin()
            yield origin._replace(file=files[naming].path), [arrays[source] for source in sources]


def _count(source: Source) -> int | None:
    with naming_errors(source.name):
        return source.count()


def _chunks(source: Source, size: int) -> Iterator[Chunk]:
    with naming_errors(source.name):
        yield from source.chunks(size)


def _unequal_lengths(sources: Iterable[Source]) -> InputError:
    listed = ", ".join(f"{source.name} has {source.count()}" for source in sources)
    return InputError(f"the inputs must have the same number of samples, but {listed}")
