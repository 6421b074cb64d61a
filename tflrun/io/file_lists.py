"""Decodes lists of files into blocks of samples."""

from __future__ import annotations

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext

from tflrun.cores import usable_cores
from tflrun.errors import InputError
from tflrun.io.binding import Argument
from tflrun.io.blocks import Block, blocks_of, count_of, unequal_lengths
from tflrun.io.decode.files import PICTURE_SUFFIXES
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.source import Origin, in_groups, origins_of
from tflrun.io.fit.target import Target
from tflrun.io.inputs import open_sources
from tflrun.io.prefetch import MOST_THREADS, submit_ahead
from tflrun.ir.types import Array

_Row = Sequence[Argument]  # a file for each input
_Sample = tuple[Origin, list[Array]]


def starting_decoders(paths: Iterable[str]) -> AbstractContextManager[None]:
    """Enclose the loading and running of a model, so that decoders start while it loads.

    `paths` are its files and folders. They are only a hint, and reading them reports any error.
    """
    files: list[str] = []
    for path in paths:
        try:
            files += [os.path.join(path, name) for name in os.listdir(path)]
        except (OSError, ValueError):
            files.append(path)
    if not (pictures := [file for file in files if file.lower().endswith(PICTURE_SUFFIXES)]):
        return nullcontext()
    from tflrun.io.picture_lists import spare_workers

    return spare_workers(pictures)


def are_pictures(targets: Sequence[Target], paths: Sequence[str]) -> bool:
    """Say whether the files are pictures, and the only input takes one."""
    takes_one = len(targets) == 1 and targets[0].picture_axes is not None
    return takes_one and all(path.lower().endswith(PICTURE_SUFFIXES) for path in paths)


def from_pictures(
    target: Target, files: Sequence[Argument], batch: int, as_pixels: bool
) -> Iterator[Block]:
    """Decode the pictures for one input. With `as_pixels`, they are not normalized."""
    from tflrun.io.picture_lists import normalized, pixel_blocks

    with ExitStack() as opened:
        open_sources([target], files[:1], opened)  # which checks the name in NAME=FILE
    for block in pixel_blocks(target, [file.path for file in files], batch):
        yield block if as_pixels else normalized(target, block)


def from_lists(
    targets: Sequence[Target], rows: Sequence[_Row], batch: int, naming: int
) -> Iterator[Block]:
    """Decode rows of files side by side. File `naming` of a row names its samples."""
    done = 0
    try:
        with closing(_on_threads(targets, rows, naming)) as samples:
            for group in in_groups(samples, batch):
                origins, arrays = zip(*group, strict=True)
                yield Block(done, list(zip(*arrays, strict=True)), origins)
                done += len(group)
    except InputError as error:
        if "add --stream" in str(error):  # that advice alone would puzzle a user who did
            raise InputError(f"{error}, and give it alone: a listed array is one sample") from error
        raise


def _on_threads(
    targets: Sequence[Target], rows: Sequence[_Row], naming: int
) -> Generator[_Sample, None, None]:
    def start(number: int) -> Iterator[_Sample]:
        """Decode the first sample in the pool. Further ones are decoded as they are taken."""
        samples = _samples_in(targets, rows[number], naming, quiet=number > 0)
        return itertools.chain([next(samples)], samples)

    threads = min(usable_cores(), MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for future in submit_ahead(lambda at: pool.submit(start, at), range(len(rows)), threads):
            yield from future.result()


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
