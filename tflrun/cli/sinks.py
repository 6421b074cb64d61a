"""The destinations of a stream's results. What each has written stays if the stream fails."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tflrun.cli.results import Presenter
from tflrun.cli.terminal import say, to_json
from tflrun.cli.units import counted
from tflrun.errors import InputError
from tflrun.io.decode.files import RAW_SUFFIXES, needing_video
from tflrun.io.fit.source import Origin
from tflrun.io.write.files import raw_bytes, suffix_of
from tflrun.io.write.streams import ArraysFile, RecordsFile
from tflrun.io.write.tables import CsvTable
from tflrun.ir.types import Array
from tflrun.log import note
from tflrun.postprocess.events import Event, Events
from tflrun.postprocess.postprocessor import Results
from tflrun.streaming.batches import Finished

if TYPE_CHECKING:
    from tflrun.devtools.expect import Expectation

STANDARD_OUTPUT = Path("-")


class Sample(NamedTuple):
    number: int
    origin: Origin
    outputs: Sequence[Array]
    results: Results


@dataclass
class Delivery:
    """Consecutive results. They are decoded once, and only if a destination needs that."""

    finished: Finished
    presenter: Presenter
    checks: Sequence[Expectation] = ()

    @cached_property
    def samples(self) -> list[Sample]:
        start, outputs, origins = self.finished
        process = self.presenter.postprocessor.process
        pairs = zip(origins or [Origin()] * len(outputs), outputs, strict=True)
        return [
            Sample(number, origin, arrays, process(arrays, origin.window))
            for number, (origin, arrays) in enumerate(pairs, start)
        ]


Sink = Callable[[Delivery], None]


@contextmanager
def results_sink(
    presenter: Presenter, output: Path | None, as_json: bool, series: bool
) -> Iterator[Sink]:
    """Print or write each sample's results. With `series`, a file may hold several samples."""

    def as_data(delivery: Delivery) -> Iterator[dict[str, Any]]:
        for at, (number, origin, outputs, results) in enumerate(delivery.samples):
            check = {"expect": delivery.checks[at]} if at < len(delivery.checks) else {}
            yield {"sample": number, **origin.place, **presenter.as_data(outputs, results), **check}

    def print_briefly(delivery: Delivery) -> None:
        for number, origin, outputs, results in delivery.samples:
            say(f"{str(origin) or number}  {presenter.in_brief(outputs, results)}")
        sys.stdout.flush()

    def as_csv(sample: Sample) -> str:
        # The first sample decides the columns, and a later file may be the first to have frames.
        later = {"file": None, "frame": None, "time": None} if series and sample.origin.file else {}
        place = {"sample": sample.number, **later, **sample.origin.place}
        return presenter.as_csv(table, place, sample.outputs, sample.results)

    suffix, table = suffix_of(output or ""), CsvTable()
    if output is None and not as_json:
        yield print_briefly
    elif output is None or output == STANDARD_OUTPUT or suffix == ".jsonl":
        with _json_sink(output, "sample") as write:
            yield lambda delivery: write(as_data(delivery))
    elif suffix == ".csv":
        with _saving(RecordsFile(output), output, "sample") as file:
            yield lambda delivery: file.extend(map(as_csv, delivery.samples))
    elif suffix in RAW_SUFFIXES:
        with _saving(RecordsFile(output), output, "sample") as file:
            yield lambda delivery: file.extend(
                raw_bytes(presenter.arrays(outputs)) for outputs in delivery.finished.outputs
            )
    else:
        with _saving(ArraysFile(output, presenter.names), output, "sample") as stacks:
            yield lambda delivery: stacks.extend(
                [*map(presenter.arrays, delivery.finished.outputs)]
            )


@contextmanager
def events_sink(presenter: Presenter, output: Path | None, as_json: bool) -> Iterator[Sink]:
    """Print or write the events that the samples make up."""
    events = Events()

    def add(delivery: Delivery) -> None:
        for _, origin, outputs, results in delivery.samples:
            write(events.add(origin, presenter.postprocessor.present(outputs, results)))

    with _event_writer(output, as_json) as write:
        try:
            yield add
        except (InputError, KeyboardInterrupt):
            if rest := events.finish():
                write(rest)
            raise
        write(events.finish())


@contextmanager
def drawing_sink(path: str) -> Iterator[Sink]:
    """Draw each sample's results on its picture, into a video or a folder."""
    from tflrun.io.write.pictures import PictureFolder
    from tflrun.postprocess.drawing import drawn

    def add(delivery: Delivery) -> None:
        for sample in delivery.samples:
            destination.add(drawn(sample.origin.picture, sample.results), sample.origin)

    if not path:
        raise InputError("--draw needs the name of a video or a folder")
    destination: PictureFolder | VideoFile
    if os.path.isdir(path) or not suffix_of(path):
        destination = PictureFolder(path)
    else:
        with needing_video():
            from tflrun.io.write.videos import VideoFile
        destination = VideoFile(path)
    with closing(destination):
        yield add


@contextmanager
def _event_writer(output: Path | None, as_json: bool) -> Iterator[Callable[[list[Event]], None]]:
    def as_data(event: Event) -> dict[str, Any]:
        return {key: value for key, value in asdict(event).items() if value or key != "file"}

    def print_lines(events: Sequence[Event]) -> None:
        for event in events:
            span = f"{event.start:8.3f} to {event.end:8.3f} s"
            name = f"{event.label or f'class {event.index}'} {event.score:.3f}"
            say("  ".join(filter(None, (event.file, span, name))))
        sys.stdout.flush()

    if output is None and not as_json:
        yield print_lines
    elif output and suffix_of(output) == ".csv":
        table, columns = CsvTable(), ("start", "end", "class", "label", "score", "file")
        with _saving(RecordsFile(output, table.lines(columns, ())), output, "event") as file:
            yield lambda events: file.extend(
                table.lines(columns, [asdict(event) | {"class": event.index}]) for event in events
            )
    else:
        with _json_sink(output, "event") as write:
            yield lambda events: write(map(as_data, events))


@contextmanager
def _json_sink(output: Path | None, noun: str) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Write values as lines of JSON, or with no `output` print them as one list."""
    opened = False

    def extend_list(values: Iterable[Any]) -> None:
        nonlocal opened
        for value in values:
            print(",\n" if opened else "[\n", to_json(value), sep="", end="")
            opened = True

    def lines(values: Iterable[Any]) -> Iterator[str]:
        return (f"{to_json(value)}\n" for value in values)

    if output is None:
        try:
            yield extend_list
            if not opened:
                print("[]")
        finally:
            if opened:
                print("\n]")
    elif output == STANDARD_OUTPUT:
        yield lambda values: print(*lines(values), sep="", end="", flush=True)
    else:
        with _saving(RecordsFile(output), output, noun) as file:
            yield lambda values: file.extend(lines(values))


_File = TypeVar("_File", RecordsFile, ArraysFile)


@contextmanager
def _saving(file: _File, path: Path, noun: str) -> Iterator[_File]:
    stopped_early = True
    try:
        yield file
        stopped_early = False
    finally:
        file.close(keep_empty=not stopped_early)
        if stopped_early and file.count:
            note(f"stopped early; {path} has the results of the first {counted(file.count, noun)}")
