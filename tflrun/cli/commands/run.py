"""The default command."""

from collections.abc import Sequence
from pathlib import Path

from tflrun.cli.checking import Expect, ToleranceOptions
from tflrun.cli.options import InputOptions, Json, ModelOptions, ModelPath, StreamOptions
from tflrun.cli.results import OutputOptions, Results
from tflrun.cli.terminal import emit_json, say
from tflrun.cli.waiting import working
from tflrun.devtools.expect import check_expected, read_expected
from tflrun.errors import InputError
from tflrun.io.fit.source import Source
from tflrun.io.write.files import ARRAY_SUFFIXES, check_destination, write_arrays
from tflrun.postprocess.findings import Findings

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
    expect: Expect = None,
    as_json: Json = False,
) -> int:
    """Run a model and show its outputs."""
    if limits != ToleranceOptions() and not expect:
        raise InputError("--rtol and --atol go with --expect")
    if stream.stream and expect:
        raise InputError("--expect checks one run: for many, use `tflrun record --stream`")
    if stream.stream:
        from tflrun.cli.stream import run_stream

        run_stream(path, inputs, shown, stream, options, as_json)
        return 0
    model = options.load(path)
    if shown.output:
        check_destination(shown.output, ARRAY_SUFFIXES, len(model.outputs))
    if shown.draw:
        check_destination(shown.draw, (".png", ".jpg", ".jpeg"))
    expected = read_expected(expect, model.outputs) if expect else {}
    results = Results(model, shown)
    arrays, sources = inputs.read(model)
    with working("Building kernels and running"):
        outputs = model.run(*arrays)
    named = dict(zip(outputs.keys(), results.arrays(outputs), strict=True))
    if shown.output:
        write_arrays(shown.output, named)
    check = check_expected(named, expected, options.precision, limits.rtol, limits.atol)
    findings = results.reader.read(outputs)
    if shown.draw:
        _draw(shown.draw, sources, findings)
    if as_json:
        data = results.as_data(outputs, findings, values=not shown.output)
        emit_json(data | {"expect": check} if expect else data)
    else:
        results.show(outputs, findings)
        for found in check.mismatches:
            say(f"Differs from {expect}: {found}", "red")
        if expect and check.passed:
            say(f"Matches {expect}: {', '.join(check.checked)}", "green")
    return 0 if check.passed else 1


def _draw(path: Path, sources: Sequence[Source], findings: Findings) -> None:
    from tflrun.io.fit.pictures import PictureSource
    from tflrun.postprocess.drawing import draw

    pictures = [source for source in sources if isinstance(source, PictureSource)]
    if not pictures:
        raise InputError("--draw needs a picture as the input, to draw over")
    draw(path, pictures[0].picture.first, findings)
