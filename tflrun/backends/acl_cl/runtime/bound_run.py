"""Repeats one use of a program, without handling each of its donated buffers in every run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tflrun.backends.acl_cl.runtime.donation import DonatedArray, DonatedBuffers
from tflrun.backends.base import Retry
from tflrun.backends.binding import BoundRun, Confirm, Use, suit
from tflrun.errors import BackendError
from tflrun.ir.types import Array

# Runs a program on the inputs that are not donated, and returns the results that are not.
Execute = Callable[[Sequence[Array]], list[Any]]
Start = Callable[[Sequence[Array]], Callable[[], list[Any]]]  # the same, but the caller waits later


def bind(use: Use, buffers: DonatedBuffers, execute: Execute, start: Start) -> BoundRun | None:
    """Return None unless the state is all donated, and no size is free."""
    donated, positions = use.inputs[: len(buffers)], use.inputs[len(buffers) :]
    is_plain = all(isinstance(x, DonatedArray) for x in donated) and not use.free
    if not (is_plain and all(isinstance(at, int) for at in positions)):
        return None
    outputs = [at - len(donated) if isinstance(at, int) else at for at in use.outputs]
    first_check, version = use.first_check - len(donated), -1

    def operands(arrays: Sequence[Array]) -> list[Array]:
        nonlocal version
        if buffers.version != version:
            buffers.bind(donated)
            version = buffers.version
        return [arrays[at] for at in positions]

    def run(*arrays: Any) -> list[Array] | None:
        if not suit(arrays, use.arguments):
            return None
        try:
            results = execute(operands(arrays))
        except (BackendError, Retry):
            return None
        if not all(results[first_check:]):
            return None
        return [results[at] if isinstance(at, int) else at.copy() for at in outputs]

    def queue(*arrays: Any) -> Confirm | None:
        if not suit(arrays, use.arguments):
            return None
        finish = start(operands(arrays))

        def confirm() -> bool:
            try:
                return all(finish()[first_check:])
            except (BackendError, Retry):
                return False

        return confirm

    return BoundRun(run, donated, queue)
