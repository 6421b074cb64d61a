"""Runs .tflite models on OpenCL and the CPU: `tflrun.load(path).run(x)`.

Each name is imported on first use. `import tflrun` therefore costs almost nothing, and the command
line can handle Ctrl-C before NumPy loads.
"""

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "CompiledModel",
    "Decoder",
    "Error",
    "InputError",
    "Interpreter",
    "LanguageModel",
    "Model",
    "ModelError",
    "custom_op",
    "load",
    "read",
    "read_stream",
    "set_limits",
]

TYPE_CHECKING = False  # type checkers know this name, and importing `typing` takes milliseconds
if TYPE_CHECKING:
    from tflrun.compiled_model import CompiledModel
    from tflrun.errors import BackendError, Error, InputError, ModelError
    from tflrun.interpreter import Interpreter
    from tflrun.limits import set_limits
    from tflrun.model import Model, load
    from tflrun.ops.custom import custom_op
    from tflrun.processing import Decoder, read, read_stream
    from tflrun.text.language_model import LanguageModel
else:
    _MODULES = {
        "BackendError": "tflrun.errors",
        "CompiledModel": "tflrun.compiled_model",
        "Decoder": "tflrun.processing",
        "Error": "tflrun.errors",
        "InputError": "tflrun.errors",
        "Interpreter": "tflrun.interpreter",
        "LanguageModel": "tflrun.text.language_model",
        "Model": "tflrun.model",
        "ModelError": "tflrun.errors",
        "custom_op": "tflrun.ops.custom",
        "load": "tflrun.model",
        "read": "tflrun.processing",
        "read_stream": "tflrun.processing",
        "set_limits": "tflrun.limits",
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module
        from importlib.util import find_spec

        if name in _MODULES:
            globals()[name] = getattr(import_module(_MODULES[name]), name)
            return globals()[name]
        # A submodule, as in `tflrun.errors.Error`. Importing `__main__` would run a command.
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})
