"""Access to the schema in the `tflite` package, plus the names that are newer than that package."""

import importlib.util
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

from tflrun.errors import Error

# What LiteRT's schema has gained since the package's release.
_NEWER = {
    "BuiltinOperator": {209: "STABLEHLO_CASE"},
    "BuiltinOptions2": {23: "StablehloCaseOptions"},
    "TensorType": {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"},
}
# Newer option fields, by table and position. Each is a vector of bytes.
NEWER_FIELDS = {("FullyConnectedOptions", 5): "quant_spec"}


def generated(name: str) -> Any:
    """Return one of the package's generated classes."""
    return getattr(_module(name), name)


@cache
def field_count(table: str) -> int:
    """Return how many fields the package knows a table to have. It only tells that to a builder."""
    counts: list[int] = []
    getattr(_module(table), f"{table}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


@cache
def _module(name: str) -> ModuleType:
    """Load one module of the package. `import tflite` would load all 190 at every start."""
    package = importlib.util.find_spec("tflite")
    spec = package and PathFinder.find_spec(f"tflite.{name}", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise Error("the Python package `tflite` is missing or too old: reinstall tflrun")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def enum_names(enum: str) -> dict[int, str]:
    members = vars(generated(enum)).items()
    return {code: name for name, code in members if name[0] != "_"} | _NEWER.get(enum, {})
