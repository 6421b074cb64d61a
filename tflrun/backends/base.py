"""What the runtime asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from tflrun.cache import StaleExecutable

if TYPE_CHECKING:
    from tflrun.backends.binding import BoundRun, Use
    from tflrun.backends.values import Value
    from tflrun.backends.weights import Block, WeightCache
    from tflrun.ir.kernel import Kernel, Segment
    from tflrun.ir.view import View

Precision = Literal["float32", "float16"]
# Runs a backend's own passes, as the pipeline lists them, with the context that they take.
RunPasses: TypeAlias = Callable[["Segment", Any], "Segment"]


class Settings(NamedTuple):
    device: int | str | None = None
    threads: int | None = None
    precision: Precision = "float32"
    winograd: bool = True


class Timing(NamedTuple):
    """One phase of a profiled run. Times are in seconds, from the start of that run."""

    label: str
    start: float
    seconds: float
    kernels: tuple[int, ...] = ()  # the positions in the segment of those whose work it does
    moved_bytes: int = 0  # of a transfer


class Retry(Exception):
    """A program's speculation has failed, and the run must be repeated by another variant of it.

    The inputs are intact. If `lasting`, that variant should serve all later runs too.
    """

    def __init__(self, variant: str, lasting: bool) -> None:
        self.variant, self.lasting = variant, lasting


class Program(ABC):
    """A loaded executable: its memory is allocated, and its arguments are bound."""

    executable: bytes | None = None  # what `Backend.load` takes to make this program again
    arena_bytes: int = 0
    weights: Sequence[Block] = ()
    overlaps_runs: bool = False  # whether `run_each` is faster than a loop over `run`

    @abstractmethod
    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Return the segment's outputs: new arrays, or a `DeviceArray` where one is resident."""

    def run_each(self, samples: Iterable[Sequence[Value]]) -> Iterator[list[Value]]:
        """Run each sample in turn. It may start one before it yields the results of the last."""
        return map(self.run, samples)

    def bind(self, use: Use) -> BoundRun | None:
        """Return a faster way to repeat one use of `run`, if there is one."""
        return None

    @abstractmethod
    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        """Run, and time each phase."""


class Backend(ABC):
    """Compiles and loads segments. It gets an operator if it refuses none of its kernels."""

    name: str
    device_name: str
    identity: str = ""  # differs whenever this backend would compile a segment differently
    address_space: Hashable = "host"  # backends with the same one can share packed weights
    source_suffix: str = ".txt"
    runs_jumps: bool = False  # whether a segment may have loops and branches
    runs_counted_loops: bool = False  # whether it may at least have a recurrent layer's loop
    runs_attention: bool = False  # whether a kernel may have an `Attention` core

    @property
    def shares_host_memory(self) -> bool:
        return self.address_space == "host"

    @abstractmethod
    def refusal(self, kernel: Kernel) -> str | None:
        """Return why it cannot run this kernel, or None if it can."""

    def reads_in_place(self, operand: View) -> bool:
        """Whether a core takes an operand in this layout. It must take a dense one."""
        return True

    def prepare_to_compile(self, operators: int) -> None:  # noqa: B027
        """Start slow preparations in the background: a model of this size is being planned."""

    @abstractmethod
    def compile(
        self, segment: Segment, run_passes: RunPasses, weights: WeightCache, variant: str = ""
    ) -> Program:
        """`variant` is one that a `Retry` has asked for.

        A segment that updates an input in place cannot be repeated, so its program must not
        raise `Retry`.
        """

    def start_compiling(
        self, segment: Segment, run_passes: RunPasses, weights: WeightCache
    ) -> Callable[[], Program] | None:
        """Start `compile` in the background if that saves time, and return what waits for it."""
        return None

    def load(self, executable: bytes, weights: WeightCache) -> Program:
        """Make a program again, in any process, without its segment."""
        raise StaleExecutable

    def sources(self, segment: Segment, run_passes: RunPasses, weights: WeightCache) -> list[str]:
        """Return the source files that `compile` would build."""
        return []
