"""Keeps work submitted ahead of the result that is awaited."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tflrun.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 4  # that decode files. More gain nothing, since they share the GIL


def submit_ahead(submit: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Yield `submit(item)` for each item in order, keeping `ahead` more items submitted.

    If `items` raises an input error, those already submitted are yielded first.
    """
    started: deque[R] = deque()
    try:
        for item in items:
            started.append(submit(item))
            if len(started) > ahead:
                yield started.popleft()
    except InputError:
        yield from started
        raise
    yield from started
