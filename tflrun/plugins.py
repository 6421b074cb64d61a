"""Imports a user's plugin, which registers custom operators."""

import importlib
import os
import runpy
from functools import cache

from tflrun.errors import InputError


@cache
def load_plugin(name: str) -> None:
    """Run a Python file, or import a module by name. Each is loaded only once."""
    try:
        if name.lower().endswith(".py") or os.path.isfile(name):
            runpy.run_path(name, run_name="tflrun_plugin")
        else:
            importlib.import_module(name)
    except Exception as error:
        raise InputError(f"cannot load plugin {name}: {type(error).__name__}: {error}") from error
