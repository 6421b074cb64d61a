"""The options that set tolerances, and `--expect`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tflrun.cli.parameters import Option
from tflrun.devtools.tolerance import Tolerance

Expect = Annotated[
    Path | None, Option(metavar="FILE", help="Fail unless the outputs match this .npz or .npy.")
]


@dataclass(frozen=True)
class ToleranceOptions:
    """What replaces the default for each type, or a case's own."""

    rtol: Annotated[float | None, Option(metavar="R", help="Relative error allowed in floats.")] = (
        None
    )
    atol: Annotated[
        float | None, Option(metavar="A", help="Absolute error allowed; steps, for integers.")
    ] = None

    def __post_init__(self) -> None:
        Tolerance().overridden(self.rtol, self.atol)
