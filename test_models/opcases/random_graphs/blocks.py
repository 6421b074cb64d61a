"""The blocks of a random graph. Each takes an NHWC tensor, and returns another.

Every operator here is continuous, so a rounding error in a float graph stays small.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..builder import SAME, VALID
from ..ir import Tensor
from .net import MAX_CHANNELS, MAX_ELEMENTS, MAX_MULTIPLY_ADDS, MAX_SIDE, Net, magnitude, pixels

Build = Callable[[Net, Tensor], Tensor]
_ALL = "float32 int8 uint8 int16"


@dataclass(frozen=True)
class Block:
    build: Build
    weight: int  # how often it is drawn, relative to the other blocks of its list
    operators: int  # the most that it adds
    dtypes: str  # those that LiteRT computes correctly


LAYERS: list[Block] = []
EPILOGUES: list[Block] = []  # elementwise, so a backend fuses them into the layer before


def block(
    blocks: list[Block], weight: int, operators: int = 1, dtypes: str = _ALL
) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        blocks.append(Block(build, weight, operators, dtypes))
        return build

    return register


def _kernel(net: Net) -> tuple[int, int]:
    return net.b.pick(*[(3, 3)] * 5, (5, 5), (2, 2), (1, 3), (3, 1), (2, 5), (7, 7), (1, 7))


def _growth(x: Tensor, axis: int) -> int:
    """How much longer the axis can be within the budgets."""
    most = MAX_CHANNELS if axis == 3 else MAX_SIDE
    return max(0, min(most, MAX_ELEMENTS * x.shape[axis] // x.data.size) - x.shape[axis])


@block(LAYERS, 10)
def conv(net: Net, x: Tensor) -> Tensor:
    kernel = (1, 1) if net.chance(0.3) else _kernel(net)
    groups = net.b.pick(*[1] * 8, *(n for n in (2, 3) if x.shape[3] % n == 0))
    depth = x.shape[3] // groups
    outputs = net.outputs(pixels(x), kernel[0] * kernel[1] * depth)
    weights = net.weights(x, (max(1, outputs // groups) * groups, *kernel, depth))
    return net.op("CONV_2D", x, *weights, **net.window(x, kernel, dilates=True))


@block(LAYERS, 8)
def depthwise(net: Net, x: Tensor) -> Tensor:
    kernel = _kernel(net)
    multiplier = min(net.b.pick(1, 1, 1, 1, 2, 3), 1 + _growth(x, 3) // x.shape[3])
    weights = net.weights(x, (1, *kernel, x.shape[3] * multiplier), 3)
    options = net.window(x, kernel, dilates=True)
    return net.op("DEPTHWISE_CONV_2D", x, *weights, depth_multiplier=multiplier, **options)


@block(LAYERS, 6)
def pool(net: Net, x: Tensor) -> Tensor:
    height, width = _kernel(net)
    name, options = net.b.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), net.window(x, (height, width))
    return net.op(name, x, filter_height=height, filter_width=width, **options)


@block(LAYERS, 3)
def transpose_conv(net: Net, x: Tensor) -> Tensor:
    b = net.b
    kernel = b.pick((2, 2), (3, 3), (4, 4), (2, 3), (1, 3))
    strides = [min(b.pick(1, 2, 2, 3), MAX_SIDE // n) for n in x.shape[1:3]]
    size = [(n - 1) * s + k for n, s, k in zip(x.shape[1:3], strides, kernel, strict=True)]
    padding = VALID if max(size) <= MAX_SIDE and b.flip() else SAME
    if padding == SAME:
        size = [n * s - b.between(0, s - 1) for n, s in zip(x.shape[1:3], strides, strict=True)]
    outputs = net.outputs(x.shape[0] * size[0] * size[1], kernel[0] * kernel[1] * x.shape[3])
    weights, bias = net.weights(x, (outputs, *kernel, x.shape[3]))
    operands = [b.ints([x.shape[0], *size, outputs]), weights, x, *([bias] if b.flip() else [])]
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1], **net.clamp()}
    return net.op("TRANSPOSE_CONV", *operands, **options)


@block(LAYERS, 2)
def dense(net: Net, x: Tensor) -> Tensor:
    weights, bias = net.weights(x, (net.outputs(pixels(x), x.shape[3]), x.shape[3]))
    operands = (x, weights, bias if net.chance(0.8) else None)
    return net.op("FULLY_CONNECTED", *operands, keep_num_dims=True, **net.clamp())


@block(LAYERS, 1, operators=2)
def dense_over_rows(net: Net, x: Tensor) -> Tensor:
    """A long sum with few rows, as in a classifier's head."""
    rows, depth = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
    y = net.op("FULLY_CONNECTED", x, *net.weights(x, (net.outputs(rows, depth), depth)))
    return net.op("RESHAPE", y, net.b.ints([*x.shape[:2], 1, -1]))


