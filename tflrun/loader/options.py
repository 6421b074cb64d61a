"""Turns any operator's option table into a dictionary with the schema's field names."""

import re
import struct
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from tflrun.errors import ModelError
from tflrun.loader.flatbuffer import Table
from tflrun.loader.schema import NEWER_FIELDS, enum_names, field_count, generated

# The fields of Operator that hold a union's type; the table itself is the next field.
_UNIONS = {3: "BuiltinOptions", 11: "BuiltinOptions2"}
# The option tables that are not named after their operator, and the operators that use each.
_SHARED_TABLES = {
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "RandomOptions": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "ReducerOptions": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
_ZEROS = memoryview(struct.pack("<HHi", 4, 4, 4))  # a table at byte 4, with no fields


def read_options(op: str, operator: Table) -> Mapping[str, Any]:
    """Read an operator's options. As in LiteRT, an absent or mismatched table gives zeros."""
    name = table_name(op)
    if name is None:
        return {}
    for field, union in _UNIONS.items():
        stored = enum_names(union).get(operator.integer(field, "B"))
        if stored == name and (table := operator.table(field + 1)):
            return _read_table(name, table)
    return {key: type(value)() for key, value in _read_table(name, Table(_ZEROS, 4)).items()}


@cache
def table_name(op: str) -> str | None:
    """Return the name of a builtin operator's option table, or None if it has none."""
    shared = (name for name, users in _SHARED_TABLES.items() if op in users.split())
    wanted = f"{op.replace('_', '').lower()}options"
    known = (name for union in _UNIONS.values() for name in enum_names(union).values())
    return next(shared, None) or next((name for name in known if name.lower() == wanted), None)


def _read_table(name: str, table: Table) -> dict[str, Any]:
    if name == "StablehloCaseOptions":  # the `tflite` package lacks this table
        return {"branch_subgraph_indices": table.integers(0)}
    for field in range(field_count(name), table.field_count):
        newer = NEWER_FIELDS.get((name, field))
        if table.has(field) and (newer is None or table.raw(field)):
            raise ModelError(f"{name}.{newer or f'field {field}'} is set, and is not supported")
    options = generated(name)()
    try:
        options.Init(table.content, table.position)
        values = {field: read(options) for field, read in _fields(name).items()}
    except (struct.error, TypeError, ValueError, IndexError) as error:
        raise ModelError(f"the file is damaged: a {name} table cannot be read") from error
    table.count_read(sum(len(value) for value in values.values() if isinstance(value, tuple | str)))
    return values


@cache
def _fields(name: str) -> dict[str, Callable[[Any], Any]]:
    """Return a reader for each field of a table, found from the methods of its generated class."""
    methods = {key: value for key, value in vars(generated(name)).items() if callable(value)}
    helpers = {f"{key}{suffix}" for key in methods for suffix in ("AsNumpy", "Length", "IsNone")}
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", key).lower(): _reader(key, f"{key}AsNumpy" in methods)
        for key in methods
        if key != "Init" and key not in helpers
    }


def _reader(method: str, vector: bool) -> Callable[[Any], Any]:
    def read_vector(options: Any) -> Any:
        if getattr(options, f"{method}IsNone")():
            return ()
        return tuple(getattr(options, f"{method}AsNumpy")().tolist())

    def read_scalar(options: Any) -> Any:
        value = getattr(options, method)()
        if value is None or isinstance(value, bytes):
            return (value or b"").decode(errors="backslashreplace")
        return value

    return read_vector if vector else read_scalar
