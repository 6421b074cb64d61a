"""The samples of a stream, a block at a time: along arrays' first axes, or one from each file."""

from __future__ import annotations

import glob
import itertools
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from tflrun.data.binding import Argument, Binding
from tflrun.data.files import STANDARD_INPUT, SUFFIXES
from tflrun.data.inputs import add_file, parse_arguments, read_bound
from tflrun.data.source import Source, blaming, check_size
from tflrun.data.target import Target
from tflrun.errors import InputError
from tflrun.ir.types import Array, ceil_div, round_up

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger("tflrun")

# Enough that handing a block between threads costs little, and little beside the process itself.
_BLOCK_BYTES, _BLOCK_SAMPLES = 1 << 20, 16384
_MOST_DECODERS = 4


class Block(NamedTuple):
    """The samples from `start` on: `columns[input][sample]`. `files` is empty for an array's."""

    start: int
    columns: Sequence[Array | Sequence[Array]]
    files: Sequence[str] = ()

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
    return Samples(total, _from_files(wanted, rows, batch, lists.index(max(lists, key=len))))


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
            _log.info("skipping %s%s in %s: not of a known kind", others[0], more, path)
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
    return Samples(total, _zipped([_stacks(*entry, size) for entry in bound]))


def _stacks(file: str, source: Source, target: Target, size: int) -> Iterator[Array]:
    with blaming(file):
        yield from source.stacks(target, size)


def _zipped(columns: Sequence[Iterator[Array]]) -> Iterator[Block]:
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
    def read(numbered: tuple[int, Sequence[Argument]]) -> tuple[str, list[Array]]:
        number, arguments = numbered
        binding: Binding[Source] = Binding([target.port for target in wanted])
        with ExitStack() as closing:
            for argument in arguments:
                add_file(binding, argument, closing)
            arrays = read_bound(binding.finish(), wanted)
        if not number:
            binding.show()
        return arguments[naming].path, list(arrays.values())

    def block(end: int) -> Block:
        files, samples = zip(*group, strict=True)
        return Block(end - len(group), list(zip(*samples, strict=True)), files)

    decoders, group, done = min(os.cpu_count() or 1, _MOST_DECODERS), [], 0
    with ThreadPoolExecutor(decoders) as pool:
        futures = in_order(lambda row: pool.submit(read, row), enumerate(rows), decoders)
        try:
            for done, future in enumerate(futures):
                group.append(future.result())
                if len(group) == batch:
                    yield block(done + 1)
                    group = []
        except InputError as error:
            if group:
                yield block(done)
            if "add --stream" in str(error):  # which the user has done
                raise InputError(
                    f"{error}, and give it alone: a listed file is one sample"
                ) from error
            raise
    if group:
        yield block(done + 1)
