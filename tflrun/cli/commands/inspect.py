"""`tflrun inspect`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from tflrun.cli.bundles import describe_bundle, show_bundle
from tflrun.cli.options import Json, ModelOptions, ModelPath, Shapes
from tflrun.cli.overview import show_model
from tflrun.cli.parameters import Option
from tflrun.cli.results import quantization_data
from tflrun.cli.terminal import complain, emit_json, say
from tflrun.cli.units import counted, type_name
from tflrun.devtools import inspection
from tflrun.devtools.dot import to_dot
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
tflrun inspect model.tflite --max-activation-bytes 65536
tflrun inspect model.tflite --long --backend acl_cl --op-backend SOFTMAX=cpu
tflrun inspect detector.tflite --shape 1,320,320,3
tflrun inspect face_landmarker.task
tflrun inspect model.tflite --ir fuse
tflrun inspect model.tflite --dot - | dot -Tsvg > model.svg
"""


def command(
    path: ModelPath,
    options: ModelOptions,
    shape: Shapes = None,
    long: Annotated[
        bool, Option("--long", help="List every operator, and every step of the plan.")
    ] = False,
    max_activation_bytes: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Fail if TFLite Micro needs more for activations."),
    ] = None,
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
) -> int:
    """Show what a model holds, where it would run, and the memory that it needs."""
    if dot == Path("-") and as_json:
        raise InputError("--dot - and --json both want standard output: give --dot a file")
    if dot == Path("-") and (ir or source):
        raise InputError("--dot - takes all of standard output: give --dot a file")
    contents = {} if ir or source or dot == Path("-") else describe_bundle(path)
    if contents and not as_json:
        show_bundle(contents["bundle"])
    if contents and not (contents["bundle"]["model"] or dot or max_activation_bytes is not None):
        if as_json:
            emit_json(contents)
        return 0
    model = options.load(path)
    ports = sized(model.inputs, shape or ())
    for port in ports:
        note_assumed_shape(port)
    if shape:
        resize(model, ports)
    if dot and dot != Path("-"):
        with replacing(dot) as file:
            file.write(to_dot(model).encode())
    if dot == Path("-"):
        sys.stdout.buffer.write(to_dot(model).encode())  # Graphviz reads UTF-8 in any locale
    elif ir or source:
        _show_code(model, ir, source, as_json)
    elif as_json:
        emit_json(_report(Path(path), model) | contents)
    else:
        show_model(model, _report(Path(path), model), long)
    return 0 if max_activation_bytes is None else _gate(model, max_activation_bytes)


def _gate(model: Model, limit: int) -> int:
    needs = inspection.footprint(model)
    if needs.activation_bytes <= limit:
        return 0
    complain(
        f"the activations take {needs.activation_bytes:,} bytes, over the limit of {limit:,}"
        + (f"; they peak at {needs.peak_operator}" if needs.peak_operator else "")
    )
    return 1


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
        "macs": sum(operator.macs or 0 for operator in operators),
        **vars(inspection.footprint(model)),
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
