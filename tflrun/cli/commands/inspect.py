"""`tflrun inspect`."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from tflrun.cli.options import Json, ModelOptions, ModelPath, Shapes
from tflrun.cli.parameters import Option
from tflrun.cli.results import quantization_data, quantization_text
from tflrun.cli.terminal import emit_json, say, table
from tflrun.cli.units import amount, counted, type_name
from tflrun.devtools import inspection
from tflrun.devtools.dot import to_dot
from tflrun.devtools.inspection import Operator, PlannedStep, shape_text
from tflrun.devtools.resizing import resize
from tflrun.errors import InputError
from tflrun.io.metadata import metadata_of
from tflrun.io.shapes import note_assumed_shape, sized
from tflrun.io.write.files import replacing
from tflrun.loader.metadata import TensorMetadata, attached_files
from tflrun.model import Model, introspect
from tflrun.runtime.ports import Port

EXAMPLES = """
tflrun inspect model.tflite
tflrun inspect model.tflite --backend acl_cl --op-backend SOFTMAX=cpu
tflrun inspect detector.tflite --shape 1,320,320,3
tflrun inspect model.tflite --ir fuse
tflrun inspect model.tflite --dot - | dot -Tsvg > model.svg
"""
_LONGEST_NAME = 48


def command(
    path: ModelPath,
    options: ModelOptions,
    shape: Shapes = None,
    dot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the placed graph for Graphviz; - prints it."),
    ] = None,
    ir: Annotated[
        str | None,
        Option(
            metavar="PASS",
            help="Print the IR after this pass, or with no name after the last. 'list' names them.",
        ),
    ] = None,
    source: Annotated[
        Path | None, Option(metavar="DIR", help="Write the generated OpenCL C or LLVM IR there.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a model holds, and where each operator would run."""
    if dot == Path("-") and as_json:
        raise InputError("--dot - and --json both want standard output: give --dot a file")
    if dot == Path("-") and (ir or source):
        raise InputError("--dot - takes all of standard output: give --dot a file")
    model = options.load(path)
    ports = sized(model.inputs, shape or ())
    for port in ports:
        note_assumed_shape(port)
    if shape:
        resize(model, ports)
    if dot == Path("-"):
        sys.stdout.buffer.write(to_dot(model).encode())  # Graphviz reads UTF-8 in any locale
        return
    if dot:
        with replacing(dot) as file:
            file.write(to_dot(model).encode())
    if ir or source:
        _show_code(model, ir, source, as_json)
        return
    report = _report(Path(path), model)
    if as_json:
        emit_json(report)
        return
    _show_model(report)
    metadata = metadata_of(model)
    _show_ports("Inputs", model.inputs, metadata.inputs)
    _show_ports("Outputs", model.outputs, metadata.outputs)
    _show_signatures(report["signatures"])
    _show_operators(report["operators"])
    _show_plan(report["plan"], report["devices"])


def _show_code(model: Model, ir: str | None, folder: Path | None, as_json: bool) -> None:
    from tflrun.devtools import ir_listing

    report: dict[str, Any] = {}
    if folder:
        files = ir_listing.generated_sources(model)
        if not files:
            raise InputError("there is no generated code: no operator is on cpu or acl_cl")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with replacing(folder / name) as file:
                file.write(text.encode())
        report["sources"] = [folder / name for name in files]
    if ir == "list":
        report["passes"] = ir_listing.pass_names(model)
    elif ir:
        name = ir_listing.pass_names(model)[-1] if ir == "last" else ir
        report |= {"pass": name, "ir": ir_listing.ir_after(model, name)}
    if as_json:
        emit_json(report)
    elif ir:
        print(report.get("ir") or "\n".join(report["passes"]))
    else:
        say(f"Wrote {counted(len(report['sources']), 'file')} to {folder}")


