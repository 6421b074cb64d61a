"""Scaled dot-product attention, as one custom operator."""

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import exp, tanh
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32
from tflrun.ir.view import View
from tflrun.ops.operands import mismatch_error
from tflrun.ops.primitives import in_primitives
from tflrun.ops.reduce_axes import reduce_axes

_SWAP_TOKENS_AND_HEADS = (0, 2, 1, 3)


@in_primitives("odml.scaled_dot_product_attention", custom=True)
def attention(
    build: Builder,
    node: Node,
    query: View,
    key: View,
    value: View,
    mask: View | None = None,
    _ignored: View | None = None,  # some files have a fifth operand, which LiteRT does not read
) -> View:
    """Compute softmax(scale * query @ key.T + mask) @ value over [batch, tokens, heads, depth].

    Consecutive query heads share a key head when the keys have fewer. Such a group becomes the
    rows of one product, so keys and values are never repeated.
    """
    _check_operands(node, query, key, value)
    batch, tokens, heads, depth = query.shape
    _, keys, groups, _ = key.shape
    rows = heads // groups * tokens

    query = build.reshape(query.transpose(_SWAP_TOKENS_AND_HEADS), (batch, groups, rows, depth))
    products = build.matmul(query, key.transpose(_SWAP_TOKENS_AND_HEADS))
    scores = build.reshape(products, (batch, heads, tokens, keys))
    scores = build.apply(lambda product: _score(node, product, depth), scores)
    if mask is not None:
        scores = build.apply(lambda score, bias: score + bias, scores, mask.broadcast(scores.shape))
    shares = build.reshape(_softmax(build, scores), products.shape)
    mixed = build.matmul(shares, value.transpose((0, 2, 3, 1)))
    mixed = build.reshape(mixed, (batch, heads, tokens, value.shape[3]))
    return mixed.transpose(_SWAP_TOKENS_AND_HEADS)


def _check_operands(node: Node, query: View, key: View, value: View) -> None:
    for tensor in filter(None, node.inputs[:4]):
        if tensor.dtype != FLOAT32:
            raise ModelError(f"it takes float32 operands, not {tensor.dtype}")
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[1:3] == value.shape[1:3]
        and query.shape[3] == key.shape[3]
        and key.shape[2] > 0
        and query.shape[2] % key.shape[2] == 0
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise mismatch_error(node, f"the shapes of its query, key and value do not fit: {shapes}")


def _score(node: Node, product: Expr, depth: int) -> Expr:
    """Scale a product, and soft-cap it with tanh if `logit_cap` is set."""
    score = product * float(node.options.get("scale", depth**-0.5))
    cap = float(node.options.get("logit_cap", 0))
    return tanh(score / cap) * cap if cap else score


def _softmax(build: Builder, scores: View) -> View:
    tops = reduce_axes(build, "max", [-1], lambda score: score, scores)
    totals = reduce_axes(build, "add", [-1], lambda score, top: exp(score - top), scores, tops)
    return build.apply(lambda s, top, total: exp(s - top) * (1 / total), scores, tops, totals)
