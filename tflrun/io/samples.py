"""The samples of a stream, a block at a time: from one file for each input, or lists of files."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from tflrun.errors import InputError
from tflrun.io.binding import Argument, Binding
from tflrun.io.files import STANDARD_INPUT, SUFFIXES
from tflrun.io.inputs import add_file, parse_arguments
from tflrun.io.source import Origin, Source, blaming, check_size
from tflrun.io.target import Target
from tflrun.ir.types import Array, ceil_div, round_up
from tflrun.log import note

T = TypeVar("T")
R = TypeVar("R")
_Stack = Array | Sequence[Array]
_Sample = tuple[Origin, list[Array]]

# Enough that handing a block between threads costs little, and little beside the process itself.
_BLOCK_BYTES, _BLOCK_SAMPLES = 1 << 20, 16384
_MOST_DECODERS = 4
_SERIES_SUFFIXES = (".wav", ".gif", ".tif", ".tiff")  # such files often hold several samples


class Block(NamedTuple):
    """The samples from `start` on: `columns[input][sample]`. An array's have no `origins`."""

    start: int
    columns: Sequence[Array | Sequence[Array]]
    origins: Sequence[Origin] = ()

    @property
    def size(self) -> int:
        return len(self.columns[0])


class Samples(NamedTuple):
    total: int | None
    blocks: Iterator[Block]


def open_samples(
    wanted: Sequence[Target], arguments: Sequence[str], batch: int, closing: ExitStack
) -> Samples:
    """Blocks hold a multiple of `batch` samples, but for the last."""
    if not wanted:
        raise InputError("the model has no inputs, so there is nothing to stream")
    wanted = [_single(target, batch) for target in wanted]
    with blaming(f"--batch {batch}"):
        check_size(batch * sum(target.nbytes for target in wanted))
    parsed = parse_arguments(arguments)
    lists = [_expanded(argument) for argument in parsed]
    unnamed = [argument.name is None for argument in parsed]
    if sum(unnamed) > len(wanted):  # the shell has expanded a wildcard
        merged = [file for files in itertools.compress(lists, unnamed) for file in files]
        lists = [merged, *(files for files in lists if files[0].name is not None)]
    elif lists == [[argument] for argument in parsed]:
        return _along_arrays(wanted, parsed, batch, closing)
    total = max(map(len, lists))
    if any(len(files) not in (1, total) for files in lists):
        counts = " and ".join(str(len(files)) for files in lists)
        raise InputError(f"each input needs as many files as the others, or one: not {counts}")
    if any(files[0].path == STANDARD_INPUT for files in lists):
        raise InputError("standard input cannot be streamed beside a list of files")
    rows = ([files[i % len(files)] for files in lists] for i in range(total))
    blocks = _from_files(wanted, rows, batch, lists.index(max(lists, key=len)))
    series = any(file.path.lower().endswith(_SERIES_SUFFIXES) for files in lists for file in files)
    return Samples(None if series else total, blocks)


