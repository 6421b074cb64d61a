"""`--stream`: connects the samples, the runner and the destination of the results."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from pathlib import Path

from tflrun.cli.options import InputOptions, ModelOptions, StreamOptions
from tflrun.cli.results import OutputOptions, Presenter
from tflrun.cli.terminal import emit_json, say, to_json
from tflrun.cli.units import counted, duration
from tflrun.errors import InputError
from tflrun.io.fit.source import Origin
from tflrun.io.samples import Block, open_samples
from tflrun.io.write.files import ARRAY_SUFFIXES, check_destination
from tflrun.io.write.streams import ArraysFile, LinesFile
from tflrun.log import note
from tflrun.model import Model, introspect
from tflrun.streaming import batches as streaming
from tflrun.streaming.batches import Deliver, Finished
from tflrun.streaming.threads import reading_ahead, writing_behind

_STANDARD_OUTPUT = Path("-")


def run_stream(
    path: str,
    inputs: InputOptions,
    shown: OutputOptions,
    stream: StreamOptions,
    options: ModelOptions,
    as_json: bool,
) -> None:
    output = None if shown.output is None else Path(shown.output)
    if inputs.random or shown.draw is not None:
        raise InputError("--random and --draw are for one run, not for --stream")
    if as_json and output == _STANDARD_OUTPUT:
        raise InputError("choose --json for one JSON value, or --output - for JSON lines")
    # With a cluster, the model here only describes the inputs and outputs.
    local = ModelOptions("reference", signature=options.signature, plugin=options.plugin)
    model = (local if stream.cluster else options).load(path)
    if output and output != _STANDARD_OUTPUT:
        check_destination(output, (*ARRAY_SUFFIXES, ".jsonl"), len(model.outputs))
    batch = streaming.allowed_batch(model, stream.batch)
    run = _engine(model, stream._replace(batch=batch), options)
    # The brief form is one line for each sample, so it shows only the best class.
    brief = not (as_json or output)
    presenter = Presenter(model, shown, inputs.ports(model), default_top=1 if brief else 5)
    written = 0

    def write(finished: Finished) -> None:
        nonlocal written
        sink(finished)
        written += len(finished.outputs)
        advance(len(finished.outputs))

    start = time.perf_counter()
    with ExitStack() as stack:
        samples = open_samples(inputs.targets(model), inputs.files or (), batch, stack)
        sink = stack.enter_context(_sink(model, presenter, output, as_json))
        to_terminal = output in (None, _STANDARD_OUTPUT) and sys.stdout.isatty()
        advance = stack.enter_context(_progress(Path(path).name, samples.total, to_terminal))
        bursts = stack.enter_context(reading_ahead(samples.blocks))
        run(bursts, stack.enter_context(writing_behind(write)))
    seconds = time.perf_counter() - start
    if as_json and output:
        emit_json({"samples": written, "seconds": seconds, "output": output})
    note(f"{counted(written, 'sample')} in {duration(seconds * 1000)}")


def _engine(
    model: Model, stream: StreamOptions, options: ModelOptions
) -> Callable[[Iterable[Iterable[Block]], Deliver], None]:
    if stream.cluster is None:
        runner = streaming.Runner(model, stream.batch, stream.reset_each)

        def run_locally(bursts: Iterable[Iterable[Block]], deliver: Deliver) -> None:
            for blocks in bursts:
                runner.run(blocks, deliver)

        return run_locally
    if streaming.keeps_state(model) and not stream.reset_each:
        raise InputError(
            "the model may keep state from sample to sample, which workers cannot share:"
            " leave out --cluster, or add --reset-each"
        )
    try:
        from tflrun.streaming.cluster import Job, run_on_cluster
    except ImportError as error:
        raise InputError("--cluster needs Dask: pip install 'tflrun[cluster]'") from error
    content, address = bytes(introspect(model).content), stream.cluster
    job = Job(content, options.keywords, options.plugin or (), stream.batch, stream.reset_each)

    def run_remotely(bursts: Iterable[Iterable[Block]], deliver: Deliver) -> None:
        run_on_cluster(address, job, chain.from_iterable(bursts), deliver)

    return run_remotely


@contextmanager
def _sink(
    model: Model, presenter: Presenter, output: Path | None, as_json: bool
) -> Iterator[Deliver]:
    """Yield the function that writes results. What it has written stays if the stream fails."""

    def records(finished: Finished) -> Iterator[str]:
        for offset, outputs in enumerate(finished.outputs):
            origin = finished.origins[offset] if finished.origins else Origin()
            data = presenter.as_data(
                outputs, presenter.postprocessor.process(outputs, origin.window)
            )
            yield to_json({"sample": finished.start + offset, **origin.place, **data})

    def print_briefly(finished: Finished) -> None:
        for offset, outputs in enumerate(finished.outputs):
            origin = finished.origins[offset] if finished.origins else Origin()
            results = presenter.postprocessor.process(outputs, origin.window)
            say(f"{str(origin) or finished.start + offset}  {presenter.in_brief(outputs, results)}")
        sys.stdout.flush()

    if output is None:
        with _json_list(records) if as_json else nullcontext(print_briefly) as sink:
            yield sink
    elif output == _STANDARD_OUTPUT:
        yield lambda finished: print(*records(finished), sep="\n", flush=True)
    elif output.suffix.lower() == ".jsonl":
        with _saving(lines := LinesFile(output), output):
            yield lambda finished: lines.extend(records(finished))
    else:
        with _saving(stacks := ArraysFile(output, [port.name for port in model.outputs]), output):
            yield lambda finished: stacks.extend(list(map(presenter.arrays, finished.outputs)))


@contextmanager
def _saving(file: LinesFile | ArraysFile, path: Path) -> Iterator[None]:
    stopped_early = True
    try:
        yield
        stopped_early = False
    finally:
        file.close()
        if stopped_early and file.count:
            kept = counted(file.count, "sample")
            note(f"stopped early; {path} has the results of the first {kept}")


@contextmanager
def _json_list(records: Callable[[Finished], Iterator[str]]) -> Iterator[Deliver]:
    opened = False

    def extend(finished: Finished) -> None:
        nonlocal opened
        print(",\n" if opened else "[\n", ",\n".join(records(finished)), sep="", end="")
        opened = True

    try:
        yield extend
    finally:
        if opened:
            print("\n]")


@contextmanager
def _progress(name: str, total: int | None, hidden: bool) -> Iterator[Callable[[int], None]]:
    if hidden or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tflrun.cli.progress import bar

    with bar(name, total) as advance:
        yield advance
