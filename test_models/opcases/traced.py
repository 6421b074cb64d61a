"""The base of the random graphs' builders."""

from typing import Any

import numpy as np

from .builder import Builder, Degenerate
from .ir import Tensor


class TracedNet:
    """Runs each operator in float as it is added, so that later ones can read shapes and values."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def op(self, name: str, *inputs: Tensor | None, **options: Any) -> Tensor:
        y = self.b.op(name, *inputs, **options)
        self.b.trace()
        if y.data.size > 1 and np.ptp(y.data) == 0:
            raise Degenerate("a constant intermediate hides everything before it")
        return y
