"""Writes a case folder."""

from pathlib import Path
from typing import Annotated

from tflrun.backends.table import REFERENCE
from tflrun.cli.options import InputOptions, Json, ModelOptions, ModelPath, ToleranceOptions
from tflrun.cli.parameters import Option
from tflrun.cli.steps import Force, StepOptions
from tflrun.cli.terminal import emit_json, say
from tflrun.cli.units import counted
from tflrun.cli.waiting import working
from tflrun.devtools.testing.cases import check_vacant, write_case
from tflrun.devtools.testing.record import record

EXAMPLES = """
tflrun record model.tflite --input cat.jpg --to cases/cat
tflrun record model.tflite --input dog.jpg --to cases/dog --share-model
tflrun record lstm.tflite --steps 5 --seed 1 --to cases/lstm
"""


def command(
    path: ModelPath,
    to: Annotated[Path, Option(metavar="DIR", help="The folder to write.", show_default=False)],
    inputs: InputOptions,
    steps: StepOptions,
    options: ModelOptions,
    limits: ToleranceOptions,
    share_model: Annotated[
        bool, Option("--share-model", help="Refer to MODEL, instead of copying it into the case.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Save a model, its inputs and its outputs as a case for `tflrun test`.

    Without --input, the inputs are random. Without --backend, the reference computes the outputs.
    """
    options.refuse_carry()
    if not force:
        check_vacant(to)
    model = options.load(path, backend=REFERENCE if options.backend == "auto" else options.backend)
    arrays = steps.arrays(model, inputs)
    with working("Running"):
        shared = Path(path) if share_model else None
        case = record(model, arrays, options.signature, limits.rtol, limits.atol, shared)
    write_case(to, case, overwrite=force)
    if as_json:
        emit_json({"case": to, "steps": len(arrays), "tolerances": case.tolerances, **case.facts})
    else:
        source = "the given inputs" if inputs.files else f"random inputs (seed {inputs.seed})"
        say(f"Recorded {to}: {counted(len(arrays), 'step')} on {source}")