def in_order(submit: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """What `submit` returns for each item, started `ahead` of its turn.

    If the items fail, those already started are still given.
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


def _single(target: Target, batch: int) -> Target:
    """An input whose first axis is fixed at the batch, as one sample of that batch."""
    port = target.port
    if batch == 1 or port.shape_signature[:1] != (batch,):
        return target
    shape, free = (1, *port.shape[1:]), (1, *port.shape_signature[1:])
    return replace(target, port=replace(port, shape=shape, shape_signature=free))


def _expanded(argument: Argument) -> list[Argument]:
    name, path = argument
    if os.path.isdir(path):
        entries = [entry for entry in os.listdir(path) if not entry.startswith(".")]
        paths = [os.path.join(path, entry) for entry in entries if entry.lower().endswith(SUFFIXES)]
        if others := sorted(entry for entry in entries if not entry.lower().endswith(SUFFIXES)):
            more = f" and {len(others) - 1} more" if others[1:] else ""
            note(f"skipping {others[0]}{more} in {path}: not of a known kind")
    elif not os.path.exists(path) and re.search(r"[*?[]", path):
        paths = [match for match in glob.glob(path, recursive=True) if not os.path.isdir(match)]
    else:
        return [argument]
    if not paths:
        raise InputError(f"{path}: there are no input files ({', '.join(SUFFIXES)})")
    return [Argument(name, path) for path in sorted(paths, key=_naturally)]


def _naturally(path: str) -> tuple[list[int | str], str]:
    """frame2 comes before frame10."""
    parts = re.split(r"(\d+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _along_arrays(
    wanted: Sequence[Target], arguments: Sequence[Argument], batch: int, closing: ExitStack
) -> Samples:
    binding: Binding[Source] = Binding([target.port for target in wanted])
    for argument in arguments:
        add_file(binding, argument, closing)
    bound = [(*entry, wanted[position]) for position, entry in sorted(binding.finish().items())]
    binding.show()
    counts = []
    for file, source, target in bound:
        with blaming(file):
            counts.append(source.count(target))
    if len(set(counts) - {None}) > 1:
        listed = ", ".join(f"{entry[0]} has {n}" for entry, n in zip(bound, counts, strict=True))
        raise InputError(f"the inputs must have the same number of samples, but {listed}")
    if 0 in counts:
        raise InputError(f"{bound[counts.index(0)][0]} holds no samples")
    each = sum(source.sample_bytes(target) for _, source, target in bound)
    # A pipe may be fed as things happen, so no sample of it waits for the next.
    live = not all(os.path.isfile(argument.path) for argument in arguments)
    size = round_up(1 if live else min(ceil_div(_BLOCK_BYTES, each or 1), _BLOCK_SAMPLES), batch)
    total = next((count for count in counts if count), None)
    blocks = _zipped([_stacks(*entry, size) for entry in bound])
    if series := next((entry for entry in bound if entry[1].is_series), None):
        blocks = (_with_origins(block, *series[1:]) for block in blocks)
    return Samples(total, blocks)


def _with_origins(block: Block, source: Source, target: Target) -> Block:
    numbers = range(block.start, block.start + block.size)
    return block._replace(origins=[source.origin(target, number) for number in numbers])


def _stacks(file: str, source: Source, target: Target, size: int) -> Iterator[_Stack]:
    with blaming(file):
        yield from source.stacks(target, size)


def _zipped(columns: Sequence[Iterator[_Stack]]) -> Iterator[Block]:
    start = 0
    for stacks in itertools.zip_longest(*columns, fillvalue=np.empty(0)):
        if len({len(stack) for stack in stacks}) > 1:
            for column in columns:
                next(column, None)  # one that was cut short says so, by name
            raise InputError("the inputs have different numbers of samples")
        yield Block(start, stacks)
        start += len(stacks[0])


def _from_files(
    wanted: Sequence[Target], rows: Iterable[Sequence[Argument]], batch: int, naming: int
) -> Iterator[Block]:
    def start(numbered: tuple[int, Sequence[Argument]]) -> Iterator[_Sample]:
        """Decode the first sample in the pool. Further ones are decoded as they are taken."""
        samples = _samples_in(wanted, numbered[1], naming, show_binding=not numbered[0])
        return itertools.chain([next(samples)], samples)

    def block() -> Block:
        origins, samples = zip(*group, strict=True)
        return Block(done, list(zip(*samples, strict=True)), origins)

    decoders, group, done = min(os.cpu_count() or 1, _MOST_DECODERS), list[_Sample](), 0
    with ThreadPoolExecutor(decoders) as pool:
        futures = in_order(lambda row: pool.submit(start, row), enumerate(rows), decoders)
        try:
            for sample in itertools.chain.from_iterable(future.result() for future in futures):
                group.append(sample)
                if len(group) == batch:
                    yield block()
                    group, done = [], done + batch
        except InputError as error:
            if group:
                yield block()
            if "add --stream" in str(error):  # which the user has done
                raise InputError(
                    f"{error}, and give it alone: a listed array is one sample"
                ) from error
            raise
    if group:
        yield block()


def _samples_in(
    wanted: Sequence[Target], files: Sequence[Argument], naming: int, show_binding: bool
) -> Iterator[_Sample]:
    """The samples of one file for each input: one for each window of a sound or frame of a picture.

    Beside such a series, a file with a single sample serves every sample.
    """
    binding: Binding[Source] = Binding([target.port for target in wanted])
    with ExitStack() as closing:
        for argument in files:
            add_file(binding, argument, closing)
        bound = [(*entry, wanted[position]) for position, entry in sorted(binding.finish().items())]
        columns: list[Iterator[Array]] = []
        series: list[tuple[int, str, Source, Target]] = []
        for file, source, target in bound:
            with blaming(file):
                count = (source.is_series and source.count(target)) or 1
                if count > 1:
                    columns.append(stack[0] for stack in _stacks(file, source, target, 1))
                else:
                    columns.append(itertools.repeat(source.read(target)))
            if source.is_series:
                series.append((count, file, source, target))
        if len({count for count, *_ in series} - {1}) > 1:
            listed = ", ".join(f"{file} has {count}" for count, file, *_ in series)
            raise InputError(f"the inputs must have the same number of samples, but {listed}")
        if show_binding:
            binding.show()
        count, _, source, target = max(series, key=lambda entry: entry[0], default=(1, *bound[0]))
        for number in range(count):
            origin = source.origin(target, number)._replace(file=files[naming].path)
            yield origin, [next(column) for column in columns]
