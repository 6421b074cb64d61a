"""`--stream`: connects the samples, the runner and the destination of the results."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from tflrun.cli.options import InputOptions, ModelOptions, StreamOptions, ToleranceOptions
from tflrun.cli.results import OutputOptions, Presenter
from tflrun.cli.sinks import (
    STANDARD_OUTPUT,
    Delivery,
    Sink,
    drawing_sink,
    events_sink,
    results_sink,
)
from tflrun.cli.terminal import emit_json
from tflrun.cli.units import counted, duration
from tflrun.cli.waiting import counting
from tflrun.errors import InputError
from tflrun.io.binding import parse_arguments
from tflrun.io.blocks import Block
from tflrun.io.decode.files import RAW_SUFFIXES
from tflrun.io.samples import open_samples
from tflrun.io.write.files import ARRAY_SUFFIXES, check_destination, suffix_of
from tflrun.log import note
from tflrun.model import Model, introspect
from tflrun.streaming import batches as streaming
from tflrun.streaming.batches import Deliver, Finished
from tflrun.streaming.pixels import prefers_pixels, taking_pixels
from tflrun.streaming.threads import reading_ahead, writing_behind


def run_stream(
    path: str,
    inputs: InputOptions,
    shown: OutputOptions,
    stream: StreamOptions,
    options: ModelOptions,
    expect: Sequence[str],
    limits: ToleranceOptions,
    as_json: bool,
) -> int:
    output = None if shown.output is None else Path(shown.output)
    _check_options(inputs, shown, output, as_json)
    # With a cluster, the model here only describes the inputs and outputs.
    local = ModelOptions(
        "reference", signature=options.signature, carry=options.carry, plugin=options.plugin
    )
    model = (local if stream.cluster else options).load(path)
    inputs = inputs.without_carried(model)
    if stream.reset_each and introspect(model).state:
        raise InputError("--reset-each would zero the carried input that is given")
    if output and output != STANDARD_OUTPUT:
        arrays = () if stream.events else (*ARRAY_SUFFIXES, *RAW_SUFFIXES)
        check_destination(output, (*arrays, ".jsonl", ".csv"), len(model.outputs))
    batch = streaming.allowed_batch(model, stream.batch)
    targets = inputs.targets(model, keep_pictures=shown.draw is not None)
    one_line = suffix_of(output) == ".csv" if output else not as_json
    presenter = Presenter(model, shown, [target.port for target in targets], one_line)
    written, checker, sinks = 0, None, list[Sink]()

    def write(finished: Finished) -> None:
        nonlocal written
        checks = list(map(checker.check, finished.outputs)) if checker else ()
        delivery = Delivery(finished, presenter, checks)
        for sink in sinks:
            sink(delivery)
        written += len(finished.outputs)
        advance(len(finished.outputs))

    start = time.perf_counter()
    with ExitStack() as stack:
        reading = stack.enter_context(ExitStack())
        if expect:
            from tflrun.cli.expectations import Checker

            checker = Checker(expect, presenter, options.precision, limits, True, reading)
        as_pixels = prefers_pixels(model, targets)
        samples = open_samples(targets, inputs.files, batch, reading, as_pixels)
        running = taking_pixels(model, targets[0]) if samples.are_pixels else model
        run = _engine(running, stream._replace(batch=batch), options)
        if shown.draw is not None:
            sinks.append(stack.enter_context(drawing_sink(shown.draw)))
        if stream.events:
            sinks.append(stack.enter_context(events_sink(presenter, output, as_json)))
        else:
            series = samples.total is None
            sinks.append(stack.enter_context(results_sink(presenter, output, as_json, series)))
        stack.callback(reading.close)  # before the sinks: Windows cannot replace an open file
        to_terminal = output in (None, STANDARD_OUTPUT) and sys.stdout.isatty()
        advance = stack.enter_context(counting(Path(path).name, samples.total, hidden=to_terminal))
        with reading_ahead(samples.blocks) as bursts, writing_behind(write) as deliver:
            run(bursts, deliver)
        verdict = {"expect": checker.finish()} if checker else {}
    seconds = time.perf_counter() - start
    if as_json and output:
        emit_json({"samples": written, "seconds": seconds, "output": output, **verdict})
    note(f"{counted(written, 'sample')} in {duration(seconds * 1000)}")
    if checker:
        checker.report(aside=as_json or output == STANDARD_OUTPUT)
    return 1 if checker and not checker.passed else 0


def _engine(
    model: Model, stream: StreamOptions, options: ModelOptions
) -> Callable[[Iterable[Iterable[Block]], Deliver], None]:
    if stream.cluster is None:
        runner = streaming.Runner(model, stream.batch, stream.reset_each)

        def run_locally(bursts: Iterable[Iterable[Block]], deliver: Deliver) -> None:
            for blocks in bursts:
                runner.run(blocks, deliver)

        return run_locally
    if introspect(model).interface.keeps_state and not stream.reset_each:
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


def _check_options(
    inputs: InputOptions, shown: OutputOptions, output: Path | None, as_json: bool
) -> None:
    if inputs.random:
        raise InputError("--random is for one run, not for --stream")
    if as_json and output == STANDARD_OUTPUT:
        raise InputError("choose --json for one JSON value, or --output - for JSON lines")
    for path in filter(None, (shown.draw, shown.output)):
        given = (file.path for file in parse_arguments(inputs.files) if os.path.exists(file.path))
        overwrites = os.path.exists(path) and any(os.path.samefile(path, file) for file in given)
        if overwrites and suffix_of(path) not in ARRAY_SUFFIXES:
            raise InputError(f"{path} is an input: write the results somewhere else")
