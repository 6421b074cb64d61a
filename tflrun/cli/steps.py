"""The runs that `record` and `compare` make, and the other option that they share."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated

import numpy as np

import tflrun
from tflrun.cli.options import InputOptions
from tflrun.cli.parameters import Option
from tflrun.errors import InputError
from tflrun.io.inputs import read_inputs
from tflrun.io.random import random_inputs
from tflrun.io.samples import open_samples
from tflrun.ir.types import Array
from tflrun.streaming.batches import keeps_state

_STATEFUL_STEPS = 3  # the first starts from nothing; the third sees state that was made from state

Force = Annotated[bool, Option("--force", help="Overwrite a case that is already there.")]


@dataclass(frozen=True)
class StepOptions:
    """Runs in a row, which keep the model's state."""

    steps: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Runs in a row. Default: 3 if the model keeps state."),
    ] = None
    stream: Annotated[
        bool, Option("--stream", help="One run for each sample along an array, or in a folder.")
    ] = False

    def arrays(
        self,
        model: tflrun.Model,
        inputs: InputOptions,
        draw: Callable[[int], list[Array]] | None = None,
    ) -> list[list[Array]]:
        """Unless streamed, a file feeds every step. Other inputs take the next seed each time."""
        if self.stream:
            return self._streamed(model, inputs)
        steps = self.steps or (_STATEFUL_STEPS if keeps_state(model) else 1)
        if inputs.files and not inputs.random:
            return [inputs.arrays(model)] * steps
        draw = draw or partial(random_inputs, inputs.ports(model))
        drawn = [draw(inputs.seed + step) for step in range(steps)]
        first, _ = read_inputs(inputs.targets(model), inputs.files or (), drawn[0])
        given = {i: array for i, array in enumerate(first) if array is not drawn[0][i]}
        return [[given.get(i, array) for i, array in enumerate(arrays)] for arrays in drawn]

    def _streamed(self, model: tflrun.Model, inputs: InputOptions) -> list[list[Array]]:
        if inputs.random or not inputs.files:
            raise InputError("--stream takes every input from --input")
        with ExitStack() as closing:
            samples = open_samples(inputs.targets(model), inputs.files, 1, closing)
            rows = (row for block in samples.blocks for row in zip(*block.columns, strict=True))
            return [[np.array(array) for array in row] for row in islice(rows, self.steps)]
