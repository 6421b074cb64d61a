"""The options that `record` and `compare` share: how many runs to make, and on which inputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice, repeat
from typing import Annotated, NamedTuple

import numpy as np

import tflrun
from tflrun.cli.options import InputOptions
from tflrun.cli.parameters import Option
from tflrun.errors import InputError
from tflrun.io.inputs import read_inputs
from tflrun.io.random import random_inputs
from tflrun.io.samples import open_samples
from tflrun.ir.types import Array
from tflrun.model import introspect

_STATEFUL_STEPS = 3  # the third is the first to read state that was computed from earlier state

Force = Annotated[bool, Option("--force", help="Overwrite a case that is already there.")]


class StepOptions(NamedTuple):
    """Steps. A step is one run, and the model keeps its state from one to the next."""

    steps: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="Run N times. Default: 3 if the model keeps state, else 1."
        ),
    ] = None
    stream: Annotated[
        bool, Option("--stream", help="Run on each row of an array, or each file of a folder.")
    ] = False

    def arrays(self, model: tflrun.Model, inputs: InputOptions) -> list[list[Array]]:
        return list(self.each(model, inputs))

    def each(
        self,
        model: tflrun.Model,
        inputs: InputOptions,
        draw: Callable[[int], list[Array]] | None = None,
    ) -> Iterator[list[Array]]:
        """Yield each step's inputs.

        Without --stream, a file feeds every step, and a random input gets a new seed in each.
        """
        if self.stream:
            return self._streamed(model, inputs)
        steps = self.steps or (_STATEFUL_STEPS if introspect(model).interface.keeps_state else 1)
        if inputs.files and not inputs.random:
            return repeat(inputs.arrays(model), steps)
        draw = draw or partial(random_inputs, inputs.ports(model))
        drawn = [draw(inputs.seed + step) for step in range(steps)]
        first, _ = read_inputs(inputs.targets(model), inputs.files or (), drawn[0])
        given = {i: array for i, array in enumerate(first) if array is not drawn[0][i]}
        return ([given.get(i, array) for i, array in enumerate(arrays)] for arrays in drawn)

    def _streamed(self, model: tflrun.Model, inputs: InputOptions) -> Iterator[list[Array]]:
        if inputs.random or not inputs.files:
            raise InputError("--stream takes every input from --input")
        with ExitStack() as closing:
            samples = open_samples(inputs.targets(model), inputs.files, 1, closing)
            rows = (row for block in samples.blocks for row in zip(*block.columns, strict=True))
            if (first := next(rows, None)) is None:
                raise InputError("the stream has no samples")
            for row in islice(chain([first], rows), self.steps):
                yield [np.array(array) for array in row]
