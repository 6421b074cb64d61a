"""Decodes lists of files into blocks of samples: in turn, on threads or in worker processes."""

from __future__ import annotations

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import TypeVar

from tflrun.cores import usable_cores
from tflrun.errors import InputError
from tflrun.io.binding import Argument
from tflrun.io.blocks import Block, blocks_of, count_of, unequal_lengths
from tflrun.io.decode.files import PICTURE_SUFFIXES, SERIES_SUFFIXES
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.source import Origin, in_groups, origins_of
from tflrun.io.fit.target import Target
from tflrun.io.inputs import open_sources
from tflrun.ir.types import Array, ceil_div, round_up

T = TypeVar("T")
R = TypeVar("R")
_Row = Sequence[Argument]  # a file for each input
_Sample = tuple[Origin, list[Array]]
_Samples = Generator[_Sample, None, None]

_MOST_THREADS, _MOST_WORKERS = 4, 32
# A process takes as long to start as that many photos, or thumbnails, take to decode.
_PHOTOS_PER_WORKER, _THUMBNAILS_PER_WORKER = 64, 640
_THUMBNAIL_BYTES = 16 << 10  # in the file and in the input together
_TASK_BYTES, _MOST_TASK_ROWS = 2 << 20, 16
_STILL_SUFFIXES = tuple(set(PICTURE_SUFFIXES) - set(SERIES_SUFFIXES))


def from_lists(
    targets: Sequence[Target], rows: Sequence[_Row], batch: int, naming: int
) -> Iterator[Block]:
    """Decode rows of files side by side. File `naming` of a row names its samples."""
    size, samples = _decoding(targets, rows, naming)
    done = 0
    try:
        with closing(samples):
            for group in in_groups(samples, round_up(size, batch)):
                origins, arrays = zip(*group, strict=True)
                yield Block(done, list(zip(*arrays, strict=True)), origins)
                done += len(group)
    except InputError as error:
        if "add --stream" in str(error):  # that advice alone would puzzle a user who did
            raise InputError(f"{error}, and give it alone: a listed array is one sample") from error
        raise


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


def _decoding(targets: Sequence[Target], rows: Sequence[_Row], naming: int) -> tuple[int, _Samples]:
    """Choose the fastest way to decode the rows. Return a block's length, and the samples."""
    fixed = all(t.has_picture_size and not t.options.keep_pictures for t in targets)
    if not (fixed and all(f.path.lower().endswith(_STILL_SUFFIXES) for row in rows for f in row)):
        return 1, _on_threads(targets, rows, naming)
    size = min(ceil_div(_TASK_BYTES, sum(target.nbytes for target in targets)), _MOST_TASK_ROWS)
    thumbnails = _are_thumbnails(targets, rows)
    least = _THUMBNAILS_PER_WORKER if thumbnails else _PHOTOS_PER_WORKER
    workers = min(usable_cores(), len(rows) // least, _MOST_WORKERS)
    has_interpreter = sys.executable and not getattr(sys, "frozen", False)
    if workers > _MOST_THREADS and has_interpreter:
        return size, _on_workers(targets, rows, naming, workers, size)
    # A thumbnail's time is nearly all in Python, so threads would only compete for the GIL.
    return size, (_in_turn if thumbnails else _on_threads)(targets, rows, naming)


def _are_thumbnails(targets: Sequence[Target], rows: Sequence[_Row]) -> bool:
    """Judge the sizes of the pictures by a few rows. Decoding reports a missing file."""
    pixels = sum(target.nbytes // target.port.dtype.itemsize for target in targets)
    return all(
        pixels + os.path.getsize(path) <= _THUMBNAIL_BYTES
        for row in rows[:: ceil_div(len(rows), 4)]
        for _, path in row
        if os.path.exists(path)
    )


def _in_turn(targets: Sequence[Target], rows: Sequence[_Row], naming: int) -> _Samples:
    for number, row in enumerate(rows):
        yield from _samples_in(targets, row, naming, quiet=number > 0)


def _on_threads(targets: Sequence[Target], rows: Sequence[_Row], naming: int) -> _Samples:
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
) -> _Samples:
    """Give `count` processes tasks of `size` rows. A thread waits on each process."""
    from tflrun.io.workers import Workers

    workers = Workers(partial(_only_sample, targets, naming), count)
    # The first task is decoded here, so that the model is prepared while the workers start.
    tasks = [rows[at : at + size] for at in range(size, len(rows), size)]
    with closing(workers), ThreadPoolExecutor(count) as pool:
        futures = submit_ahead(lambda task: pool.submit(workers.apply, task), tasks, 2 * count)
        futures = itertools.chain([next(futures)], futures)
        yield from _in_turn(targets, rows[:size], naming)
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
    with ExitStack() as opened:
        sources = list(open_sources(targets, files, opened, quiet=quiet).values())
        series = [source for source in sources if source.is_series and count_of(source) != 1]
        if len(set(map(count_of, series)) - {None}) > 1:
            raise unequal_lengths(series)
        fixed = {}
        for source in (source for source in sources if source not in series):
            with naming_errors(source.name):
                fixed[source] = source.read()
        for block in blocks_of(series, 1) if series else [Block(0, [], origins_of(sources))]:
            arrays = fixed | {s: chunk[0] for s, chunk in zip(series, block.columns, strict=True)}
            origin = block.origins[0] if block.origins else Origin()
            yield origin._replace(file=files[naming].path), [arrays[source] for source in sources]
