"""A mixture of experts, as one custom operator."""

from collections.abc import Callable
from dataclasses import replace

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, clamped
from tflrun.ir.reduction import reduce
from tflrun.ir.types import FLOAT32, INT8, INT32
from tflrun.ir.view import View
from tflrun.ops.elementwise.activations import gelu
from tflrun.ops.indexing.indices import require_within, take
from tflrun.ops.primitives import in_primitives
from tflrun.ops.reduce_axes import reduce_axes

_SIZES = ("num_experts", "num_active_experts", "model_dim", "hidden_dim")
_OPERANDS_PER_MATRIX = {"fp32": 1, "int8": 2, "int4": 2}  # integer weights come with scales

# Takes an output channel, an expert and an input channel.
Weight = Callable[[Index, Index, Index], Expr]


@in_primitives("moe", custom=True)
def mixture_of_experts(
    build: Builder, node: Node, x: View, shares: View, chosen: View, *constants: View
) -> View:
    """Send each token through its chosen experts, and sum their results, weighted by `shares`.

    An expert computes down(gelu(gate(x)) * up(x)). `constants` are those three matrices and a scale
    for each expert. The products index the matrices by the choice, so no other expert is read.
    """
    experts, active, width, hidden = _sizes(node)
    gate, up, down = _weights(build, node, constants[:-1])
    tokens = x.size // width
    if (x.dtype, shares.dtype, chosen.dtype) != (FLOAT32, FLOAT32, INT32):
        raise ModelError("it takes float32 tokens and weights of experts, and int32 choices")
    chosen = build.reshape(chosen, (tokens, active))
    chosen = build.apply(lambda index: where(index < 0, index + experts, index), chosen)
    require_within(build, chosen, experts)

    def product(rows: View, weight: Weight, outputs: int) -> View:
        def element(at: Position) -> Expr:
            expert = clamped(chosen[at[:2]], 0, experts - 1)
            return reduce(
                "add", rows.shape[2], lambda r: rows[(*at[:2], r)] * weight(at[2], expert, r)
            )

        return build.map((tokens, active, outputs), FLOAT32, element)

    activation = replace(node, options={"approximate": _is_approximate(node)})
    rows = build.reshape(x, (tokens, 1, width)).broadcast((tokens, active, width))
    gates, ups = product(rows, gate, hidden), product(rows, up, hidden)
    gated = build.apply(lambda g, u: gelu.plain(activation, g) * u, gates, ups)
    scales = take(build, build.reshape(constants[-1], (experts,)), chosen)
    shares = build.apply(lambda a, b: a * b, build.reshape(shares, chosen.shape), scales)
    results = product(gated, down, width)
    total = reduce_axes(build, "add", [1], lambda y, share: y * share, results, shares.expand(2))
    return build.reshape(total, x.shape)


def _sizes(node: Node) -> list[int]:
    for name in _SIZES:
        if not isinstance(size := node.options.get(name), int) or size < 1:
            raise ModelError(f"its option {name} must be a positive integer, not {size!r}")
    return [node.options[name] for name in _SIZES]


def _is_approximate(node: Node) -> bool:
    if (activation := node.options.get("activation", "gelu")) not in ("gelu", "gelu_tanh"):
        raise ModelError(f"its activation must be gelu or gelu_tanh, not {activation!r}")
    return bool(activation == "gelu_tanh")


def _weights(build: Builder, node: Node, operands: tuple[View, ...]) -> list[Weight]:
    """Return the gate, up and down matrices. Each is stored as [outputs, experts, inputs]."""
    experts, _, width, hidden = _sizes(node)
    kind = node.options.get("weight_type")
    if (step := _OPERANDS_PER_MATRIX.get(str(kind))) is None:
        raise ModelError(f"its weight_type must be fp32, int8 or int4, not {kind!r}")
    if len(operands) != 3 * step:
        raise ModelError(f"with {kind} weights it takes {4 + 3 * step} operands")

    def weight(at: int, outputs: int, depth: int) -> Weight:
        stored = operands[at]
        if stored.dtype != (FLOAT32 if kind == "fp32" else INT8):
            raise ModelError(f"its weight_type is {kind}, but a matrix is {stored.dtype}")
        in_pairs = kind == "int4" and 2 * stored.size == outputs * experts * depth
        values = build.reshape(stored, (outputs, experts, depth // 2 if in_pairs else depth))
        if kind == "fp32":
            return lambda *position: values[position]
        blocks = operands[at + 1].size // (outputs * experts)
        scales = build.reshape(operands[at + 1], (outputs, experts, blocks))

        def dequantized(output: Index, expert: Index, r: Index) -> Expr:
            value = values[output, expert, r // 2 if in_pairs else r].cast(INT32)
            if in_pairs:  # an INT8 tensor with two weights in each byte, the low bits first
                value = where(equal(r % 2, 0), ((value & 15) ^ 8) - 8, value >> 4)
            return value.cast(FLOAT32) * scales[output, expert, r // (depth // blocks)]

        return dequantized

    return [
        weight(0, hidden, width),
        weight(step, hidden, width),
        weight(2 * step, width, hidden),
    ]
