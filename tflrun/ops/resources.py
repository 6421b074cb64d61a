"""Resource variables and hash tables. A handle is a tensor that holds its resource's name.

Most variables never get here: `compiler/graph/variables.py` turns them into state on the device.
"""

from collections.abc import Hashable
from itertools import repeat

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Node
from tflrun.ir.types import INT64, STRING, Array
from tflrun.ops.registry import Runtime, operation


@operation("VAR_HANDLE")
def var_handle(node: Node) -> Array:
    container, name = node.options["container"], node.options["shared_name"]
    return _handle(f"variable {name!r}" + (f" of {container!r}" if container else ""), node)


@operation("READ_VARIABLE", effects=True, idempotent=True, steers=True)
def read_variable(runtime: Runtime, node: Node, handle: Array) -> Array:
    value: Array | None = runtime.resources.get(_key("variable", handle))
    if value is None:
        raise ModelError("the variable is read before anything is assigned to it")
    return value


@operation("ASSIGN_VARIABLE", effects=True, steers=True)
def assign_variable(runtime: Runtime, node: Node, handle: Array, value: Array) -> list[Array]:
    kept = runtime.resources[_key("variable", handle)] = value.copy()
    kept.flags.writeable = False
    return []


@operation("HASHTABLE")
def hashtable(node: Node) -> Array:
    return _handle(f"table {node.options['table_id']}", node)


@operation("HASHTABLE_IMPORT", effects=True, idempotent=True)
def hashtable_import(
    runtime: Runtime, node: Node, handle: Array, keys: Array, values: Array
) -> list[Array]:
    """Fill a table. As in LiteRT, later imports and repeated keys are ignored."""
    if keys.shape != values.shape:
        raise ModelError(f"keys {list(keys.shape)} do not match values {list(values.shape)}")
    if _key("table", handle) not in runtime.resources:
        pairs = zip(keys.ravel().tolist()[::-1], values.ravel().tolist()[::-1], strict=True)
        runtime.resources[_key("table", handle)] = (keys.dtype, values.dtype), dict(pairs)
    return []


@operation("HASHTABLE_FIND", effects=True, idempotent=True)
def hashtable_find(
    runtime: Runtime, node: Node, handle: Array, keys: Array, default: Array
) -> Array:
    if not (imported := runtime.resources.get(_key("table", handle))):
        raise ModelError("the table is searched before anything is imported into it")
    types, table = imported
    if types != (keys.dtype, default.dtype):
        raise ModelError("the keys or the default differ in type from those of the table")
    found = map(table.get, keys.ravel().tolist(), repeat(default.item(0)))
    return np.fromiter(found, default.dtype, keys.size).reshape(keys.shape)


@operation("HASHTABLE_SIZE", effects=True)
def hashtable_size(runtime: Runtime, node: Node, handle: Array) -> Array:
    _, table = runtime.resources.get(_key("table", handle), (None, {}))
    return np.array([len(table)], INT64)


def _handle(name: str, node: Node) -> Array:
    return np.full((1,) * len(node.output.shape), name, STRING)


def _key(kind: str, handle: Array) -> Hashable:
    if handle.size != 1:
        raise ModelError(f"a handle must be one value, not {handle.size}")
    return kind, handle.item()
