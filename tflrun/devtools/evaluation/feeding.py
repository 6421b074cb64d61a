"""Runs several models on the same samples. A picture is decoded once for those of one size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol, cast

from tflrun.errors import Error
from tflrun.io.binding import Argument, bind
from tflrun.io.blocks import Block, from_sources
from tflrun.io.decode.arrays import Npy
from tflrun.io.decode.files import decode
from tflrun.io.decode.reading import naming_errors
from tflrun.io.file_lists import are_pictures, from_lists
from tflrun.io.fit.arrays import ArraySource
from tflrun.io.fit.source import Origin
from tflrun.io.fit.target import Target
from tflrun.io.samples import unbatched
from tflrun.model import Model, introspect
from tflrun.streaming.batches import Finished, Runner, allowed_batch
from tflrun.streaming.pixels import prefers_pixels, taking_pixels
from tflrun.streaming.threads import reading_ahead


class Entrant(NamedTuple):
    """One of the models that are compared. `name` is its path."""

    name: str
    model: Model
    targets: Sequence[Target]


class Collector(Protocol):
    def add(self, samples: Sequence[int], finished: Finished) -> None:
        """Take some results. `samples` numbers each; a file's windows or frames share a number."""


class Feed(NamedTuple):
    """The samples are `files`, or else the rows of the `arrays` in `archive`."""

    files: Sequence[str]
    archive: str = ""
    arrays: Sequence[str] = ()

    @property
    def rows(self) -> list[list[Argument]]:
        return [[Argument(None, file)] for file in self.files]


def run_all(
    entrants: Sequence[Entrant],
    collectors: Sequence[Collector],
    feed: Feed,
    batch: int,
    advance: Callable[[int], None],
) -> None:
    """Run each model on every sample. `advance` is told of each sample that a model finishes."""
    numbers = {file: number for number, file in enumerate(feed.files)}
    lanes = [
        _Lane(*pair, numbers, batch, advance) for pair in zip(entrants, collectors, strict=True)
    ]
    if feed.files and all(are_pictures(lane.targets, feed.files) for lane in lanes):
        groups: dict[object, list[_Lane]] = {}
        for lane in lanes:
            (target,) = lane.targets
            resizing = target.port.shape_signature, target.preset and target.preset.resize
            groups.setdefault(resizing, []).append(lane)
        for group in groups.values():
            _run_on_pictures(group, feed)
        return
    for lane in lanes:
        with ExitStack() as closing, reading_ahead(_blocks(feed, lane, closing)) as bursts:
            for burst in bursts:
                lane.run(burst)


class _Lane:
    """Runs one model's blocks. A model that keeps state starts afresh with each sample."""

    def __init__(
        self,
        entrant: Entrant,
        collector: Collector,
        numbers: dict[str, int],
        batch: int,
        advance: Callable[[int], None],
    ) -> None:
        self._entrant, self._collector = entrant, collector
        self._numbers, self._advance, self._done = numbers, advance, 0
        model = entrant.model
        self.batch = allowed_batch(model, batch)
        self.targets = [unbatched(target, self.batch) for target in entrant.targets]
        self._runner = Runner(model, self.batch)
        self._stateful = introspect(model).interface.keeps_state

    def take_pixels(self) -> bool:
        """Have the model normalize pictures itself if that gains, and say whether it will."""
        if gains := prefers_pixels(model := self._entrant.model, self.targets):
            with naming_errors(self._entrant.name):
                self._runner = Runner(taking_pixels(model, self.targets[0]), self.batch)
        return gains

    def run(self, blocks: Iterable[Block]) -> None:
        try:
            if not self._stateful:
                self._runner.run(blocks, self._deliver)
                return
            for single in itertools.chain.from_iterable(map(_singly, blocks)):
                if self._samples(single.start, 1, single.origins)[0] == self._done:
                    self._entrant.model.reset()
                self._runner.run([single], self._deliver)
        except Error as error:
            raise type(error)(f"{self._entrant.name}: {error}") from error

    def _samples(self, start: int, count: int, origins: Sequence[Origin]) -> Sequence[int]:
        numbers = [self._numbers[origin.file] for origin in origins if origin.file]
        return numbers or range(start, start + count)

    def _deliver(self, finished: Finished) -> None:
        samples = self._samples(finished.start, len(finished.outputs), finished.origins)
        self._collector.add(samples, finished)
        self._advance(samples[-1] + 1 - self._done)
        self._done = samples[-1] + 1


def _singly(block: Block) -> Iterator[Block]:
    for at in range(block.size):
        columns = [column[at : at + 1] for column in block.columns]
        yield Block(block.start + at, columns, block.origins[at : at + 1])


def _blocks(feed: Feed, lane: _Lane, closing: ExitStack) -> Iterator[Block]:
    if feed.files:
        return from_lists(lane.targets, feed.rows, lane.batch, 0)
    members = decode(feed.archive, closing)
    arrays = [(Argument(None, feed.archive), {name: members[name] for name in feed.arrays})]
    bound = bind(arrays, [target.port for target in lane.targets], complete=True, quiet=False)
    sources = [
        ArraySource(name, lane.targets[at], cast(Npy, array)) for at, (name, array) in bound.items()
    ]
    return from_sources(sources, lane.batch).blocks


def _run_on_pictures(lanes: Sequence[_Lane], feed: Feed) -> None:
    """Run models that take one size of picture. Only the pixels' values differ among them."""
    from tflrun.io.picture_lists import normalized, pixel_blocks

    (target,), batch = lanes[0].targets, max(lane.batch for lane in lanes)
    on_device = [lane for lane in lanes if lane.take_pixels()]
    with reading_ahead(pixel_blocks(target, feed.files, batch)) as bursts:
        for block in itertools.chain.from_iterable(bursts):
            for lane in lanes:  # `map` is lazy, so the lane puts its model's name on any error
                on_host = map(partial(normalized, lane.targets[0]), [block])
                lane.run([block] if lane in on_device else on_host)
