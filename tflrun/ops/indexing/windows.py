"""StableHLO's general forms of pooling, gathering and scattering, on windows of any rank."""

import math
from collections.abc import Sequence

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr, binary
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, as_index, clamped, ravel, unravel
from tflrun.ir.reduction import Combine, identity, reduce
from tflrun.ir.types import BOOL, INT32, DType, ceil_div
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.indexing.indices import scatter_combine, scatter_replace
from tflrun.ops.movement.parts import pad_and_dilate
from tflrun.ops.operands import axis_of, scalar
from tflrun.ops.primitives import in_primitives

# Keyed by the schema's ReduceWindowFunction, and by the name of a region's operator. PyTorch's
# converter puts builtin operators in a region.
_COMBINERS: dict[int | str, Combine] = {
    1: "add", "STABLEHLO_ADD": "add", "ADD": "add",
    2: "mul", "STABLEHLO_MULTIPLY": "mul", "MUL": "mul",
    3: "min", "STABLEHLO_MINIMUM": "min", "MINIMUM": "min",
    4: "max", "STABLEHLO_MAXIMUM": "max", "MAXIMUM": "max",
    5: "min", "STABLEHLO_AND": "min", "LOGICAL_AND": "min",
    6: "max", "STABLEHLO_OR": "max", "LOGICAL_OR": "max",
}  # fmt: skip
_LOGICAL = (5, 6, "STABLEHLO_AND", "STABLEHLO_OR", "LOGICAL_AND", "LOGICAL_OR")


def _combiner(name: int | str, dtype: DType) -> Combine:
    if name not in _COMBINERS or (name in _LOGICAL and dtype != BOOL):
        raise ModelError(f"combining {dtype} by {name or 'nothing'} is not supported")
    combine = _COMBINERS[name]
    if dtype == BOOL:
        return "max" if combine in ("add", "max") else "min"
    return combine


def _region(node: Node) -> str:
    """Return the operators of the node's region as text. A supported region has at most one."""
    assert node.region is not None
    steps = node.region.nodes
    if any(step.options.get("fused_activation_function") for step in steps):
        raise ModelError("its region cannot have a fused activation")
    return " and ".join(step.op for step in steps)


def _reduce_windows(
    build: Builder, combine: Combine, x: View, start: Expr, *geometry: Sequence[int]
) -> View:
    """Reduce each window of x. `geometry` is the window's sizes, strides and dilations."""
    if any(len(numbers) != x.ndim or min(numbers, default=1) < 1 for numbers in geometry):
        raise ModelError(f"its window does not fit a tensor of rank {x.ndim}")
    sizes, strides, dilations = geometry
    shape = [
        max(ceil_div(extent - (size - 1) * dilation, stride), 0)
        for extent, size, stride, dilation in zip(x.shape, *geometry, strict=True)
    ]

    def element(at: Position) -> Expr:
        def tap(step: Index) -> Expr:
            axes = zip(at, strides, unravel(step, tuple(sizes)), dilations, strict=True)
            return x[[i * stride + offset * dilation for i, stride, offset, dilation in axes]]

        return binary(combine, start, reduce(combine, math.prod(sizes), tap))

    return build.map_like(x, tuple(shape), element)


@in_primitives("REDUCE_WINDOW")
def reduce_window(build: Builder, node: Node, x: View, start: View, *geometry: View) -> View:
    combine = _combiner(node.options["reduce_function"], x.dtype)
    return _reduce_windows(build, combine, x, scalar(build, start), *map(build.integers, geometry))


@in_primitives("STABLEHLO_REDUCE_WINDOW")
def stablehlo_reduce_window(build: Builder, node: Node, x: View, start: View) -> View:
    sizes, strides, dilations, spread = (
        node.options[name] or (1,) * x.ndim
        for name in ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    )
    padding, first = node.options["padding"] or (0, 0) * x.ndim, scalar(build, start)
    x = pad_and_dilate(build, x, list(zip(padding[::2], padding[1::2], strict=True)), first, spread)
    combine = _combiner(_region(node), x.dtype)
    return _reduce_windows(build, combine, x, first, sizes, strides, dilations)


def _index_vectors(node: Node, indices: View) -> View:
    """Return the indices transposed so that each index vector lies along the last axis."""
    axis = node.options["index_vector_dim"]
    if axis == indices.ndim:
        return indices.expand(-1)
    axis = axis_of(axis, indices.ndim)
    return indices.transpose([*range(axis), *range(axis + 1, indices.ndim), axis])


def _position(
    at: Position,
    vectors: View,
    window_axes: Sequence[int],
    dropped_axes: Sequence[int],
    indexed_axes: Sequence[int],
    start_ranges: Sequence[tuple[int, int]],
) -> list[Index]:
    """Return the operand position that element `at` of a batch of windows refers to.

    The `window_axes` of `at` give the offset within a window, which lacks the operand's
    `dropped_axes`. Its other axes select an index vector. That vector gives the window's start on
    the `indexed_axes`, and is clamped to `start_ranges`.
    """
    batch = [index for axis, index in enumerate(at) if axis not in window_axes]
    position = [at[axis] for axis in window_axes]
    for axis in sorted(dropped_axes):
        position.insert(axis, as_index(0))
    for entry, axis in enumerate(indexed_axes):
        position[axis] += clamped(vectors[(*batch, entry)], *start_ranges[axis])
    return position


@in_primitives("STABLEHLO_GATHER")
def stablehlo_gather(build: Builder, node: Node, x: View, indices: View) -> View:
    """Gather windows. One that would reach outside x is moved back inside."""
    vectors, sizes = _index_vectors(node, indices), node.options["slice_sizes"]
    window_axes, dropped, indexed = (
        node.options[name] for name in ("offset_dims", "collapsed_slice_dims", "start_index_map")
    )
    ranges = [(0, extent - size) for extent, size in zip(x.shape, sizes, strict=True)]
    if any(low > high for low, high in ranges):
        raise ModelError(f"windows of {list(sizes)} do not fit {list(x.shape)}")
    shape = list(vectors.shape[:-1])
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    for axis, size in zip(window_axes, kept, strict=True):
        shape.insert(axis, size)
    check_tensor(shape, x.dtype.itemsize)
    return build.map(
        shape, x.dtype, lambda at: x[_position(at, vectors, window_axes, dropped, indexed, ranges)]
    )


@in_primitives("STABLEHLO_SCATTER")
def stablehlo_scatter(build: Builder, node: Node, x: View, indices: View, updates: View) -> View:
    """Scatter windows, dropping elements that fall outside. An empty region means replace."""
    vectors = _index_vectors(node, indices)
    window_axes, dropped, indexed = (
        node.options[name]
        for name in ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
    )
    ranges = [(-extent, extent) for extent in x.shape]  # a window at either limit lies outside x

    def target(at: Position) -> Expr:
        position = _position(at, vectors, window_axes, dropped, indexed, ranges)
        return where(x.contains(position), ravel(position, x.shape), -1)

    targets = build.map(updates.shape, INT32, target)
    if not _region(node):
        return scatter_replace(build, targets, updates, x)
    combine = _combiner(_region(node), x.dtype)
    combined = scatter_combine(
        build, combine, targets, updates, x.size, identity(combine, x.dtype).payload
    )
    return build.apply(lambda a, b: binary(combine, a, b), x, build.reshape(combined, x.shape))
