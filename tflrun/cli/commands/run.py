"""`tflrun run`, the default command. What only some options need is imported late."""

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
from tflrun.cli.terminal import emit_json, say
from tflrun.cli.waiting import working
from tflrun.errors import InputError
from tflrun.io.fit.source import Origin, origins_of
from tflrun.io.write.files import ARRAY_SUFFIXES, check_destination, write_arrays

EXAMPLES = """
tflrun model.tflite --input x.npy --output y.npy
tflrun model.tflite --input a=a.npy b=b.npy --json
tflrun model.tflite --input x.npy --expect y.npz
tflrun classifier.tflite --input cat.jpg --top 3
tflrun detector.tflite --input street.jpg --draw boxes.png
tflrun classifier.tflite --input photos/ --stream --output results.jsonl
"""


def command(
    path: ModelPath,
    inputs: InputOptions,
    shown: OutputOptions,
    stream: StreamOptions,
    options: ModelOptions,
    limits: ToleranceOptions,
    expect: Annotated[
        str | None, Option(metavar="FILE", help="Fail unless the outputs match this .npz or .npy.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Run a model and show its outputs."""
    if limits != ToleranceOptions() and not expect:
        raise InputError("--rtol and --atol go with --expect")
    if stream.stream and expect is not None:
        raise InputError("--expect checks one run: for many, use `tflrun record --stream`")
    if stream.stream:
        from tflrun.cli.stream import run_stream

        run_stream(path, inputs, shown, stream, options, as_json)
        return 0
    model = options.load(path)
    if shown.output is not None:
        check_destination(shown.output, ARRAY_SUFFIXES, len(model.outputs))
    if shown.draw is not None:
        check_destination(shown.draw, (".png", ".jpg", ".jpeg"))
    if expect is not None:
        from tflrun.devtools.expect import check_expected, read_expected

        expected = read_expected(expect, model.outputs)
    presenter = Presenter(model, shown, inputs.ports(model))
    arrays, sources = inputs.read(model, keep_pictures=bool(shown.draw))
    with working("Compiling and running"):
        outputs = model.run(*arrays)
    named = dict(zip(outputs.keys(), presenter.arrays(outputs), strict=True))
    if shown.output:
        write_arrays(shown.output, named)
    check = check_expected(named, expected, options.precision, *limits) if expect else None
    (origin,) = origins_of(sources) or [Origin()]
    results = presenter.postprocessor.process(outputs, origin.window)
    if shown.draw:
        from tflrun.io.write.pictures import write_picture
        from tflrun.postprocess.drawing import drawn

        write_picture(shown.draw, drawn(origin.picture, results))
    if as_json:
        data = presenter.as_data(outputs, results, values=not shown.output)
        emit_json(data | {"expect": check} if check else data)
    else:
        presenter.show(outputs, results)
        for found in check.mismatches if check else ():
            say(f"Differs from {expect}: {found}", "red")
        if check and check.passed:
            say(f"Matches {expect}: {', '.join(check.checked)}", "green")
    return 1 if check and not check.passed else 0
