"""What the runtime asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.types import Array, DType, Shape
from tflrun.ir.view import View

Precision = Literal["float32", "float16"]


@dataclass(frozen=True)
class Settings:
    device: int | str | None = None
    threads: int | None = None
    precision: Precision = "float32"
    winograd: bool = True


class DeviceArray:  # no ABC, which would slow the `isinstance` that every value meets
    """A program's result that is still on its device. It holds until that program runs again."""

    shape: Shape
    dtype: DType

    @abstractmethod
    def download(self) -> Array: ...


Value: TypeAlias = Array | DeviceArray


def on_host(value: Value) -> Array:
    return value.download() if isinstance(value, DeviceArray) else value


@dataclass(frozen=True)
class Timing:
    """One step of a profiled run, in seconds from that run's start."""

    label: str
    start: float
    seconds: float
    kernels: tuple[Kernel, ...] = ()
    moved_bytes: int = 0  # of a transfer


class Program(ABC):
    """A compiled segment, with its memory allocated and its arguments bound."""

    memory_bytes: int = 0

    @abstractmethod
    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Host inputs are C-contiguous. Host outputs are new arrays, in the segment's shapes."""

    def run_each(self, samples: Iterable[Sequence[Value]]) -> Iterator[list[Value]]:
        """As `run` on each in turn, but it may start a sample before it gives the one before."""
        return map(self.run, samples)

    @abstractmethod
    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        """As `run`, timing each step."""


class Backend(ABC):
    """Runs kernels. An operator is on a backend when it lowers and no kernel of it is refused."""

    name: str
    device_name: str
    shares_host_memory: bool = True

    @abstractmethod
    def refusal(self, kernel: Kernel) -> str | None:
        """Why it cannot run this kernel, if it cannot."""

    def reads_in_place(self, operand: View) -> bool:
        """Whether a core takes an operand in this layout. It must take a dense one."""
        return True

    @abstractmethod
    def compile(self, segment: Segment) -> Program: ...
