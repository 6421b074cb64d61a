"""What a device can do, as far as generating code for it is concerned."""

from dataclasses import dataclass

WARP = 32  # the work-items that use a matrix unit together
REGISTERS = 176  # of a work-item on NVIDIA, apart from those for addresses


@dataclass(frozen=True)
class Traits:
    """The default limits are the least that OpenCL promises."""

    units: int  # compute units
    threads: int  # work-items in a work-group; a power of two
    local_bytes: int
    allocation_bytes: int = 128 << 20  # the most in one buffer
    arguments: int = 128  # the most that a kernel takes
    is_gpu: bool = True
    has_float16: bool = False  # with subnormal numbers
    has_float64: bool = False
    has_fma: bool = True  # without it, fma() is a slow library function
    exact_division: bool = False  # and square root
    dot_products: bool = False  # of four bytes, by cl_khr_integer_dot_product
    # NVIDIA has them from compute capability 8.0. With `emulated`, tests run them on any device.
    matrix_units: bool = False
    emulated: bool = False
    # Whether one work-group per unit is known to run concurrently, as a persistent launch needs.
    persistent: bool = False
    host_addresses: bool = False  # whether a kernel can reach pinned memory at the host's address

    @property
    def has_warps(self) -> bool:
        """Whether a work-group is whole warps, which have matrix units and shuffles."""
        return self.matrix_units and self.threads >= WARP

    @property
    def exchanged_bytes(self) -> int:
        """The local memory through which emulated matrix units pass their operands."""
        return 24 * self.threads * self.emulated

    @property
    def allocations(self) -> int:
        """The most that a program may have. Each is an argument of every launch."""
        return self.arguments // 4

    @property
    def offsets(self) -> int:
        """The most buffers that a launch may use. Each takes an argument, for its offset."""
        return self.arguments - self.allocations
