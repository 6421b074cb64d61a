"""Raises tflrun's errors as the built-in exceptions that LiteRT's users catch, too."""

from collections.abc import Iterator
from contextlib import contextmanager

from tflrun.errors import Error


@contextmanager
def raising(builtin: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError):  # an inner call has chosen its built-in class already
        raise
    except Error as error:
        raise also(builtin, error) from error


def also(builtin: type[Exception], error: Error) -> Exception:
    """Return the error as a subclass of `builtin` too. Pickling restores the plain class."""
    ours = type(error)
    members = {"__reduce__": lambda self: (ours, self.args), "__module__": "tflrun"}
    both: type[Exception] = type(ours.__name__, (ours, builtin), members)
    return both(*error.args)
