"""Shows a run's outputs: in full, on one line, or as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from tflrun.cli.parameters import Option
from tflrun.cli.terminal import say, table
from tflrun.cli.units import extents, type_name
from tflrun.io.quantization import dequantized, quantization_of
from tflrun.ir.types import Array
from tflrun.model import Model
from tflrun.postprocess.findings import Detection, Findings, Guess, Reader, Region
from tflrun.postprocess.labels import read_labels
from tflrun.runtime.ports import Port

_SHOWN_WHOLE, _SHOWN_AT_EACH_END = 16, 4  # values
_SHOWN_ROWS = 8  # of a batch of scores


@dataclass(frozen=True)
class OutputOptions:
    """What becomes of a run's outputs."""

    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write .npz, or .npy for one output. With --stream also .jsonl, or - for lines.",
        ),
    ] = None
    dequantize: Annotated[
        bool, Option("--dequantize", help="Give quantized outputs as real values.")
    ] = False
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Show the K best classes or detections.")
    ] = None
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, in place of the model's own.")
    ] = None
    threshold: Annotated[
        float, Option(metavar="SCORE", help="The lowest score of a detection or a mask.")
    ] = 0.5
    draw: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw boxes or a mask over the picture.")
    ] = None


class Results:
    def __init__(self, model: Model, options: OutputOptions, default_top: int = 5) -> None:
        labels = read_labels(options.labels) if options.labels else None
        self._ports, self._dequantize = model.outputs, options.dequantize
        self.reader = Reader(
            model, labels, options.top, options.threshold, bool(options.draw), default_top
        )

    def arrays(self, outputs: Sequence[Array]) -> Sequence[Array]:
        """As they are to be written."""
        return list(map(dequantized, outputs, self._ports)) if self._dequantize else outputs

    def as_data(
        self, outputs: Sequence[Array], findings: Findings, values: bool = True
    ) -> dict[str, Any]:
        described = []
        for position, (port, array) in enumerate(
            zip(self._ports, self.arrays(outputs), strict=True)
        ):
            entry: dict[str, Any] = {
                "name": port.name,
                "shape": array.shape,
                "dtype": type_name(array.dtype),
            }
            if not self._dequantize:
                entry |= quantization_data(port)
            if values:
                entry["values"] = array
            if position in findings.top:
                entry["top"] = findings.top[position]
            if position in findings.masks:
                entry["regions"] = findings.masks[position].regions
            described.append(entry)
        detections = {} if findings.detections is None else {"detections": findings.detections}
        return {"outputs": described, **detections}

    def show(self, outputs: Sequence[Array], findings: Findings) -> None:
        if findings.detections is not None:
            self._show_detections(findings.detections)
        for position, (port, stored) in enumerate(zip(self._ports, outputs, strict=True)):
            if position in self.reader.detector_outputs:
                continue
            form = f"{type_name(stored.dtype)}{extents(stored.shape)}"
            say(f"{port.name}  {form}  {quantization_text(port)}".rstrip(), "bold")
            beside = quantization_of(port) is not None and not self._dequantize
            if position in findings.top:
                _show_guesses(findings.top[position], beside)
            elif position in findings.masks:
                regions = findings.masks[position].regions
                rows = [(f"{r.share:.1%}", r.index, r.label or "") for r in regions]
                _labelled_table(rows, ("share", "class", "label"))
            else:
                _show_values(dequantized(stored, port), stored if beside else None)

    def in_brief(self, outputs: Sequence[Array], findings: Findings) -> str:
        parts = []
        if findings.detections is not None:
            parts.append(_scored(findings.detections) or "nothing")
        for position, (port, stored) in enumerate(zip(self._ports, outputs, strict=True)):
            if position in findings.top:
                parts.append(_scored(findings.top[position]))
            elif position in findings.masks:
                regions = findings.masks[position].regions
                parts.append(", ".join(f"{_name(r)} {r.share:.0%}" for r in regions))
            elif position not in self.reader.detector_outputs:
                parts.append(" ".join(_some_of(dequantized(stored, port))))
        return "  |  ".join(parts)

    def _show_detections(self, detections: Sequence[Detection]) -> None:
        threshold = self.reader.threshold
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


def _show_guesses(guesses: Sequence[Guess], with_stored: bool) -> None:
    count = guesses[-1].row + 1
    wanted = {"row": count > 1, "score": True, "stored": with_stored, "class": True, "label": True}
    rows = [
        (g.row, f"{g.score:.4f}", g.stored, g.index, g.label or "")
        for g in guesses
        if g.row < _SHOWN_ROWS
    ]
    kept = [[cell for cell, keep in zip(row, wanted.values(), strict=True) if keep] for row in rows]
    _labelled_table(kept, [name for name, keep in wanted.items() if keep])
    if count > _SHOWN_ROWS:
        say(f"  and {count - _SHOWN_ROWS} more rows, which --json gives", "dim")


def _labelled_table(rows: Sequence[Sequence[object]], header: Sequence[str]) -> None:
    """Numbers, and then a label if any row has one."""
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
    def spelled(values: Array) -> list[str]:
        return [
            f"{value:.6g}"
            if isinstance(value, float | complex)
            else repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
            for value in values.tolist()
        ]

    flat = array.ravel()
    if flat.size <= _SHOWN_WHOLE:
        return spelled(flat)
    return [*spelled(flat[:_SHOWN_AT_EACH_END]), "...", *spelled(flat[-_SHOWN_AT_EACH_END:])]


def _scored(found: Sequence[Guess | Detection]) -> str:
    return ", ".join(f"{_name(each)} {each.score:.3f}" for each in found)


def _name(found: Guess | Detection | Region) -> str:
    return found.label or f"class {found.index}"
