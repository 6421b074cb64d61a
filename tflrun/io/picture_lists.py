"""Decodes a list of pictures for one input: in turn, on threads or in worker processes.

The pictures travel as resized bytes, which are a quarter of the size of floats and can serve
several models. `normalized` then gives a block of them an input's type.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial

import numpy as np

from tflrun.cores import usable_cores
from tflrun.errors import InputError
from tflrun.io import workers
from tflrun.io.blocks import Block
from tflrun.io.decode.files import decode_picture
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.pictures import fitted_frames
from tflrun.io.fit.source import Origin, in_groups
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_pixels
from tflrun.io.prefetch import MOST_THREADS, submit_ahead
from tflrun.ir.types import Array, round_up

_Sample = tuple[Origin, Array]
_Samples = Generator[_Sample, None, None]
# Decodes a task's files. It gives None for each one that is left to the caller.
_Decode = Callable[[Sequence[str]], Sequence[_Sample | None]]

_MOST_WORKERS = 32
# A process takes as long to start as that many photos, or thumbnails, take to decode.
_PHOTOS_PER_WORKER, _THUMBNAILS_PER_WORKER = 64, 640
_THUMBNAIL_BYTES = 16 << 10  # in the file and in the input together
_TASK_BYTES, _MOST_TASK_FILES = 2 << 20, 64  # each task wakes three threads in turn


def spare_workers(paths: Sequence[str]) -> AbstractContextManager[None]:
    """Start the processes that `pixel_blocks` is likely to want, before the input is known."""
    return workers.spares(__name__, _worker_count(len(paths), _are_thumbnails(paths)))


def pixel_blocks(target: Target, paths: Sequence[str], batch: int) -> Iterator[Block]:
    """Yield every frame's pixels, in blocks of a multiple of `batch` frames."""
    uniform = target.has_picture_size and not target.options.keep_pictures
    size = min(max(_TASK_BYTES // _pixel_bytes(target), 1), _MOST_TASK_FILES) if uniform else 1
    tasks = [paths[at : at + size] for at in range(0, len(paths), size)]
    thumbnails = uniform and _are_thumbnails(paths, _pixel_bytes(target))
    if uniform and (count := _worker_count(len(paths), thumbnails)):
        samples = _on_workers(target, tasks, count)
    elif thumbnails:  # their time is nearly all in Python, so threads would compete for the GIL
        samples = _in_turn(target, paths)
    else:
        workers.end_spares()
        threads = min(usable_cores(), MOST_THREADS)
        samples = _on_threads(target, tasks, partial(_stills, target), threads)
    done = 0
    with closing(samples):
        for group in in_groups(samples, round_up(size, batch)):
            origins, pixels = zip(*group, strict=True)
            yield Block(done, [pixels], origins)
            done += len(group)


def normalized(target: Target, block: Block) -> Block:
    """Convert a block of pixels to the input's values."""
    (pixels,) = block.columns
    if target.has_picture_size:
        return block._replace(columns=[from_pixels(np.stack(list(pixels)), target)])
    return block._replace(columns=[[from_pixels(each, target) for each in pixels]])


def _pixel_bytes(target: Target) -> int:
    return target.nbytes // target.port.dtype.itemsize or 1


def _are_thumbnails(paths: Sequence[str], pixel_bytes: int = 0) -> bool:
    """Judge the sizes of the pictures by a few files. Decoding reports a missing one."""
    some = filter(os.path.exists, paths[:: len(paths) // 4 + 1])
    return all(pixel_bytes + os.path.getsize(path) <= _THUMBNAIL_BYTES for path in some)


def _worker_count(pictures: int, thumbnails: bool) -> int:
    """Return how many processes to decode in, or 0 if threads do as well."""
    least = _THUMBNAILS_PER_WORKER if thumbnails else _PHOTOS_PER_WORKER
    count = min(usable_cores(), pictures // least, _MOST_WORKERS)
    has_interpreter = sys.executable and not getattr(sys, "frozen", False)
    return count if count > MOST_THREADS and has_interpreter else 0


def _in_turn(target: Target, paths: Iterable[str]) -> _Samples:
    for path in paths:
        with ExitStack() as opened, naming_errors(path):
            yield from fitted_frames(decode_picture(path, opened), target, path)


def _on_threads(
    target: Target, tasks: Sequence[Sequence[str]], decode: _Decode, threads: int
) -> _Samples:
    """Decode the first task here, so that the model can be prepared while the others start."""
    with ThreadPoolExecutor(threads) as pool:
        futures = submit_ahead(lambda task: pool.submit(decode, task), tasks[1:], 2 * threads)
        futures = itertools.chain(list(itertools.islice(futures, 1)), futures)
        yield from _in_turn(target, tasks[0])
        for task, future in zip(tasks[1:], futures, strict=True):
            for path, sample in zip(task, future.result(), strict=True):
                yield from [sample] if sample else _in_turn(target, [path])


def _on_workers(target: Target, tasks: Sequence[Sequence[str]], count: int) -> _Samples:
    """Decode in `count` processes. A thread waits on each request."""
    with closing(workers.Workers(partial(_still, target), count)) as pool:
        yield from _on_threads(target, tasks, pool.apply, count * workers.REQUESTS_PER_WORKER)


def _stills(target: Target, paths: Sequence[str]) -> list[_Sample | None]:
    return [_still(target, path) for path in paths]


def _still(target: Target, path: str) -> _Sample | None:
    """Return a picture's sample, or None for a file that must be decoded in its turn.

    An animation may have too many frames to hold, and a bad file's error follows earlier results.
    """
    try:
        with closing(_in_turn(target, [path])) as samples:
            origin, pixels = next(samples)
    except InputError:
        return None
    return (origin, pixels) if origin.frame is None else None
