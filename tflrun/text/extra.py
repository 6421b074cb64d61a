"""Imports the libraries of `tflrun[text]`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tflrun.errors import InputError


@contextmanager
def importing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        missing = f"this language model needs {error.name or 'a library'}"
        raise InputError(f"{missing}: pip install 'tflrun[text]'") from error
