"""Compares a backend or a dump with the reference, or one model with another."""

from functools import partial
from pathlib import Path
from typing import Annotated

from tflrun.backends.table import REFERENCE
from tflrun.cli.comparisons import (
    show_backend_comparison,
    show_dump_comparison,
    show_model_comparison,
)
from tflrun.cli.options import InputOptions, Json, ModelOptions, ModelPath, ToleranceOptions
from tflrun.cli.parameters import Argument, Option
from tflrun.cli.steps import Force, StepOptions
from tflrun.cli.terminal import complain, emit_json
from tflrun.cli.waiting import working
from tflrun.devtools.comparing.against import compare_with_dump, dumped_inputs
from tflrun.devtools.comparing.backends import Comparison, compare_with_reference
from tflrun.devtools.comparing.dump import chosen_tensors, dumped
from tflrun.devtools.comparing.foreign import read_dump
from tflrun.devtools.comparing.matching import Layers
from tflrun.devtools.comparing.models import compare_models, shared_random_inputs
from tflrun.devtools.comparing.watch import Watcher
from tflrun.devtools.testing.cases import check_vacant, write_case
from tflrun.errors import InputError
from tflrun.io.write.files import ARRAY_SUFFIXES, check_destination, write_arrays
from tflrun.model import Model, introspect

EXAMPLES = """
tflrun compare model.tflite --backend acl_cl --input x.npy --repro bug
tflrun compare model.tflite --input x.npy --against board_dump/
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
    against: Annotated[
        Path | None,
        Option(metavar="PATH", help="Check tensors dumped elsewhere: an .npz, or a folder."),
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
    """Find the first wrong operator on a backend or a device, or where two models diverge.

    Without --input, the inputs are random.
    """
    if tensor and not dump:
        raise InputError("--tensor chooses what --dump FILE saves: give that too")
    if repro and other:
        raise InputError("--repro isolates a backend's fault, so it takes only one model")
    if min_snr is not None and not other:
        raise InputError("--min-snr is for two models")
    if against and (other or repro or dump):
        raise InputError("--against takes one model, and neither --repro nor --dump")
    if against:
        model = options.load(path, backend=REFERENCE, op_backends={}, strict=False)
        comparison = _against(model, against, inputs, steps, limits)
        (emit_json if as_json else show_dump_comparison)(comparison)
        return 0 if comparison.passed else 1
    if repro and not force:
        check_vacant(repro)
    model, second = options.load(path), options.load(other) if other else None
    graph = introspect(model).graph
    wanted = chosen_tensors(graph, tensor or ())
    if dump:
        check_destination(dump, ARRAY_SUFFIXES, len(wanted))
    draw = partial(shared_random_inputs, inputs.ports(model), second) if second else None
    arrays = steps.each(model, inputs, draw)
    if model.inputs and not (inputs.files or inputs.random or steps.stream):
        complain(f"no --input, so the inputs are random (seed {inputs.seed})", "note")
    if second:
        with working("Comparing"):
            ours, theirs = Layers(model), Layers(second)
            pairs = compare_models(ours, theirs, arrays, limits.rtol, limits.atol, min_snr)
        passed, values = pairs.passed, ours.values
        (emit_json if as_json else show_model_comparison)(pairs)
    else:
        watcher = Watcher.of(model, limits.rtol, limits.atol)
        with working("Comparing"):
            comparison, piece = compare_with_reference(model, list(arrays), watcher)
        passed, values = comparison.passed, watcher.latest
        (emit_json if as_json else show_backend_comparison)(comparison)
        if repro and piece:
            write_case(repro, piece, overwrite=force)
            complain(f"the piece is saved as a case in {repro}", "note")
    if dump:
        write_arrays(dump, dumped(graph, values, wanted))
    return 0 if passed else 1


def _against(
    model: Model, path: Path, inputs: InputOptions, steps: StepOptions, limits: ToleranceOptions
) -> Comparison:
    """Check a dump, made after one step unless more are asked for. It may hold the inputs too."""
    tensors = read_dump(path, model, inputs.layout.lower())
    if inputs.files or inputs.random or steps.stream:
        arrays = (steps if any(steps) else StepOptions(steps=1)).arrays(model, inputs)
    else:
        arrays = [dumped_inputs(model, tensors, inputs.ports(model))] * (steps.steps or 1)
    with working("Comparing"):
        return compare_with_dump(model, arrays, tensors, limits.rtol, limits.atol)
