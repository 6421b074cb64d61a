"""Gives carried inputs the first values that `--input` has for them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack

from tflrun.cli.options import InputOptions
from tflrun.errors import InputError
from tflrun.io.binding import Argument, parse_arguments
from tflrun.io.decode.files import decode
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.target import FitOptions, Target
from tflrun.io.inputs import open_sources
from tflrun.model import Model, introspect
from tflrun.runtime.ports import Port, position_of


def give_carried(model: Model, inputs: InputOptions) -> InputOptions:
    """Read the files for carried inputs into the model, and return the options for the others."""
    inspector, others = introspect(model), []
    ports, carried = inspector.interface.all_inputs, dict(inspector.interface.carried)
    for name, path in _named(parse_arguments(inputs.given or ()), ports, carried):
        if name is None or (position := position_of(name, ports)) not in carried:
            others.append(path if name is None else f"{name}={path}")
            continue
        targets = [Target(port, FitOptions(layout=inputs.layout.lower()), None) for port in ports]
        with ExitStack() as closing:
            source = open_sources(targets, [Argument(name, path)], closing, False, True)[position]
            with naming_errors(source.name):
                inspector.give_carried(position, source.read())
    return inputs._replace(given=others)


def _named(
    arguments: Sequence[Argument], ports: Sequence[Port], carried: Collection[int]
) -> list[Argument]:
    """Name the inputs in arguments that reach a carried one by position, or through an archive."""
    if len(arguments) == len(ports) and all(name is None for name, _ in arguments):
        return [Argument(port.name, path) for port, (_, path) in zip(ports, arguments, strict=True)]
    named = []
    for argument in arguments:
        is_archive = argument.name is None and argument.path.lower().endswith(".npz")
        held = _held(argument.path, ports, carried) if is_archive else []
        if any(position in carried for position in held):
            named += [Argument(ports[position].name, argument.path) for position in held]
        else:
            named.append(argument)
    return named


def _held(path: str, ports: Sequence[Port], carried: Collection[int]) -> list[int]:
    """Return the positions of the inputs that an archive has arrays for."""
    with ExitStack() as closing:
        keys = list(decode(path, closing))
    if {key.removeprefix("arr_") for key in keys} != set(map(str, range(len(ports)))):
        return [position for key in keys if (position := position_of(key, ports)) is not None]
    if min(carried, default=len(ports)) < len(ports) - len(carried):
        raise InputError(f"--carry changes the inputs' positions, so {path} must name its arrays")
    return list(range(len(ports)))
