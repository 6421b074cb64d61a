"""Imports a user's code, for the operators that it registers."""

import importlib
import os
import runpy
from functools import cache

from tflrun.errors import InputError


@cache
def load_plugin(name: str) -> None:
    """`name` is a Python file, or a module that can be imported."""
    try:
        if name.lower().endswith(".py") or os.path.isfile(name):
            runpy.run_path(name, run_name="tflrun_plugin")
        else:
            importlib.import_module(name)
    except Exception as error:
        raise InputError(f"cannot load plugin {name}: {type(error).__name__}: {error}") from error
