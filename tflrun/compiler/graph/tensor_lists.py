"""Recognizes writes to a tensor list, which TensorFlow's converter expresses with slices.

It turns `list[i] = item` into `concatenate(list[:i], item, list[i + 1:])`. The shapes of those
slices change in every iteration of a loop. As one operator, the write has fixed shapes, and
`in_place.py` can make it touch only the item.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ops.registry import Rewritten

_MOST_DEPTH = 16  # of the arithmetic on an index


class _Entry(NamedTuple):
    """An element of a vector of integers: a scalar tensor, if any, plus a constant."""

    base: Tensor | None
    offset: int


def rewrite_tensor_lists(graph: Graph) -> None:
    """Replace each such CONCATENATION. The operators that only fed it count as folded."""
    makers = {t: node for node in graph.nodes if type(node) is Node for t in node.outputs}
    unused: list[Tensor | None] = []
    for position, node in enumerate(graph.nodes):
        if operands := _list_write(node, makers):
            from tflrun.ops.tensor_list import SET_ITEM

            graph.nodes[position] = Rewritten.of(node, SET_ITEM, operands)
            unused += node.inputs
    if not unused:
        return
    uses = Counter(tensor for node in graph.nodes for tensor in node.inputs)
    uses.update([*graph.outputs, *(slot.after for slot in graph.state)])
    dead = set()
    while unused:
        maker = makers.get(tensor) if (tensor := unused.pop()) else None
        if maker and maker not in dead and not any(uses[output] for output in maker.outputs):
            dead.add(maker)
            uses.subtract(maker.inputs)
            unused += maker.inputs
    graph.folded += [node for node in graph.nodes if node in dead]
    graph.nodes = [node for node in graph.nodes if node not in dead]


def _list_write(node: Node, makers: Mapping[Tensor, Node]) -> tuple[Tensor, ...] | None:
    """Return the list, the item and the index, if this operator writes one item of a list."""
    if type(node) is not Node or node.op != "CONCATENATION" or len(node.inputs) != 3:
        return None
    if None in node.inputs or any(node.options.values()) or len(node.outputs) != 1:
        return None  # the axis must be 0, and there may be no activation
    before, item, after = (node.input(position) for position in range(3))
    head, tail = _slice_operands(makers.get(before)), _slice_operands(makers.get(after))
    if head is None or tail is None or head[0] is not tail[0]:
        return None
    if len({_encoding(x) for x in (head[0], before, item, after, node.output)}) > 1:
        return None
    bounds = [_entries(vector, makers) for vector in (*head[1:], *tail[1:])]
    if not bounds[1] or (index := bounds[1][0].base) is None or item.dtype.kind not in "biuf":
        return None
    zeros, to_end = ([_Entry(None, n)] * len(bounds[1]) for n in (0, -1))
    wanted = [zeros, [_Entry(index, 0), *to_end[1:]], [_Entry(index, 1), *zeros[1:]], to_end]
    return (head[0], item, index) if bounds == wanted else None


def _slice_operands(node: Node | None) -> list[Tensor] | None:
    operands = list(filter(None, node.inputs)) if node and node.op == "SLICE" else []
    return operands if len(operands) == 3 else None


def _encoding(tensor: Tensor) -> object:
    scales = tensor.quantization
    return tensor.dtype, scales and (scales.scales.tobytes(), scales.zero_points.tobytes())


def _entries(tensor: Tensor | None, makers: Mapping[Tensor, Node], depth: int = 0) -> list[_Entry]:
    """Return a scalar's or a vector's elements, or an empty list if they cannot be told."""
    if tensor is None or tensor.dtype.kind != "i" or tensor.quantization or depth > _MOST_DEPTH:
        return []
    if tensor.data is not None:
        small = tensor.data.size <= _MOST_DEPTH
        return [_Entry(None, int(number)) for number in tensor.data.flat] if small else []
    node = makers.get(tensor)
    if node and node.op in ("RESHAPE", "EXPAND_DIMS") and node.inputs:
        return _entries(node.inputs[0], makers, depth + 1)
    if node and node.op in ("CONCATENATION", "PACK") and not depth:
        parts = [_entries(operand, makers, 1) for operand in node.inputs]
        return [entry for part in parts for entry in part] if all(parts) else []
    if node and node.op == "ADD" and not node.options.get("fused_activation_function"):
        known = [t for t in node.inputs if t and t.data is not None and t.data.size == 1]
        others = [t for t in node.inputs if t not in known]
        if len(known) == len(others) == 1 and (added := _entries(known[0], makers)):
            entries = _entries(others[0], makers, depth + 1)
            return [_Entry(base, offset + added[0].offset) for base, offset in entries]
    return [_Entry(tensor, 0)] if tensor.shape in ((), (1,)) else []