@block(LAYERS, 2, dtypes="float32 int8 int16")
def matmul(net: Net, x: Tensor) -> Tensor:
    """The right operand is a constant or an input, and is shared or has a batch axis."""
    b = net.b
    adj_x, adj_y = net.chance(0.25), b.flip()
    depth = x.shape[2 if adj_x else 3]
    columns = net.outputs(x.data.size // depth, depth)
    batch = x.shape[1:2] if b.flip() and x.shape[1] * columns * depth <= MAX_ELEMENTS else ()
    limit = (3 / depth) ** 0.5 / magnitude(x)
    matrix = (columns, depth) if adj_y else (depth, columns)
    y = b.data((*batch, *matrix), (-limit, limit), const=b.flip())
    return net.op("BATCH_MATMUL", x, y, adj_x=adj_x, adj_y=adj_y)


@block(LAYERS, 1, operators=3, dtypes="float32 int8 int16")
def attention(net: Net, x: Tensor) -> Tensor:
    if x.shape[2] * pixels(x) > MAX_ELEMENTS or x.shape[2] * x.data.size > MAX_MULTIPLY_ADDS:
        return softmax(net, x)
    scores = net.op("BATCH_MATMUL", x, x, adj_y=True)
    shares = net.op("SOFTMAX", scores, beta=1 / magnitude(scores))
    return net.op("BATCH_MATMUL", shares, x)


@block(LAYERS, 2)
def softmax(net: Net, x: Tensor) -> Tensor:
    return net.op("SOFTMAX", x, beta=net.b.pick(1.0, 1.0, 0.5)) if x.shape[3] > 1 else conv(net, x)


@block(LAYERS, 3)
def resize(net: Net, x: Tensor) -> Tensor:
    """At most 3 times larger: further up, LiteRT's integer kernel reads past the last pixel."""
    b = net.b
    factor = min(3, (MAX_ELEMENTS / x.data.size) ** 0.5)
    size = []
    for n in x.shape[1:3]:
        most = max(1, min(MAX_SIDE, int(n * factor)))
        size.append(min(most, b.pick(2 * n, b.between((n + 2) // 3, 3 * n))))
    mode = b.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return net.op(b.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), x, b.ints(size), **mode)


@block(LAYERS, 3)
def pad(net: Net, x: Tensor) -> Tensor:
    b = net.b
    mirror = net.chance(0.3)
    widths = np.zeros((4, 2), int)
    for axis in b.pick((1, 2), (1, 2), (2,), (3,), (1, 2, 3)):
        most = min(3, _growth(x, axis) // 2, x.shape[axis] - 1 if mirror else 3)
        widths[axis] = b.between(0, most), b.between(0, most)
    if mirror:
        return net.op("MIRROR_PAD", x, b.ints(widths), mode=b.between(0, 1))
    return net.op("PAD", x, b.ints(widths))


@block(LAYERS, 3, operators=2)
def concat(net: Net, x: Tensor) -> Tensor:
    """Joins the tensor with a convolution of itself, or with a new input."""
    b = net.b
    axis = b.pick(3, 3, 3, 1, 2)
    room = _growth(x, axis)
    if not room:
        return strided_slice(net, x)
    if axis == 3 and net.chance(0.7):
        weights = net.weights(x, (net.channels(room), 1, 1, x.shape[3]))
        other = net.op("CONV_2D", x, *weights, padding=SAME, stride_h=1, stride_w=1, **net.clamp())
    else:
        other = b.data((*x.shape[:axis], net.channels(room), *x.shape[axis + 1 :]))
    return net.op("CONCATENATION", *b.sample([x, other]), axis=axis)


@block(LAYERS, 3)
def strided_slice(net: Net, x: Tensor) -> Tensor:
    b = net.b
    begin, end = np.zeros(4, int), np.array(x.shape)
    for axis in b.sample([1, 2, 3], b.between(1, 3)):
        margin = x.shape[axis] // 3
        begin[axis], end[axis] = b.between(0, margin), end[axis] - b.between(0, margin)
    if b.flip():
        return net.op("SLICE", x, b.ints(begin), b.ints(end - begin))
    strides = np.array([1, *(b.pick(1, 1, 2, -1) for _ in range(3))])
    # A negative index counts from the end, so one below 0 is written as -(extent + 1).
    first, stop = np.where(strides < 0, [end - 1, begin - 1 - x.shape], [begin, end])
    return net.op("STRIDED_SLICE", x, b.ints(first), b.ints(stop), b.ints(strides))


@block(LAYERS, 2)
def transpose(net: Net, x: Tensor) -> Tensor:
    orders = [(0, 2, 1, 3), (0, 3, 1, 2), (0, 2, 3, 1), (0, 1, 3, 2), (0, 3, 2, 1)]
    order = net.b.pick(
        *(order for order in orders if x.shape[order[3]] <= MAX_CHANNELS or order[3] == 3)
    )
    return net.op("TRANSPOSE", x, net.b.ints(order))


@block(LAYERS, 3, operators=2)
def reduction(net: Net, x: Tensor) -> Tensor:
    """Mostly combined with its operand again, so that the rest of the graph is not tiny."""
    b = net.b
    name = b.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    axes = b.pick([1], [2], [3], *([] if name == "SUM" else [[1, 2], [1, 2]]))
    y = net.op(name, x, b.ints(axes), keep_dims=True)
    return net.op(b.pick("SUB", "ADD", "MUL"), x, y) if net.chance(0.7) else y


_ACTIVATIONS = {
    "GELU": _ALL,
    "TANH": _ALL,
    "LOGISTIC": _ALL,
    "LEAKY_RELU": _ALL,
    "RELU6": _ALL,
    "HARD_SWISH": "float32 int8 uint8",
    "ABS": "float32 int8 int16",
    "ELU": "float32 int8",
    "SIN": "float32",
    "COS": "float32",
}


@block(EPILOGUES, 10)
def activation(net: Net, x: Tensor) -> Tensor:
    b = net.b
    name = b.pick(
        "GELU", *(op for op, dtypes in _ACTIVATIONS.items() if net.dtype in dtypes.split())
    )
    options: dict[str, dict[str, Any]] = {
        "GELU": {"approximate": b.flip()},
        "LEAKY_RELU": {"alpha": b.real(0.05, 0.5)},
    }
    return net.op(name, x, **options.get(name, {}))


@block(EPILOGUES, 1, dtypes="float32 int8 uint8")
def prelu(net: Net, x: Tensor) -> Tensor:
    return net.op("PRELU", x, net.b.data((1, 1, x.shape[3]), (0.1, 0.6), const=True))


@block(EPILOGUES, 2, operators=2)
def gate(net: Net, x: Tensor) -> Tensor:
    return net.op("MUL", x, net.op(net.b.pick("LOGISTIC", "TANH"), x))


@block(EPILOGUES, 1, operators=5, dtypes="float32")
def mish(net: Net, x: Tensor) -> Tensor:
    softplus = net.op("LOG", net.op("ADD", net.op("EXP", x), net.b.operand(1, const=True)))
    return net.op("MUL", x, net.op("TANH", softplus))


@block(EPILOGUES, 4)
def broadcast(net: Net, x: Tensor) -> Tensor:
    b = net.b
    shape = b.pick((), x.shape[3:], x.shape[3:], (*x.shape[1:3], 1), x.shape[2:], x.shape)
    operands = b.sample([x, b.data(shape, (-1.5, 1.5), const=net.chance(0.7))])
    return net.op(b.pick("ADD", "SUB", "MUL"), *operands, **net.clamp())


@block(EPILOGUES, 3)
def skip_connection(net: Net, x: Tensor) -> Tensor:
    earlier = [y for y in net.maps if y.shape == x.shape and y is not x]
    if not earlier:
        return broadcast(net, x)
    name = net.b.pick("ADD", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")
    return net.op(name, *net.b.sample([x, net.b.pick(*earlier)]))
