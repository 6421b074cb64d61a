"""Cheaper forms of `dataclass` and `cached_property`, for the classes that a cold start uses.

The standard `dataclass` compiles up to six methods for a class, and a frozen instance takes three
times as long to make. Here only `__init__` is compiled, and only the type checker enforces
`frozen`. A subclass must use this `dataclass` too. Public classes use the standard one.
"""

import dataclasses
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property", "dataclass"]


def _dataclass(cls: Any = None, *, eq: bool = True, frozen: bool = False, **options: bool) -> Any:
    if cls is None:
        return partial(_dataclass, eq=eq, frozen=frozen, **options)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from its signature, slowly
    cls = dataclasses.dataclass(cls, eq=False, repr=False, **options)
    fields = dataclasses.fields(cls)
    if "__repr__" not in vars(cls):
        shown = ", ".join(f"{field.name}={{0.{field.name}!r}}" for field in fields if field.repr)
        cls.__repr__ = lambda self: f"{type(self).__qualname__}({shown.format(self)})"
    if eq:
        key = attrgetter(*(field.name for field in fields if field.compare))
        cls.__eq__ = lambda self, other: type(self) is type(other) and key(self) == key(other)
        cls.__hash__ = (lambda self: hash(key(self))) if frozen else None
    return cls


class _CachedProperty:
    """Before Python 3.12, the standard one takes a lock for each first use."""

    def __init__(self, compute: Any) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


if TYPE_CHECKING:
    from dataclasses import dataclass
    from functools import cached_property
else:
    dataclass, cached_property = _dataclass, _CachedProperty
