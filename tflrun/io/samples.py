"""Opens a stream of samples, from one file for each input or from lists of files."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from tflrun.errors import InputError
from tflrun.io.binding import Argument, parse_arguments
from tflrun.io.blocks import Samples, from_sources
from tflrun.io.decode.files import SERIES_SUFFIXES, STANDARD_INPUT
from tflrun.io.decode.reading import check_size, naming_errors
from tflrun.io.file_lists import are_pictures, from_lists, from_pictures
from tflrun.io.fit.target import Target
from tflrun.io.folders import expand
from tflrun.io.inputs import open_sources, share_one_text


def open_samples(
    targets: Sequence[Target],
    arguments: Sequence[str],
    batch: int,
    closing: ExitStack,
    as_pixels: bool = False,
) -> Samples:
    """Open a stream. Every block but the last holds a multiple of `batch` samples.

    With `as_pixels`, a list of pictures is left for the caller to normalize.
    """
    if not targets:
        raise InputError("the model has no inputs, so there is nothing to stream")
    targets = [unbatched(target, batch) for target in targets]
    with naming_errors(f"--batch {batch}"):
        check_size(batch * sum(target.nbytes for target in targets))
    parsed = parse_arguments(arguments)
    lists = [[Argument(name, file) for file in expand(path)] for name, path in parsed]
    unnamed = [argument.name is None for argument in parsed]
    most_files = 1 if share_one_text(targets) and _all_text(lists) else len(targets)
    if sum(unnamed) > most_files:  # the shell has expanded a wildcard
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
    paths = [file.path for files in lists for file in files]
    count = None if any(path.lower().endswith(SERIES_SUFFIXES) for path in paths) else total
    if len(lists) == 1 and are_pictures(targets, paths):
        return Samples(count, from_pictures(targets[0], lists[0], batch, as_pixels), as_pixels)
    rows = [[files[i % len(files)] for files in lists] for i in range(total)]
    return Samples(count, from_lists(targets, rows, batch, lists.index(max(lists, key=len))))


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
