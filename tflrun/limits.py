"""How much a file may ask for. Each limit is above what real models need, and can be changed."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from contextvars import ContextVar, Token
from numbers import Number
from typing import Any, Literal, TypeAlias, get_args

from tflrun.errors import Error, InputError, ModelError

Limit: TypeAlias = Literal[
    "tensor_bytes",
    "total_bytes",
    "rank",
    "operators",
    "nesting",
    "loop_turns",
    "work_per_byte",
    "attachment_bytes",
    "input_bytes",
    "cache_bytes",
]

_DEFAULTS: dict[str, int] = {
    "tensor_bytes": 4 << 30,
    "total_bytes": 32 << 30,
    "rank": 16,
    "operators": 200_000,
    "nesting": 32,
    "loop_turns": 3_000_000,
    "work_per_byte": 10_000_000,
    "attachment_bytes": 64 << 20,
    "input_bytes": 4 << 30,
    "cache_bytes": 4 << 30,
}
_in_force: dict[str, int] = {}

# Work is counted in the multiply-adds of a compiled matrix product. Roughly, these take as long as:
KERNEL_ELEMENT = 20
NUMPY_ELEMENT = 500
PROGRAM_START = 600_000
PYTHON_STEP = 2_000_000
_LEAST_BYTES = 32 << 10  # a smaller model may ask for as much work as one of this size

_LOOP_DISCOUNT = 256
CYCLE_CHECK_INTERVAL = 1024  # iterations


def set_limits(**limits: int | None) -> None:
    """Change limits for this process. None restores the environment's value, or the default."""
    for name, value in limits.items():
        if name not in _DEFAULTS:
            raise InputError(f"there is no limit {name!r}; there are: {', '.join(_DEFAULTS)}")
        if value is None:
            _in_force.pop(name, None)
        else:
            _in_force[name] = _number(value, name)


def limit(name: Limit) -> int:
    if name not in _in_force:
        variable = _variable(name)
        _in_force[name] = _number(os.environ.get(variable) or _DEFAULTS[name], variable)
    return _in_force[name]


def limits_in_force() -> list[int]:
    """Return the limits that decide whether a model loads."""
    return [limit(name) for name in get_args(Limit) if name != "cache_bytes"]


def check_limit(name: Limit, amount: int, what: str, error: type[Error] = ModelError) -> None:
    """Raise if `amount` is over a limit. `what` has a {} for the amount: "it has {} axes"."""
    if amount > limit(name):
        remedy = f"set {_variable(name)} to allow more"
        raise error(f"{what.format(f'{amount:,}')}, over the limit of {limit(name):,}; {remedy}")


def check_tensor(shape: Iterable[int], itemsize: int) -> None:
    """Check a shape that comes from a model's numbers, before its tensor is allocated."""
    # NumPy's integers could overflow in the product. A free size must stay one.
    extents = [n if type(n) is int or not isinstance(n, Number) else int(n) for n in shape]
    if len(extents) > limit("rank"):
        check_limit("rank", len(extents), "a tensor has {} axes")
    size = math.prod(extents) * itemsize
    if size > limit("tensor_bytes"):
        check_limit("tensor_bytes", size, f"a tensor of shape {extents} takes {{}} bytes")


def check_bytes(size: int) -> None:
    """Check the size of a temporary array, before it is allocated."""
    check_limit("tensor_bytes", size, "a tensor takes {} bytes")


class Budget:
    """Bounds work in proportion to `size` bytes and `inputs`. `spend` charges it within `with`."""

    __slots__ = ("_most", "_size", "_tokens", "inputs", "iterations", "spent")

    def __init__(self, size: int) -> None:
        self._size = size
        self._tokens: list[Token[Budget | None]] = []
        self.restart(())

    def restart(self, inputs: Sequence[Any]) -> None:
        self.inputs, self.spent, self.iterations = inputs, 0, 0
        # The inputs' bytes are added up only when this is not enough, which is seldom.
        self._most = max(self._size, _LEAST_BYTES) * limit("work_per_byte")

    def charge(self, work: int) -> None:
        self.spent += work
        if self.spent > self._most:
            size = max(self._size + sum(x.nbytes for x in self.inputs), _LEAST_BYTES)
            self._most = size * limit("work_per_byte")
            what = "it asks for at least {} steps of work for each byte of the model and its inputs"
            check_limit("work_per_byte", -(-self.spent // size), what)

    def iterate(self, count: int, work: int = 0) -> None:
        """Count iterations of a loop, each of which has done this much work."""
        self.iterations += count
        check_limit("loop_turns", self.iterations, "the run has made {} loop iterations")
        self.charge(count * work // _LOOP_DISCOUNT)

    def discount_iteration(self, spent_before: int) -> int:
        """Reduce the charge for a loop's iteration that has ended, and return the new total.

        A loop repeats its work, so a small model may rightly ask for much more than in one pass.
        """
        self.spent = spent_before + (self.spent - spent_before) // _LOOP_DISCOUNT
        return self.spent

    def __enter__(self) -> None:
        self._tokens.append(_budget.set(self))

    def __exit__(self, *raised: object) -> None:
        _budget.reset(self._tokens.pop())


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


class CycleDetector:
    """Proves a loop endless: the values that decide its condition have come back unchanged.

    If every k-th iteration is checked, a cycle of n iterations shows within n * k. A loop whose
    values never repeat is left to the limit on iterations.
    """

    def __init__(self) -> None:
        self._seen: set[bytes] = set()

    def check(self, values: Iterable[bytes]) -> None:
        digest = hashlib.sha256(b"".join(values)).digest()
        if digest in self._seen:
            raise ModelError("the loop never ends: the values that its condition depends on repeat")
        self._seen.add(digest)


def budget_in_force() -> Budget:
    """Return the budget of the enclosing `with`, or else that of the smallest model."""
    return _budget.get() or Budget(0)


def spend(work: int) -> None:
    """Charge the budget in force. Call it before work whose amount comes from a model's numbers."""
    if budget := _budget.get():
        budget.charge(work)


def _variable(name: str) -> str:
    return f"TFLRUN_MAX_{name.upper()}"


def _number(value: int | str, source: str) -> int:
    try:
        if (number := int(float(value))) >= 0:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{source} must be a count such as 1000 or 8e9, not {value!r}")
