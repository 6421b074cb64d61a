"""Compares a backend with the reference, or one model with another."""

from functools import partial
from pathlib import Path
from typing import Annotated

from tflrun.backends.table import REFERENCE
from tflrun.cli.comparisons import show_backend_comparison, show_model_comparison
from tflrun.cli.options import InputOptions, Json, ModelOptions, ModelPath, ToleranceOptions
from tflrun.cli.parameters import Argument, Option
from tflrun.cli.steps import Force, StepOptions
from tflrun.cli.terminal import complain, emit_json
from tflrun.cli.waiting import working
from tflrun.devtools.comparing.backends import compare_with_reference
from tflrun.devtools.comparing.dump import chosen_tensors, dumped
from tflrun.devtools.comparing.models import compare_models, shared_random_inputs
from tflrun.devtools.comparing.watch import Watcher
from tflrun.devtools.testing.cases import check_vacant, write_case
from tflrun.errors import InputError
from tflrun.io.write.files import ARRAY_SUFFIXES, check_destination, write_arrays

EXAMPLES = """
tflrun compare model.tflite --backend acl_cl --input x.npy --repro bug
tflrun compare float.tflite int8.tflite --input cat.jpg
tflrun compare model.tflite --dump layers.npz --tensor '*/Relu' --tensor 42
"""


def command(
    path: ModelPath,
    inputs: InputOptions,
    steps: StepOptions,
    options: ModelOptions,
    limits: ToleranceOptions,
    other: Annotated[
        Path | None, Argument(metavar="[OTHER]", help="A quantized or re-exported MODEL.")
    ] = None,
    repro: Annotated[
        Path | None, Option(metavar="DIR", help="Save the smallest failing piece as a case.")
    ] = None,
    force: Force = False,
    dump: Annotated[
        Path | None, Option(metavar="FILE", help="Save MODEL's intermediate tensors as .npz.")
    ] = None,
    tensor: Annotated[
        list[str] | None, Option(metavar="NAME|GLOB|INDEX", help="Dump only these tensors.")
    ] = None,
    min_snr: Annotated[
        float | None,
        Option(metavar="DB", help="Fail if an output's signal-to-noise ratio is lower."),
    ] = None,
    as_json: Json = False,
) -> int:
    """Find the first wrong operator on a backend, or the layer where two models diverge.

    Without --input, the inputs are random.
    """
    if tensor and not dump:
        raise InputError("--tensor chooses what --dump FILE saves: give that too")
    if repro and other:
        raise InputError("--repro isolates a backend's fault, so it takes only one model")
    if min_snr is not None and not other:
        raise InputError("--min-snr is for two models")
    if repro and not force:
        check_vacant(repro)
    if other and options.backend == "auto":
        options = options._replace(backend=REFERENCE)
    model, second = options.load(path), options.load(other) if other else None
    watcher = Watcher.of(model, limits.rtol, limits.atol)
    wanted = chosen_tensors(watcher, tensor or ())
    if dump:
        check_destination(dump, ARRAY_SUFFIXES, len(wanted))
    draw = partial(shared_random_inputs, inputs.ports(model), second) if second else None
    arrays = steps.arrays(model, inputs, draw)
    if model.inputs and not inputs.files and not inputs.random:
        complain(f"no --input, so the inputs are random (seed {inputs.seed})", "note")
    if second:
        with working("Comparing"):
            pairs = compare_models(model, second, arrays, watcher, min_snr)
        passed = pairs.passed
        (emit_json if as_json else show_model_comparison)(pairs)
    else:
        with working("Comparing"):
            comparison, piece = compare_with_reference(model, arrays, watcher)
        passed = comparison.passed
        (emit_json if as_json else show_backend_comparison)(comparison)
        if repro and piece:
            write_case(repro, piece, overwrite=force)
            complain(f"the piece is saved as a case in {repro}", "note")
    if dump:
        write_arrays(dump, dumped(watcher, wanted))
    return 0 if passed else 1
