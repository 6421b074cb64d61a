"""Sketches that between them reach every kind of routine."""

import numpy as np

from tests import segments
from tests.segments import Sketch, sliding_over
from tflrun.ir.functions import clamp, maximum, sigmoid
from tflrun.ir.index import clamped
from tflrun.ir.kernel import Window
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT8, INT32
from tflrun.ir.view import lookup
from tflrun.ops.quant.requantize import scale_in_fixed_point


def requantized(sketch, total, zero_point=-5, least=-128, exponents=(-12, -8)):
    reals = 2.0 ** sketch.rng.uniform(*exponents, total.shape[-1])
    steps = scale_in_fixed_point(sketch, total, reals, signed=least < zero_point)
    return sketch.apply(lambda x: clamp(x + zero_point, least, 127).cast(INT8), steps)


def layer(sketch, x, outputs=None, size=(1, 1), stride=1):
    """A convolution with a bias and an activation; a depthwise one without `outputs`."""
    floats = x.dtype == FLOAT32
    output = tuple(-(-extent // stride) for extent in x.shape[1:3])
    sliding = Sliding(output, size, (stride,) * 2, padding=tuple(n // 2 for n in size))
    sums, zero = (FLOAT32, 0) if floats else (INT32, -5)
    if outputs is None:
        w = sketch.weights((*size, x.shape[3]), x.dtype)
        total = sketch.window(Window(x, w, sliding, sums, fill=zero))
    else:
        w = sketch.weights((outputs, *size, x.shape[3]), x.dtype)
        total = sketch.contract(x, w, sliding, sums, zero)
    bias = sketch.values(total.shape[3:], "float32" if floats else "int16").astype(sums)
    total = sketch.apply(lambda x, b: x + b, total, bias)
    return sketch.apply(lambda x: maximum(x, -1), total) if floats else requantized(sketch, total)


def inverted_residual(sketch, dtype="float32", stride=1, batch=1):
    x = sketch.input((batch, 23, 19, 8), dtype)
    wide = layer(sketch, layer(sketch, x, 40, (3, 3)), size=(3, 3), stride=stride)
    return layer(sketch, wide, 12)


def residual_block(sketch):
    """Its shortcut is read by a product, and by a sum that must undo the product's recoding."""
    x = layer(sketch, sketch.input((1, 5, 6, 8), "int8"), 20)
    y = layer(sketch, x, 20)

    def element(at):
        return y[at].cast(INT32) - x.get((at[0], at[1] - 1, *at[2:]), 0).cast(INT32)

    return sketch.map(x.shape, INT32, element)


def gathers(sketch):
    x, codes = sketch.input((9, 21)), sketch.input((21,), "int8")
    picked = sketch.map((21, 21), FLOAT32, lambda at: x[clamped(codes[at[1]], 0, 8), at[0]])
    table = sketch.values((256,), "int8")
    looked_up = sketch.apply(lambda code: lookup(table, code, -128), codes)
    return sketch.apply(lambda a, b: sigmoid(a) * b.cast(FLOAT32), picked, looked_up)


def few_channels(sketch):
    x = sketch.input((5, 23, 3), "uint8")
    return sketch.apply(lambda x, k: x.cast(FLOAT32) * k, x, np.float32([1, 2, 3]))


def large_window(sketch):
    x = sketch.input((1, 12, 13, 20), "int8")
    return sketch.window(Window(x, None, sliding_over(x, 9, 2), INT32))


def cropped_phases(sketch):
    """A transposed convolution's masked scatter, of bytes, with every register in use."""
    x, w = sketch.input((2, 3, 2, 5), "int8"), sketch.weights((6, 1, 2, 5), "int8")
    total = sketch.contract(x, w, Sliding((4, 3), (1, 2), padding=(0, 1)), INT32, -4)
    phases = [(total, lambda at: (at[0], 2 * at[1] + at[3] // 3, at[2], at[3] % 3))]
    return requantized(sketch, sketch.assemble((2, 7, 3, 3), INT32, phases), -114, -114)


SKETCHES = {
    "cropped phases": cropped_phases,
    "float convolution": segments.convolution,
    "int8 convolution": lambda s: segments.convolution(s, "int8", 3, 37, stride=2, zeros=(-9, 0)),
    "deep int8 layer": lambda s: layer(s, s.input((1, 9, 11, 200), "int8"), 70),
    "uint8 convolution": lambda s: segments.convolution(s, "uint8", 5, 3, zeros=(120, 131)),
    "wide uint8 convolution": lambda s: segments.convolution(s, "uint8", 24, 50, 3, 2, (7, 250)),
    "wide uint8 product": lambda s: segments.convolution(s, "uint8", 70, 64, 1, 1, (0, 1)),
    "16x8 convolution": lambda s: segments.convolution(s, "int16"),
    "computed weights": lambda s: segments.attention_scores(s, "int8"),
    "float depthwise": lambda s: segments.depthwise(s, channels=21, size=5, stride=2),
    "int8 block": lambda s: inverted_residual(s, "int8"),
    "residual block": residual_block,
    "max pool": segments.max_pool,
    "large window": large_window,
    "softmax": segments.softmax,
    "column sums": segments.column_sums,
    "shuffle": segments.shuffle,
    "gathers": gathers,
    "few channels": few_channels,
}


def sketched(*builds):
    sketch = Sketch()
    return sketch.returning(*(build(sketch) for build in builds))
