"""Shows a run's outputs: in full, on one line, or as JSON."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from tflrun.cli.parameters import Option
from tflrun.cli.terminal import say, table
from tflrun.cli.units import extents, type_name
from tflrun.io.quantization import dequantized, quantization_of
from tflrun.ir.types import Array
from tflrun.model import Model
from tflrun.postprocess.classes import RankedClass
from tflrun.postprocess.postprocessor import HEADS, Postprocessor, Results
from tflrun.runtime.ports import Port

if TYPE_CHECKING:
    from tflrun.io.write.tables import CsvTable
    from tflrun.postprocess.boxes import Detection, Keypoint
    from tflrun.postprocess.masks import Region

_SHOWN_WHOLE, _SHOWN_AT_EACH_END = 16, 4  # values
_SHOWN_ROWS = 8  # of a batch of scores


_decoding = partial(Option, heading="Classes, boxes and masks")
Iou = Annotated[
    float | None,
    _decoding(metavar="0..1", help="The overlap above which two boxes are the same object."),
]
Head = Annotated[
    str | None,
    _decoding(
        metavar="KIND",
        help=f"Decode the output as this head: {', '.join(HEADS)}.",
        autocompletion=lambda: list(HEADS),
    ),
]


class OutputOptions(NamedTuple):
    """Outputs."""

    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write an .npz, an .npy for one output, a .csv or a raw .bin. With --stream, a"
            " .jsonl file or - gets JSON lines.",
        ),
    ] = None
    dequantize: Annotated[
        bool, Option("--dequantize", help="Convert quantized outputs to floats.")
    ] = False
    no_values: Annotated[
        bool, Option("--no-values", help="Leave the outputs' values out of JSON and CSV.")
    ] = False
    draw: Annotated[
        str | None,
        Option(
            metavar="FILE|DIR",
            help="Draw boxes, keypoints or a mask over the input: to a picture, or with --stream"
            " to a video or a folder.",
        ),
    ] = None
    top: Annotated[
        int | None, _decoding(min=1, metavar="K", help="Show the K best classes or detections.")
    ] = None
    labels: Annotated[
        str | None, _decoding(metavar="FILE", help="Use these class names instead of the model's.")
    ] = None
    threshold: Annotated[
        float | None,
        _decoding(metavar="SCORE", help="The lowest score to keep. Default: the model's, or 0.5."),
    ] = None
    iou: Iou = None
    head: Head = None


class Presenter:
    def __init__(
        self, model: Model, options: OutputOptions, inputs: Sequence[Port], one_line: bool = False
    ) -> None:
        """With `one_line`, only the best class is shown, unless --top asks for more."""
        labels = None
        if options.labels is not None:
            from tflrun.postprocess.labels import read_labels

            labels = read_labels(options.labels)
        self.ports, self.names = model.outputs, [port.name for port in model.outputs]
        self._dequantize, self._values = options.dequantize, not options.no_values
        self.postprocessor = Postprocessor(
            model,
            labels,
            options.top,
            options.threshold,
            masks=bool(options.draw),
            default_top=1 if one_line else 5,
            head=options.head,
            iou=options.iou,
            inputs=inputs,
        )

    def arrays(self, outputs: Sequence[Array]) -> Sequence[Array]:
        """Return the outputs as they are written: dequantized, if the user asked for that."""
        return list(map(dequantized, outputs, self.ports)) if self._dequantize else outputs

    def as_data(
        self, outputs: Sequence[Array], results: Results, values: bool = True
    ) -> dict[str, Any]:
        described = []
        for position, (port, array) in enumerate(
            zip(self.ports, self.arrays(outputs), strict=True)
        ):
            entry: dict[str, Any] = {
                "name": port.name,
                "shape": array.shape,
                "dtype": type_name(array.dtype),
            }
            if not self._dequantize:
                entry |= quantization_data(port)
            if values and self._values:
                entry["values"] = array
            if position in results.top:
                entry["top"] = results.top[position]
            if position in results.masks:
                entry["regions"] = results.masks[position].regions
            described.append(entry)
        found = {"detections": results.detections, "keypoints": results.keypoints}
        return {"outputs": described} | {k: v for k, v in found.items() if v is not None}

    def as_csv(
        self,
        table: "CsvTable",
        place: Mapping[str, object],
        outputs: Sequence[Array],
        results: Results,
    ) -> str:
        from tflrun.postprocess.rows import as_rows

        values = self.arrays(outputs) if self._values else ()
        columns, rows = as_rows(results, self.postprocessor.keypoint_count, self.names, values)
        return table.lines([*place, *columns], ({**place, **row} for row in rows))

    def show(self, outputs: Sequence[Array], results: Results) -> None:
        if results.detections is not None:
            self._show_detections(results.detections)
        if results.keypoints:
            _show_keypoints(results.keypoints)
        for position, (port, stored) in enumerate(zip(self.ports, outputs, strict=True)):
            if position in self.postprocessor.head_outputs:
                continue
            form = f"{type_name(stored.dtype)}{extents(stored.shape)}"
            say(f"{port.name}  {form}  {quantization_text(port)}".rstrip(), "bold")
            beside = quantization_of(port) is not None and not self._dequantize
            if position in results.top:
                _show_classes(results.top[position], beside)
            elif position in results.masks:
                regions = results.masks[position].regions
                rows = [(f"{r.share:.1%}", r.index, r.label or "") for r in regions]
                _labelled_table(rows, ("share", "class", "label"))
            else:
                _show_values(dequantized(stored, port), stored if beside else None)

    def in_brief(self, outputs: Sequence[Array], results: Results) -> str:
        parts = []
        if results.detections is not None:
            parts.append(_scored(results.detections) or "nothing")
        if results.keypoints:
            parts.append(" ".join(f"{x:.3f},{y:.3f}" for x, y, _ in results.keypoints))
        for position, (port, stored) in enumerate(zip(self.ports, outputs, strict=True)):
            if position in results.top:
                parts.append(_scored(results.top[position]) or "nothing")
            elif position in results.masks:
                regions = results.masks[position].regions
                parts.append(", ".join(f"{_name(r)} {r.share:.0%}" for r in regions))
            elif position not in self.postprocessor.head_outputs:
                parts.append(" ".join(_some_of(dequantized(stored, port))))
        return "  |  ".join(parts)

    def _show_detections(self, detections: Sequence["Detection"]) -> None:
        threshold = self.postprocessor.threshold
        say(f"Detections that score {threshold:g} or more: {len(detections)}", "bold")
        rows = [
            (f"{d.score:.3f}", *(f"{edge:.3f}" for edge in d.box), d.index, d.label or "")
            for d in detections
        ]
        _labelled_table(rows, ("score", "left", "top", "right", "bottom", "class", "label"))


def quantization_data(port: Port) -> dict[str, Any]:
    if (found := quantization_of(port)) is None:
        return {}
    if found.per_tensor:
        return {"quantization": {"scale": found.scale, "zero_point": found.zero_point}}
    axis = {"scale": found.scales, "zero_point": found.zero_points, "axis": found.axis}
    return {"quantization": axis}


def quantization_text(port: Port) -> str:
    if (found := quantization_of(port)) is None:
        return ""
    if found.per_tensor:
        return f"scale {found.scale:.6g}, zero point {found.zero_point}"
    return f"{found.scales.size} scales along axis {found.axis}"


def _show_keypoints(keypoints: Sequence["Keypoint"]) -> None:
    from tflrun.postprocess.boxes import BODY_PARTS

    say(f"Keypoints: {len(keypoints)}", "bold")
    rows = [
        (f"{score:.3f}", f"{x:.3f}", f"{y:.3f}", part)
        for (x, y, score), part in zip(keypoints, BODY_PARTS, strict=False)
    ]
    _labelled_table(rows, ("score", "x", "y", "part"))


def _show_classes(ranked: Sequence[RankedClass], with_stored: bool) -> None:
    if not ranked:
        say("  no class reaches the threshold")
        return
    count = ranked[-1].row + 1
    wanted = {"row": count > 1, "score": True, "stored": with_stored, "class": True, "label": True}
    rows = [
        (g.row, f"{g.score:.4f}", g.stored, g.index, g.label or "")
        for g in ranked
        if g.row < _SHOWN_ROWS
    ]
    kept = [[cell for cell, keep in zip(row, wanted.values(), strict=True) if keep] for row in rows]
    _labelled_table(kept, [name for name, keep in wanted.items() if keep])
    if count > _SHOWN_ROWS:
        say(f"  and {count - _SHOWN_ROWS} more rows, which --json lists", "dim")


def _labelled_table(rows: Sequence[Sequence[object]], header: Sequence[str]) -> None:
    """Print a table whose last column, the label, is left out if it is empty."""
    columns = len(header) if any(row[-1] for row in rows) else -1
    if rows:
        table([row[:columns] for row in rows], header[:columns], range(len(header) - 1), indent=2)


def _show_values(real: Array, stored: Array | None) -> None:
    if not real.size:
        return
    rows = [("values" if stored is None else "real", " ".join(_some_of(real)))]
    if stored is not None:
        rows.append(("stored", " ".join(_some_of(stored))))
    if real.size > _SHOWN_WHOLE and real.dtype.kind in "biuf":
        finite = real[np.isfinite(real)].astype(np.float64)
        parts = []
        if finite.size:
            parts.append(f"{finite.min():.6g} to {finite.max():.6g}, mean {finite.mean():.6g}")
        if finite.size < real.size:
            parts.append(f"{np.isnan(real).sum()} NaN, {np.isinf(real).sum()} infinite")
        rows.append(("range", "; ".join(parts)))
    table(rows, indent=2)


def _some_of(array: Array) -> list[str]:
    def formatted(values: Array) -> list[str]:
        return [
            f"{value:.6g}"
            if isinstance(value, float | complex)
            else repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
            for value in values.tolist()
        ]

    flat = array.ravel()
    if flat.size <= _SHOWN_WHOLE:
        return formatted(flat)
    return [*formatted(flat[:_SHOWN_AT_EACH_END]), "...", *formatted(flat[-_SHOWN_AT_EACH_END:])]


def _scored(found: Sequence["RankedClass | Detection"]) -> str:
    return ", ".join(f"{_name(each)} {each.score:.3f}" for each in found)


def _name(found: "RankedClass | Detection | Region") -> str:
    return found.label or f"class {found.index}"