def _report(path: Path, model: Model) -> dict[str, Any]:
    module, metadata = introspect(model).module, metadata_of(model)
    operators = inspection.operators(model)
    return {
        "model": path.name,
        "bytes": len(module.content),
        "description": module.description,
        "metadata": {key: v for key, v in vars(metadata).items() if v and isinstance(v, str)},
        "attached_files": attached_files(module.content),
        "inputs": list(map(_port_data, model.inputs, metadata.inputs)),
        "outputs": list(map(_port_data, model.outputs, metadata.outputs)),
        "signatures": [
            {"name": s.name, "subgraph": s.subgraph, "inputs": [*s.inputs], "outputs": [*s.outputs]}
            for s in module.signatures.values()
        ],
        "parameters": sum(operator.parameters for operator in operators),
        "flops": sum(operator.flops or 0 for operator in operators),
        "devices": inspection.devices_used(model),
        "operators": operators,
        "plan": inspection.planned_steps(model),
    }


def _port_data(port: Port, metadata: TensorMetadata) -> dict[str, Any]:
    return {
        "name": port.name,
        "tensor_name": port.tensor_name,
        "shape": port.shape,
        "shape_signature": port.shape_signature,
        "dtype": type_name(port.dtype),
        **quantization_data(port),
        "metadata": {key: value for key, value in vars(metadata).items() if value},
    }


def _shortened(name: str) -> str:
    """Shorten a name to its end. The converter joins fused operators' names, the main one last."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _heading(text: str) -> None:
    say()
    say(text, "bold")


def _show_model(report: dict[str, Any]) -> None:
    say(report["model"], "bold")
    figures = (
        amount(report["bytes"], "B"),
        counted(len(report["operators"]), "operator"),
        f"{amount(report['parameters'])} parameters",
        amount(report["flops"], "FLOP"),
    )
    rows = [
        ("size", ", ".join(figures)),
        ("written by", report["description"]),
        *report["metadata"].items(),
        ("attached", ", ".join(report["attached_files"])),
    ]
    table([row for row in rows if row[1]], indent=2)


def _show_ports(title: str, ports: Sequence[Port], metadata: Sequence[TensorMetadata]) -> None:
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
    pairs = enumerate(zip(ports, metadata, strict=True))
    rows = [(i, port.name, port, facts(port, about)) for i, (port, about) in pairs]
    table(rows, right=[0], indent=2)


def _show_signatures(signatures: Sequence[dict[str, Any]]) -> None:
    if signatures:
        _heading("Signatures")
        rows = [
            (
                f"{s['name']}({', '.join(s['inputs'])}) -> {', '.join(s['outputs'])}",
                f"subgraph {s['subgraph']}",
            )
            for s in signatures
        ]
        table(rows, indent=2)


def _show_operators(operators: Sequence[Operator]) -> None:
    places = Counter(operator.backend or "folded" for operator in operators)
    _heading("Operators: " + (", ".join(f"{n} {name}" for name, n in places.items()) or "none"))
    # Most reasons are long, and shared by many operators.
    reasons = list(dict.fromkeys(operator.reason for operator in operators if operator.reason))
    rows = [
        (
            inspection.place(operator.subgraph, operator.index),
            operator.op,
            f"{operator.backend or 'folded'}"
            + (f" ({reasons.index(operator.reason) + 1})" if operator.reason else ""),
            " ".join(map(shape_text, operator.inputs)),
            " ".join(map(shape_text, operator.outputs)),
            amount(operator.parameters) if operator.parameters else "",
            "?" if operator.flops is None else amount(operator.flops) if operator.flops else "",
        )
        for operator in operators
    ]
    header = ("#", "operator", "backend", "inputs", "outputs", "params", "FLOP")
    table(rows, header, right=[0, 5, 6], indent=2)
    for number, reason in enumerate(reasons, 1):
        say(f"  ({number}) fell back: {reason}", "yellow")


def _show_plan(steps: Sequence[PlannedStep], devices: dict[str, str]) -> None:
    kinds = Counter(step.kind for step in steps)
    moves = ", ".join(counted(kinds[kind], kind) for kind in ("upload", "download", "permute"))
    _heading(f"Plan: {counted(len(steps), 'step')}, with {moves}")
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
        say(f"  {backend} is {device}", "dim")
