"""`--shape`: gives sizes to inputs' free axes, and reports the sizes that had to be assumed."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from tflrun.errors import InputError
from tflrun.ir.types import Shape
from tflrun.limits import check_limit
from tflrun.log import log
from tflrun.runtime.ports import Port, position_of


def sized(ports: Sequence[Port], arguments: Sequence[str]) -> list[Port]:
    """Return the ports, with the shapes that `[NAME=]1,320,320,3` arguments give them."""
    shapes: dict[int, Shape] = {}
    unnamed = []
    for argument in arguments:
        name, equals, text = argument.rpartition("=")
        if not equals:
            unnamed.append(_parse(text))
        elif (position := _position(name, ports)) in shapes:
            raise InputError(f"--shape is given twice for input {ports[position].name!r}")
        else:
            shapes[position] = _parse(text)
    others = [position for position in range(len(ports)) if position not in shapes]
    shapes |= _assign(unnamed, others, ports)
    return [_fixed(port, shapes[i]) if i in shapes else port for i, port in enumerate(ports)]


def is_resizable(port: Port) -> bool:
    return not port.has_rank or -1 in port.shape_signature


def has_only_free_batch(port: Port) -> bool:
    first, others = port.shape_signature[:1], port.shape_signature[1:]
    return first == (-1,) and bool(others) and -1 not in others


def note_assumed_shape(port: Port) -> None:
    """Warn that free axes take the model's placeholder sizes. A free batch gets only a note."""
    if not is_resizable(port):
        return
    import shlex

    free = [axis for axis, extent in enumerate(port.shape_signature) if extent < 0]
    assumed = ", ".join(f"axis {axis} is {port.shape[axis]}" for axis in free) or "it is a scalar"
    pattern = ",".join("N" if extent < 0 else str(extent) for extent in port.shape_signature)
    option = shlex.quote(f"{port.name}={pattern or 'N,N,...'}")
    log(
        f"input {port.name!r} is {port}: assumed that {assumed}; choose with --shape {option}",
        "note" if has_only_free_batch(port) else "warning",
    )


def _parse(text: str) -> Shape:
    """Parse a shape as typed or as tflrun or Python prints it: 1,3 or 1x3, [1, 3] or (1, 3)."""
    inner = text.strip().strip("[]()").strip().removesuffix(",")
    parts = [part.strip() for part in re.split("[,x]", inner)] if inner else []
    if not all(re.fullmatch("0*[1-9][0-9]{0,17}", part) for part in parts):
        raise InputError(f"--shape takes sizes from 1 up, such as 1,320,320,3, not {text!r}")
    return tuple(map(int, parts))


def _position(name: str, ports: Sequence[Port]) -> int:
    position = position_of(name, ports)
    if position is None and name in map(str, range(len(ports))):
        position = int(name)
    if position is None:
        raise InputError(f"--shape: there is no input {name!r}. The model takes: {_listed(ports)}")
    return position


def _assign(shapes: Sequence[Shape], among: list[int], ports: Sequence[Port]) -> dict[int, Shape]:
    """Assign shapes without a name to inputs in order. A single one sizes every input it fits."""
    if not shapes:
        return {}
    resizable = [position for position in among if is_resizable(ports[position])]
    for positions in (resizable, among):
        if len(positions) == len(shapes):
            return dict(zip(positions, shapes, strict=True))
    fitting = [position for position in resizable if _fits(ports[position], shapes[0])]
    if len(shapes) > 1 or not fitting:
        raise InputError(
            "--shape does not match the inputs: write it as NAME=SHAPE."
            f" The model takes: {_listed(ports)}"
        )
    return dict.fromkeys(fitting, shapes[0])


def _fixed(port: Port, shape: Shape) -> Port:
    if not _fits(port, shape):
        raise InputError(
            f"input {port.name!r} is {port}, which --shape {list(shape)} does not fit."
            " Give every axis; only those marked ? can change"
        )
    check_limit("rank", len(shape), "--shape has {} axes", InputError)
    size = math.prod(shape) * port.dtype.itemsize
    check_limit("input_bytes", size, "--shape makes an input of {} bytes", InputError)
    return replace(port, shape=shape, shape_signature=shape, has_rank=True)


def _fits(port: Port, shape: Shape) -> bool:
    pairs = zip(shape, port.shape_signature, strict=False)
    same_rank = len(shape) == len(port.shape)
    return not port.has_rank or (same_rank and all(wanted in (-1, n) for n, wanted in pairs))


def _listed(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name!r} ({port})" for port in ports) or "no inputs"
