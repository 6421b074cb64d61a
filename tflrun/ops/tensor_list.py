"""Writing an item of a tensor list. No file has this operator: `rewrite_tensor_lists` makes it."""

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.graph import Node
from tflrun.ir.index import clamped
from tflrun.ir.view import View
from tflrun.ops.indexing.indices import require_within
from tflrun.ops.movement.parts import join
from tflrun.ops.primitives import reference_of
from tflrun.ops.registry import Operation


def set_item(build: Builder, node: Node, items: View, item: View, index: View) -> View:
    """Return `concatenate(items[:index], item, items[index + 1:])`."""
    fits = item.ndim == items.ndim > 0 and item.shape[1:] == items.shape[1:]
    if index.size != 1 or not fits:
        raise ModelError(f"an item of shape {list(item.shape)} does not fit {list(items.shape)}")
    index = build.reshape(index, ())
    require_within(build, index, items.shape[0])
    if item.shape[0] != 1 or index.data is not None:
        (at,) = build.integers(index)
        return join(build, [items.slice(slice(at)), item, items.slice(slice(at + 1, None))], 0)
    row = clamped(index[()], 0, items.shape[0] - 1)

    def element(at: Position) -> Expr:
        return item.get([at[0] - row, *at[1:]], items[at])

    return build.map(items.shape, items.dtype, element)


SET_ITEM = Operation("", reference_of(set_item), set_item)
