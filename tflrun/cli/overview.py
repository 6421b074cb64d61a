"""Prints `inspect`'s report: a summary that fits a screen and, on request, the long tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tflrun.cli.results import quantization_text
from tflrun.cli.terminal import paragraph, say, table
from tflrun.cli.units import amount, counted
from tflrun.devtools.inspection import Operator, PlannedStep, place, shape_text
from tflrun.io.metadata import metadata_of
from tflrun.loader.metadata import TensorMetadata
from tflrun.model import Model
from tflrun.runtime.ports import Port

_LONGEST_NAME = 48
_MOST_PORTS = 12  # in the summary; a decoder has two inputs and two outputs for each layer


def show_model(model: Model, report: dict[str, Any], long: bool) -> None:
    metadata, most = metadata_of(model), None if long else _MOST_PORTS
    _show_identity(report)
    _show_ports("Inputs", model.inputs, metadata.inputs, most)
    _show_ports("Outputs", model.outputs, metadata.outputs, most)
    _show_signatures(report["signatures"], most)
    _show_operators(report["operators"], long)
    _show_footprint(report)
    _show_plan(report["plan"], report["devices"], long)


def _heading(text: str) -> None:
    say()
    paragraph(text, "bold")


def _show_identity(report: dict[str, Any]) -> None:
    paragraph(report["model"], "bold")
    size = amount(report["bytes"], "B"), counted(len(report["operators"]), "operator")
    rows = [
        ("size", f"{', '.join(size)}, {amount(report['parameters'])} parameters"),
        ("work", f"{amount(report['macs'])} multiply-adds, {amount(report['flops'], 'FLOP')}"),
        ("written by", report["description"]),
        *report["metadata"].items(),
        ("attached", ", ".join(report["attached_files"])),
    ]
    table([row for row in rows if row[1]], indent=2, summary=True)


def _show_ports(
    title: str, ports: Sequence[Port], metadata: Sequence[TensorMetadata], most: int | None
) -> None:
    def facts(port: Port, about: TensorMetadata) -> str:
        mean, std = (",".join(f"{n:g}" for n in numbers) for numbers in (about.mean, about.std))
        known = [
            port.tensor_name not in ("", port.name) and f"tensor {port.tensor_name}",
            quantization_text(port),
            about.name not in ("", port.name) and about.name,
            (mean or std) and f"mean {mean}, std {std}",
            about.sample_rate and f"{about.sample_rate} Hz",
            about.label_file and f"labels in {about.label_file}",
        ]
        return "; ".join(map(str, filter(None, known)))

    _heading(title)
    pairs = enumerate(zip(ports[:most], metadata, strict=False))
    rows = [(i, port.name, port, facts(port, about)) for i, (port, about) in pairs]
    table(rows, right=[0], indent=2, summary=True)
    if len(rows) < len(ports):
        say(f"  and {len(ports) - len(rows):,} more, which --long lists", "dim")


def _show_signatures(signatures: Sequence[dict[str, Any]], most: int | None) -> None:
    def listed(names: Sequence[str], noun: str) -> str:
        return counted(len(names), noun) if most and len(names) > most else ", ".join(names)

    if signatures:
        _heading("Signatures")
        rows = [
            (
                f"{s['name']}({listed(s['inputs'], 'input')}) -> {listed(s['outputs'], 'output')}",
                f"subgraph {s['subgraph']}",
            )
            for s in signatures
        ]
        table(rows, indent=2, summary=True)


def _show_operators(operators: Sequence[Operator], long: bool) -> None:
    places = Counter(operator.backend or "folded" for operator in operators)
    _heading("Operators: " + (", ".join(f"{n} {name}" for name, n in places.items()) or "none"))
    # Most reasons are long, and shared by many operators.
    reasons = list(dict.fromkeys(operator.reason for operator in operators if operator.reason))
    mixed = len(places) > 1 or bool(reasons)  # otherwise the heading has named the one backend
    header = ["operator", *["backend"] * mixed, "types"]

    def kind(operator: Operator) -> tuple[str, ...]:
        note = f" ({reasons.index(operator.reason) + 1})" if operator.reason else ""
        return operator.op, *[(operator.backend or "folded") + note] * mixed, _types(operator)

    groups = defaultdict(list)
    for operator in operators:
        groups[kind(operator)].append(operator)
    heaviest = sorted(groups.items(), key=lambda item: -sum(o.flops or 0 for o in item[1]))
    totals = [(len(group), *cells, *_figures(group)) for cells, group in heaviest]
    right = [0, len(header) + 1, len(header) + 2]
    table(totals, ("count", *header, "params", "MACs"), right, indent=2, summary=True)
    for number, reason in enumerate(reasons, 1):
        paragraph(f"({number}) fell back: {reason}", "yellow", indent=2)
    if long:
        say()
        rows = [
            (
                place(operator.subgraph, operator.index),
                *kind(operator),
                " ".join(map(shape_text, operator.inputs)),
                " ".join(map(shape_text, operator.outputs)),
                *_figures([operator]),
            )
            for operator in operators
        ]
        right = [0, len(header) + 3, len(header) + 4]
        table(rows, ("#", *header, "inputs", "outputs", "params", "MACs"), right, indent=2)


def _types(operator: Operator) -> str:
    """Return "int8", "float32 * int8" where the weights differ, or "int8 -> float32"."""

    def distinct(names: Iterable[str]) -> str:
        return ",".join(dict.fromkeys(names))

    taken, given = distinct(operator.input_types), distinct(operator.output_types)
    differs = taken and operator.weight_type and operator.weight_type not in operator.input_types
    weights = f" * {operator.weight_type}" if differs else ""
    converts = taken and given and taken != given
    return (taken or given) + weights + (f" -> {given}" if converts else "")


def _figures(operators: Sequence[Operator]) -> tuple[str, str]:
    """Return the parameters and the multiply-adds. Where only a run can count those, say "?"."""
    parameters, macs = sum(o.parameters for o in operators), sum(o.macs or 0 for o in operators)
    unknown = "?" * any(operator.macs is None for operator in operators)
    return amount(parameters) if parameters else "", amount(macs) + unknown if macs else unknown


def _show_footprint(report: dict[str, Any]) -> None:
    _heading("On a microcontroller")
    peak = f", peaking at {report['peak_operator']}" if report["peak_operator"] else ""
    types = report["operator_types"]
    rows = [
        ("weights", f"{report['weight_bytes']:,} bytes, in a file of {report['bytes']:,}"),
        ("activations", f"{report['activation_bytes']:,} bytes{peak}"),
        ("", "TFLite Micro's bookkeeping and any variables come on top"),
        ("to register", f"{counted(len(types), 'operator')}: {', '.join(types)}"),
    ]
    table(rows, indent=2, summary=True)


def _show_plan(steps: Sequence[PlannedStep], devices: dict[str, str], long: bool) -> None:
    kinds = Counter(step.kind for step in steps)
    moves = ", ".join(counted(kinds[kind], kind) for kind in ("upload", "download", "permute"))
    _heading(f"Plan: {counted(len(steps), 'step')}, with {moves}")
    if long:
        rows = [
            (
                step.backend,
                step.kind,
                "" if step.shape is None else shape_text(step.shape),
                _shortened(step.tensor) if step.tensor else ", ".join(step.operators),
            )
            for step in steps
        ]
        table(rows, ("backend", "step", "shape", "for"), indent=2)
    for backend, device in devices.items():
        paragraph(f"{backend} is {device}", "dim", indent=2)
    if not long:
        say("  --long lists every operator and step", "dim")


def _shortened(name: str) -> str:
    """Shorten a name to its end. The converter joins fused operators' names, the main one last."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
