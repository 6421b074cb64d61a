"""Shows what `compare` found."""

import math
import sys
from collections.abc import Sequence

from tflrun.cli.terminal import say, table
from tflrun.cli.units import counted
from tflrun.devtools.comparing.backends import Comparison, Fault, Layer, Operator
from tflrun.devtools.comparing.models import ModelComparison

_CHART_WIDTH, _CHART_DECIBELS = 20, 60
_NAME_WIDTH = 32
_MOST_MISMATCHES = 10


def show_backend_comparison(comparison: Comparison) -> None:
    _show_layers(comparison.layers)
    for placement in comparison.fallbacks:
        say(f"Not checked: {placement.op} (operator {placement.index}): {placement.reason}", "dim")
    if comparison.first_wrong:
        _show_fault(comparison.first_wrong)
    elif not comparison.passed:
        say("The outputs differ though every layer is exact: the fault is between them.", "red")
    elif not comparison.layers:
        say("Nothing to compare: no operator ran on a backend other than the reference.", "yellow")
    else:
        say(f"No operator is wrong, in {counted(len(comparison.layers), 'layer')}.", "green")
        if comparison.outputs:
            say("Rounding errors accumulate past the outputs' tolerance:", "yellow")
    for found in comparison.outputs if not comparison.first_wrong else ():
        say(f"  {found}")


def show_dump_comparison(comparison: Comparison) -> None:
    layers, fault = comparison.layers, comparison.first_wrong
    _show_layers(layers)
    if comparison.inputs:
        say("The dump's input is not the given one: check the device's preprocessing.", "red")
    for found in comparison.inputs:
        say(f"  {found.output}: {found.message}")
    if fault:
        say(f"First wrong: {fault}", "red")
        say(f"  {fault.mismatch}")
        if len(fault.piece) > 1:
            before = _brief(fault.piece[:-1], ", ")
            say(f"  The fault may be earlier, since the dump has no result of {before}.")
        return
    say(f"No operator is wrong, in {counted(len(layers), 'layer')}.", "green")
    if comparison.outputs and not comparison.inputs:
        say("Its kernels round differently, which adds up at the outputs:", "yellow")
        for found in comparison.outputs:
            say(f"  {found}")


def _show_layers(layers: Sequence[Layer]) -> None:
    rows = [
        (
            _brief(layer.operators),
            layer.backend,
            f"{layer.error:.2g}",
            "" if layer.drift is None else f"{layer.drift:.2g}",
            "WRONG" if layer.mismatch else "ok",
        )
        for layer in layers
    ]
    if rows:
        table(rows, ("operators", "backend", "own error", "accumulated", ""), right=(2, 3))
        say()


def _show_fault(fault: Fault) -> None:
    step = f", in step {fault.step}" if fault.step else ""
    say(f"First wrong: {fault} on {fault.backend}{step}", "red")
    say(f"  {fault.mismatch}")
    if not fault.reproduced:
        say(f"  Only within this model: cut out, {_brief(fault.piece)} is right.")
    elif len(fault.piece) > 1:
        others = ", ".join(map(str, fault.piece[:-1]))
        say(f"  It is right alone, and wrong when it runs with {others}.")


def show_model_comparison(comparison: ModelComparison) -> None:
    worst = comparison.largest_drop
    rows = [
        (
            _brief([pair.first]),
            pair.second.index,
            _tail(pair.tensor),
            _decibels(pair.snr),
            _bar(pair.snr),
            "" if pair.saturation is None else f"{pair.saturation:.1%}",
            "<- largest drop" if pair is worst else "",
        )
        for pair in comparison.layers
    ]
    if rows:
        table(rows, ("operator", "other", "tensor", "SNR dB", "", "clipped", ""), right=(1, 3, 5))
        say()
    named = sum(pair.matched_by == "name" for pair in comparison.layers)
    say(f"Matched {counted(len(rows), 'layer')}: {named} by name, {len(rows) - named} by structure")
    for side, operators in comparison.unmatched.items():
        if operators:
            say(f"Only in the {side} model: {_brief(operators, ', ')}")
    for name, snr in comparison.output_snr.items():
        say(f"Output {name}: {'identical' if snr == math.inf else _decibels(snr) + ' dB'}")
    if worst:
        say(f"Largest drop: {worst.drop:.1f} dB at {worst.first}", "yellow")
    mismatches = comparison.mismatches or ()
    for found in mismatches[:_MOST_MISMATCHES]:
        say(f"  {found}")
    if len(mismatches) > _MOST_MISMATCHES:
        say(f"  and {len(mismatches) - _MOST_MISMATCHES:,} more")
    for limit, kept in comparison.limits.items():
        if kept:
            say(f"The outputs agree, within {limit}.", "green")
        else:
            say(f"The outputs differ by more than {limit} allows.", "red")


def _brief(operators: Sequence[Operator], separator: str = " + ") -> str:
    return separator.join(
        f"{f'{o.subgraph}:' if o.subgraph else ''}{o.index} {o.op}" for o in operators
    )


def _tail(name: str) -> str:
    """Converters join the names of merged operators with semicolons; the first is the result's."""
    name = name.partition(";")[0]
    return name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}"


def _decibels(value: float) -> str:
    return "same" if value == math.inf else f"{value:.1f}"


def _bar(snr: float) -> str:
    block = "█" if "utf" in str(sys.stdout.encoding).lower() else "#"
    return block * round(_CHART_WIDTH * min(max(snr / _CHART_DECIBELS, 0), 1))
