"""Operators that keep every element, and change only its position."""

import math

from tflrun.errors import InputError, ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.index import clamped
from tflrun.ir.types import INT32, Array
from tflrun.ir.view import View
from tflrun.ops.indexing.indices import require_within
from tflrun.ops.operands import axis_of, mismatch_error
from tflrun.ops.primitives import in_primitives
from tflrun.ops.registry import lowering, operation


def _target(node: Node, x: Array | View, given: Array | None) -> list[int]:
    """Return the new shape, from the shape operand or else the options, with any -1 resolved."""
    if given is not None and given.ndim == 1:
        wanted: list[int] = given.tolist()
    else:
        wanted = list(node.options["new_shape"] or ())
        wanted = [] if wanted == [0] else wanted  # how old converters wrote a scalar
    # If both shapes have a zero, their other extents still determine the -1.
    size = math.prod(filter(None, x.shape)) if 0 in wanted else x.size
    inferred = size // math.prod(extent for extent in wanted if extent > 0)
    shape = [inferred if extent == -1 else extent for extent in wanted]
    if math.prod(shape) != x.size or wanted.count(-1) > 1 or any(extent < 0 for extent in shape):
        raise InputError(f"cannot reshape {list(x.shape)} to {wanted}")
    return shape


@operation("RESHAPE", takes_complex=True)
def reshape(node: Node, x: Array, shape: Array | None = None) -> Array:
    return x.reshape(_target(node, x, shape))


@lowering("RESHAPE")
def lower_reshape(build: Builder, node: Node, x: View, shape: View | None = None) -> View:
    return build.reshape(x, _target(node, x, build.value(shape) if shape else None))


@in_primitives("SQUEEZE", takes_complex=True)
def squeeze(build: Builder, node: Node, x: View) -> View:
    ones = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    dropped = {axis_of(axis, x.ndim) for axis in node.options["squeeze_dims"] or ones}
    if not dropped <= ones:
        raise mismatch_error(node, f"cannot squeeze the axes {sorted(dropped)} of {list(x.shape)}")
    return build.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


@in_primitives("EXPAND_DIMS", takes_complex=True)
def expand_dims(build: Builder, node: Node, x: View, axis: View) -> View:
    return x.expand(axis_of(build.value(axis).item(), x.ndim + 1))


@in_primitives("TRANSPOSE", takes_complex=True)
def transpose(build: Builder, node: Node, x: View, order: View) -> View:
    return x.transpose(build.integers(order))


@in_primitives("REVERSE_V2")
def reverse(build: Builder, node: Node, x: View, axes: View) -> View:
    flipped = {axis_of(axis, x.ndim) for axis in build.integers(axes)}
    return x.slice(*(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim)))


@in_primitives("REVERSE_SEQUENCE")
def reverse_sequence(build: Builder, node: Node, x: View, lengths: View) -> View:
    time, batch = (axis_of(node.options[name], x.ndim) for name in ("seq_dim", "batch_dim"))
    if time == batch or lengths.shape != (x.shape[batch],):
        raise ModelError(f"{lengths.size} lengths do not fit axis {batch} of {list(x.shape)}")
    require_within(build, lengths, x.shape[time] + 1)

    def element(at: Position) -> Expr:
        mirrored = lengths[at[batch]].cast(INT32) - 1 - at[time]
        step = clamped(where(mirrored < 0, at[time], mirrored), 0, x.shape[time] - 1)
        return x[(*at[:time], step, *at[time + 1 :])]

    return build.map(x.shape, x.dtype, element)
