"""`tflrun run`, the default command. What only some options need is imported late."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated

from tflrun.cli.options import (
    InputOptions,
    Json,
    ModelOptions,
    ModelPath,
    StreamOptions,
    ToleranceOptions,
)
from tflrun.cli.parameters import Option
from tflrun.cli.results import OutputOptions, Presenter
from tflrun.cli.terminal import emit_json
from tflrun.cli.waiting import working
from tflrun.errors import InputError
from tflrun.io.decode.files import RAW_SUFFIXES, VIDEO_SUFFIXES
from tflrun.io.fit.source import Origin, origins_of
from tflrun.io.write.files import (
    ARRAY_SUFFIXES,
    check_destination,
    raw_bytes,
    replacing,
    suffix_of,
    write_arrays,
)
from tflrun.ir.types import Array
from tflrun.process_settings import single_run

EXAMPLES = """
tflrun model.tflite --input x.npy --output y.npy
tflrun model.tflite --input a=a.npy b=b.npy --json
tflrun model.tflite --input x.npy --expect y.npz
tflrun classifier.tflite --input cat.jpg --top 3
tflrun detector.tflite --input street.jpg --draw boxes.png
tflrun classifier.tflite --input photos/ --stream --output results.csv
tflrun detector.tflite --input clip.mp4 --stream --draw boxes.mp4
tflrun yamnet.tflite --input recording.mp3 --stream --hop 0.25 --events
"""


def command(
    path: ModelPath,
    inputs: InputOptions,
    shown: OutputOptions,
    stream: StreamOptions,
    options: ModelOptions,
    limits: ToleranceOptions,
    expect: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]FILE", help="Fail unless the outputs match this .npz, .npy or raw file."
        ),
    ] = None,
    as_json: Json = False,
) -> int:
    """Run a model and show its outputs."""
    if limits != ToleranceOptions() and not expect:
        raise InputError("--rtol and --atol go with --expect")
    if not (inputs.given or inputs.random or options.signature):
        _refuse_language_model(path)
    if stream.stream:
        from tflrun.cli.stream import run_stream
        from tflrun.io.file_lists import starting_decoders

        with starting_decoders(inputs.files if shown.draw is None else ()):
            return run_stream(path, inputs, shown, stream, options, expect or (), limits, as_json)
    if inputs.hop is not None:
        raise InputError("--hop goes with --stream")
    model = options.load(path)
    inputs = inputs.without_carried(model)
    if shown.output is not None:
        suffixes = (*ARRAY_SUFFIXES, ".csv", *RAW_SUFFIXES)
        check_destination(shown.output, suffixes, len(model.outputs))
    if shown.draw is not None:
        _check_drawing(shown.draw)
    one_line = suffix_of(shown.output or "") == ".csv"
    presenter, checker = Presenter(model, shown, inputs.ports(model), one_line), None
    with ExitStack() as closing:
        if expect:
            from tflrun.cli.expectations import Checker

            checker = Checker(expect, presenter, options.precision, limits, False, closing)
        arrays, sources = inputs.read(model, keep_pictures=bool(shown.draw))
        with working("Compiling and running"), single_run():
            outputs = model.run(*arrays)
        check = checker.check(outputs) if checker else None
    (origin,) = origins_of(sources) or [Origin()]
    if shown.output and not one_line:
        _write_values(shown.output, presenter, outputs)
    results = presenter.postprocessor.process(outputs, origin.window)
    if shown.output and one_line:
        from tflrun.io.write.tables import CsvTable

        with replacing(shown.output) as file:
            file.write(presenter.as_csv(CsvTable(), {"sample": 0}, outputs, results).encode())
    if shown.draw:
        from tflrun.io.write.pictures import write_picture
        from tflrun.postprocess.drawing import drawn

        write_picture(shown.draw, drawn(origin.picture, results))
    if as_json:
        data = presenter.as_data(outputs, results, values=not shown.output)
        emit_json(data | {"expect": check} if check else data)
    else:
        presenter.show(outputs, results)
        if checker:
            checker.report()
    return 1 if check and not check.passed else 0


def _refuse_language_model(path: str) -> None:
    from tflrun.cli.bundles import is_language_model

    if is_language_model(path):
        raise InputError(
            "this is a language model. Add --prompt TEXT for an answer, or chat with "
            "`tflrun generate`. To run one signature, add --signature, --input or --random"
        )


def _check_drawing(path: str) -> None:
    if suffix_of(path) in VIDEO_SUFFIXES or os.path.isdir(path):
        raise InputError("to draw to a video or a folder, add --stream")
    check_destination(path, (".png", ".jpg", ".jpeg"))


def _write_values(path: str, presenter: Presenter, outputs: Sequence[Array]) -> None:
    arrays = presenter.arrays(outputs)
    if suffix_of(path) in RAW_SUFFIXES:
        with replacing(path) as file:
            file.write(raw_bytes(arrays))
    else:
        write_arrays(path, dict(zip(presenter.names, arrays, strict=True)))
