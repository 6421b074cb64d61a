"""From the files that a user names to the arrays for one run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from tflrun.errors import InputError
from tflrun.io.binding import Argument, Binding, parse_argument
from tflrun.io.files import STANDARD_INPUT, open_sources, shown
from tflrun.io.sizes import note_assumed_shape
from tflrun.io.source import Source, blaming
from tflrun.io.target import Reading, Target, targets
from tflrun.ir.types import Array
from tflrun.model import Model


def read_inputs(
    model: Model,
    arguments: Sequence[str],
    reading: Reading | None = None,
    spare: Sequence[Array] | None = None,
) -> list[Array]:
    """The arrays for one run, from `[NAME=]FILE` arguments. `spare` fills the inputs left over."""
    return read_sources(model, arguments, reading, spare)[0]


def read_sources(
    model: Model,
    arguments: Sequence[str],
    reading: Reading | None = None,
    spare: Sequence[Array] | None = None,
) -> tuple[list[Array], list[Source]]:
    """As `read_inputs`, and also what was read, for whoever wants the picture itself."""
    wanted = targets(model, reading or Reading())
    binding: Binding[Source] = Binding(model.inputs)
    with ExitStack() as closing:
        for argument in parse_arguments(arguments):
            add_file(binding, argument, closing)
        bound = binding.finish(complete=spare is None)
        if arguments:
            binding.show()
        for position in range(len(wanted)):
            if position not in bound:
                note_assumed_shape(wanted[position].port)
        arrays = dict(enumerate(spare or ())) | read_bound(bound, wanted)
    return [arrays[i] for i in range(len(wanted))], [source for _, source in bound.values()]


def parse_arguments(arguments: Sequence[str]) -> list[Argument]:
    parsed = [parse_argument(text) for text in arguments]
    if sum(argument.path == STANDARD_INPUT for argument in parsed) > 1:
        raise InputError("standard input can be read only once: pipe an .npz for several inputs")
    return parsed


def add_file(binding: Binding[Source], argument: Argument, closing: ExitStack) -> None:
    with blaming(shown(argument.path)):
        sources = open_sources(argument.path, closing)
    binding.add(argument, shown(argument.path), sources)


def read_bound(bound: dict[int, tuple[str, Source]], wanted: Sequence[Target]) -> dict[int, Array]:
    arrays = {}
    for position, (file, source) in sorted(bound.items()):
        with blaming(file):
            arrays[position] = source.read(wanted[position])
    return arrays
