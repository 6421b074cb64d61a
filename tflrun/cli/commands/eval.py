"""Measures models' accuracy on labelled data, side by side."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

from tflrun.cli.evaluations import show_evaluation, write_details
from tflrun.cli.options import InputOptions, Json, ModelOptions
from tflrun.cli.parameters import Argument, Option
from tflrun.cli.results import Head, Iou
from tflrun.cli.terminal import emit_json, paragraph
from tflrun.cli.waiting import counting
from tflrun.devtools.evaluation.evaluate import Evaluation, Settings, evaluate, is_coco, read_data
from tflrun.devtools.evaluation.feeding import Entrant
from tflrun.devtools.evaluation.names import Matching
from tflrun.errors import InputError
from tflrun.io.decode.reading import naming_errors
from tflrun.io.file_lists import starting_decoders
from tflrun.io.write.files import check_destination
from tflrun.log import note
from tflrun.postprocess.postprocessor import Postprocessor

EXAMPLES = """
tflrun eval classifier.tflite --data photos/ --min-accuracy 0.9
tflrun eval float.tflite int8.tflite --data test.csv --mean 0 --std 255 --max-drop 0.01
tflrun eval keywords.tflite --data test.npz --json
tflrun eval detector.tflite --data instances_val.json --root val/
"""
WITHOUT = ("given", "text", "random", "seed")


class ClassOptions(NamedTuple):
    """Classes, boxes and masks."""

    labels: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The class names: one file for all models, or one for each."),
    ] = None
    label_offset: Annotated[
        int | None, Option(metavar="N", help="Add N to labels that are numbers, to get the class.")
    ] = None
    skip_unmatched: Annotated[
        bool, Option("--skip-unmatched", help="Leave out the labels that match no class.")
    ] = False
    scores: Annotated[
        str | None, Option(metavar="NAME|INDEX", help="The output that holds the scores.")
    ] = None
    threshold: Annotated[
        float | None,
        Option(
            metavar="SCORE",
            help="A detector's lowest score to keep (0.001), or the single score above which the"
            " class is 1 (0.5).",
        ),
    ] = None
    iou: Iou = None
    head: Head = None


class Gates(NamedTuple):
    """Gates. The status is 1 if one fails."""

    min_accuracy: Annotated[
        float | None, Option(metavar="0..1", help="Fail if a model's top-1 or mAP is lower.")
    ] = None
    max_drop: Annotated[
        float | None, Option(metavar="0..1", help="Fail if a model is further below the first.")
    ] = None

    def check(self) -> None:
        for flag, value in (("--min-accuracy", self.min_accuracy), ("--max-drop", self.max_drop)):
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{flag} is a fraction from 0 to 1, not {value:g}")

    def failures(self, evaluation: Evaluation) -> list[str]:
        failures = []
        for each in evaluation.models:
            if self.min_accuracy is not None and each.accuracy < self.min_accuracy:
                limit = f"--min-accuracy {self.min_accuracy:g}"
                failures.append(f"{each.model} has {each.accuracy:.6g}, below {limit}")
            drop = round(evaluation.models[0].accuracy - each.accuracy, 12)  # 0.87 - 0.86 > 0.01
            if self.max_drop is not None and drop > self.max_drop:
                limit = f"--max-drop {self.max_drop:g}"
                failures.append(f"{each.model} is {drop:.6g} below the first model, over {limit}")
        return failures


def command(
    paths: Annotated[
        list[str], Argument(metavar="MODEL...", help="One model, or several.", show_default=False)
    ],
    data: Annotated[
        str,
        Option(
            metavar="PATH",
            help="A folder with a folder for each class, a .csv of files and labels, an .npz of x"
            " and y, or COCO's .json.",
            show_default=False,
        ),
    ],
    gates: Gates,
    classes: ClassOptions,
    inputs: InputOptions,
    options: ModelOptions,
    root: Annotated[
        str | None, Option(metavar="DIR", help="The folder of the files that --data names.")
    ] = None,
    batch: Annotated[
        int, Option(min=1, metavar="N", help="Run N samples at once, if the model allows.")
    ] = 1,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write each sample's predictions as .csv, or a detector's as COCO's .json.",
        ),
    ] = None,
    long: Annotated[
        bool, Option("--long", help="List every class, confusion and disagreement.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Measure the accuracy of classifiers or detectors on labelled data, side by side."""
    if gates.max_drop is not None and len(paths) == 1:
        raise InputError("--max-drop is for several models")
    if output is not None:
        _check_output(output, data, paths, classes.labels or ())
    labelled = read_data(data, root)
    matching = Matching(classes.label_offset, classes.skip_unmatched)
    settings = Settings(matching, batch, classes.scores, classes.threshold, classes.iou)
    progress = partial(counting, "Evaluating")
    with starting_decoders(labelled.files):
        entrants = _entrants(paths, inputs, options)
        evaluation = evaluate(entrants, _decoders(entrants, classes), labelled, settings, progress)
    failures = gates.failures(evaluation)
    if as_json:
        found: dict[str, object] = {"samples": evaluation.samples, "models": evaluation.models}
        if paths[1:]:
            found |= {"agreement": evaluation.agreement, "disagreements": evaluation.disagreements}
        emit_json(found | {"passed": not failures, "failures": failures})
    else:
        show_evaluation(evaluation, long)
        for failure in failures:
            paragraph(f"Failed: {failure}", "red")
        if gates != Gates() and not failures:
            paragraph("Passed", "green")
    if output is not None:
        write_details(output, evaluation)
    return 1 if failures else 0


def _check_output(output: str, data: str, paths: Sequence[str], labels: Sequence[str]) -> None:
    if is_coco(data) and paths[1:]:
        raise InputError(
            "COCO's format holds one detector's results: with --output, give one model"
        )
    check_destination(output, [".json" if is_coco(data) else ".csv"])
    given = filter(os.path.exists, (data, *labels))
    if os.path.exists(output) and any(os.path.samefile(output, path) for path in given):
        raise InputError(f"{output} is an input: write the results somewhere else")


def _entrants(paths: Sequence[str], inputs: InputOptions, options: ModelOptions) -> list[Entrant]:
    """Load the models. Beside a float one, one that takes raw bytes ignores --mean and --std."""
    models, plain = [options.load(path) for path in paths], inputs._replace(mean=None, std=None)
    entrants = [Entrant(p, m, plain.targets(m)) for p, m in zip(paths, models, strict=True)]
    if inputs == plain:
        return entrants
    takes_reals = [any(target.holds_reals for target in each.targets) for each in entrants]
    for at, entrant in enumerate(entrants):
        if takes_reals[at] or not any(takes_reals):
            entrants[at] = entrant._replace(targets=inputs.targets(entrant.model))
        else:
            note(f"--mean and --std do not apply to {entrant.name}: it takes plain integers")
    return entrants


def _decoders(entrants: Sequence[Entrant], classes: ClassOptions) -> list[Postprocessor]:
    files = classes.labels or []
    if len(files) not in (0, 1, len(entrants)):
        raise InputError("give --labels once, or once for each model")
    decoders = []
    for at, (name, model, targets) in enumerate(entrants):
        labels = None
        if files:
            from tflrun.postprocess.labels import read_labels

            labels = read_labels(files[at % len(files)])
        ports = [target.port for target in targets]
        with naming_errors(name):
            # The threshold of 0 keeps the model's own from applying.
            decoder = Postprocessor(
                model, labels, None, 0, head=classes.head, iou=classes.iou, inputs=ports
            )
        decoders.append(decoder)
    return decoders
