"""Everything tflrun raises. Each kind carries the command line's exit status."""


class Error(Exception):
    """The base of every error that tflrun raises."""

    exit_status = 1


class InputError(Error):
    """Wrong usage, or an input that the model cannot take."""

    exit_status = 2


class ModelError(Error):
    """A malformed or unsupported model."""

    exit_status = 3


class BackendError(Error):
    """A device or backend failed, or a strict run met a fallback."""

    exit_status = 4


class OperandError(TypeError, ValueError):
    """Operands that do not fit together, described for users. It reaches them as a ModelError."""
