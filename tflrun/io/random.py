"""Generates seeded random inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflrun.ir.types import STRING, Array
from tflrun.runtime.ports import Port


def random_inputs(ports: Sequence[Port], seed: int = 0) -> list[Array]:
    """Draw floats from [-1, 1), quantized values from their type, other integers 0 or 1."""
    generator = np.random.default_rng(seed)
    return [np.asarray(_draw(port, generator), port.dtype) for port in ports]


def _draw(port: Port, generator: np.random.Generator) -> Array:
    dtype, shape = port.dtype, port.shape
    if dtype == STRING:
        return generator.integers(1000, size=shape).astype(np.bytes_)
    if dtype.kind in "fc":
        real = generator.uniform(-1, 1, shape)
        return real + 1j * generator.uniform(-1, 1, shape) if dtype.kind == "c" else real
    if dtype.kind in "iu" and (port.quantization or dtype.itemsize == 1):
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    # Plain integers are mostly indices, masks or sizes, which large values would make invalid.
    return generator.integers(2, size=shape)
