"""What a device can do, as far as generating code for it is concerned."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    units: int  # compute units
    threads: int  # work-items in a work-group; a power of two
    local_bytes: int
    is_gpu: bool = True
    has_float64: bool = False
    exact_division: bool = False
    # NVIDIA has them from compute capability 8.0. With `emulated`, tests run them on any device.
    matrix_units: bool = False
    emulated: bool = False
    # Whether one work-group per unit is known to run concurrently, as a persistent launch needs.
    persistent: bool = False
