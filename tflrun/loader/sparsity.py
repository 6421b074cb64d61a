"""Expands a sparse constant to a dense array."""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.types import Array, Shape
from tflrun.loader.flatbuffer import Table

_INDEX_TYPES: dict[int, type[np.generic]] = {1: np.int32, 2: np.uint16, 3: np.uint8}


def densify(values: Array, shape: Shape, sparsity: Table) -> Array:
    """Expand the stored values of a sparse tensor, given its SparsityParameters table."""
    try:
        return _scatter(values, shape, sparsity)
    except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"its sparse encoding is inconsistent ({error})") from error


def _scatter(values: Array, shape: Shape, sparsity: Table) -> Array:
    order, blocked_axes, levels = sparsity.integers(0), sparsity.integers(1), sparsity.tables(2)
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked_axes))) or len(levels) != len(order):
        raise ValueError("the traversal order does not match the shape")

    # One column per level walked so far, one row per stored path.
    columns: list[Array] = []
    paths = 1
    for level in levels:
        if level.integer(0, "b") == 0:
            extent = level.integer(1)
            # Every path ends at a stored value, or at a segment of a later level.
            if max(paths, 1) * extent > values.size + len(sparsity.content):
                raise ValueError("a level is larger than what is stored")
            children, indices = np.full(paths, extent), np.tile(np.arange(extent), paths)
        else:
            children, indices = np.diff(_index_vector(level, 2)), _index_vector(level, 4)
            if len(children) != paths or children.sum() != len(indices):
                raise ValueError("the segments do not match the indices")
        columns = [*(np.repeat(column, children) for column in columns), indices]
        paths = len(indices)

    position = [columns[order.index(axis)] for axis in range(rank)]
    for block, axis in enumerate(blocked_axes):
        level_index = order.index(rank + block)
        position[axis] = position[axis] * levels[level_index].integer(1) + columns[level_index]
    dense = np.zeros(shape, values.dtype)
    dense.flat[np.ravel_multi_index(position, shape)] = values[:paths].reshape(paths)
    return dense


def _index_vector(level: Table, field: int) -> Array:
    vector = level.table(field + 1)
    if vector is None:
        raise ValueError("an index vector is missing")
    return vector.array(0, _INDEX_TYPES[level.integer(field, "B")]).astype(np.int64)
