"""Shows what `eval` found, and writes its details."""

from collections import Counter
from collections.abc import Sequence

from tflrun.cli.terminal import paragraph, say, table, to_json
from tflrun.cli.units import counted
from tflrun.devtools.evaluation.classification import ClassifierAccuracy, Prediction
from tflrun.devtools.evaluation.evaluate import Evaluation
from tflrun.io.write.files import replacing, suffix_of

_SHOWN = 5  # rows of each list, without --long


def show_evaluation(evaluation: Evaluation, long: bool) -> None:
    models, most = evaluation.models, None if long else _SHOWN
    classifiers = [each for each in models if isinstance(each, ClassifierAccuracy)]
    # Columns are headed by each model's number, since paths are long.
    numbers = [f"#{number}" for number in range(1, len(models) + 1)] if models[1:] else []
    classes = len(models[0].classes)
    samples = counted(evaluation.samples, "sample" if classifiers else "picture")
    say(f"{samples}, {classes:,} {'class' if classes == 1 else 'classes'}", "bold")
    _show_models(evaluation, numbers)
    accuracies = [{found.label: found.accuracy for found in each.classes} for each in models]
    sizes = {found.label: found.samples for found in models[0].classes}
    worst = sorted(sizes, key=lambda label: min(each.get(label, 1) for each in accuracies))
    rows = [(sizes[c], *(_percent(each.get(c)) for each in accuracies), c) for c in worst]
    header = (
        ("samples", *(numbers or ["top-1"])) if classifiers else ("boxes", *(numbers or ["AP"]))
    )
    _show_list("Worst classes", rows, (*header, "class"), len(header), most)
    if classifiers:
        _show_confusions(classifiers, numbers, most)
    if numbers:
        _show_disagreements(evaluation, numbers, most)


def write_details(path: str, evaluation: Evaluation) -> None:
    details = evaluation.details()
    if suffix_of(path) == ".json":
        text = to_json(details) + "\n"
    else:
        from tflrun.io.write.tables import CsvTable

        count, place = len(evaluation.models), "file" if details[0].file else "sample"
        titles = [f"predicted {n}" for n in range(1, count + 1)] if count > 1 else ["predicted"]
        columns = [place, "label", *titles]
        rows = ((each.file or each.sample, each.label, *each.predicted) for each in details)
        text = CsvTable().lines(columns, (dict(zip(columns, row, strict=True)) for row in rows))
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _show_models(evaluation: Evaluation, numbers: Sequence[str]) -> None:
    rows = []
    for at, each in enumerate(evaluation.models):
        if isinstance(each, ClassifierAccuracy):
            figures = {"top-1": each.accuracy, "top-5": each.top5_accuracy}
            if len(each.classes) <= 5 and each.top5_accuracy == 1 and not numbers:
                del figures["top-5"]  # with so few classes it says nothing
        else:
            figures = {"mAP": each.accuracy, "mAP50": each.map50, "mAP75": each.map75}
        name = " ".join([*numbers[at : at + 1], each.model])
        rows.append((*(_percent(figure, 2) for figure in figures.values()), name))
    table(rows, (*figures, "model"), range(len(figures)), indent=2, summary=True)


def _show_confusions(
    models: Sequence[ClassifierAccuracy], numbers: Sequence[str], most: int | None
) -> None:
    tallies = [
        Counter({(c.label, wrong): n for c in each.classes for wrong, n in c.confusions})
        for each in models
    ]
    pairs = sum(tallies, Counter[tuple[str, str]]()).most_common()
    rows = [(*(tally[pair] for tally in tallies), *pair) for pair, _ in pairs]
    header = (*(numbers or ["samples"]), "class", "taken for")
    _show_list("Most frequent confusions", rows, header, len(models), most)


def _show_disagreements(evaluation: Evaluation, numbers: Sequence[str], most: int | None) -> None:
    rows, header = list[Sequence[object]](), tuple[str, ...]()
    for each in evaluation.disagreements:
        if isinstance(each, Prediction):
            header = "label", *numbers, "file" if each.file else "sample"
            rows.append((each.label, *each.predicted, each.file or each.sample))
        else:
            header = *numbers, "file"
            rows.append((*map(_objects, each.predicted), each.file))
    agreed = f"{evaluation.samples - len(rows):,} of {evaluation.samples:,}"
    title = f"The models agree on {agreed} ({_percent(evaluation.agreement, 2)})"
    if rows:
        _show_list(f"{title}, but not on", rows, header, 0, most)
    else:
        say()
        paragraph(title, "bold")


def _show_list(
    title: str,
    rows: Sequence[Sequence[object]],
    header: Sequence[str],
    right: int,
    most: int | None,
) -> None:
    """Print the first rows of a table. Its first `right` columns are numbers."""
    if rows:
        say()
        paragraph(title, "bold")
        table(rows[:most], header, range(right), indent=2, summary=True)
        if most and rows[most:]:
            say(f"  and {len(rows) - most:,} more, which --long lists", "dim")


def _objects(names: Sequence[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).items()) or "nothing"


def _percent(fraction: float | None, digits: int = 1) -> str:
    return "" if fraction is None else f"{fraction:.{digits}%}"
