"""A sample of every template, type and tiling. As a program, it checks them on the best device."""

import os
import random
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from tests import decoder_layers, segments
from tests.backends.acl_cl.cached_token import check_cached_token
from tests.backends.acl_cl.launch_copies import check_launch_copies
from tflrun.backends.acl_cl.backend import OpenCL
from tflrun.backends.acl_cl.runtime.devices import open_device
from tflrun.ir.control import counted_loop, write_slice
from tflrun.ir.functions import maximum, tanh
from tflrun.ir.kernel import Window
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View
from tflrun.ops.reduce_axes import reduce_axes


def attention(sketch, rows, keys, depth, width, transposed="", masked=True):
    operands = decoder_layers.operands(sketch, rows, keys, depth, width, transposed)
    bias = decoder_layers.window(rows, keys, 9, keys - rows - 3) if masked else None
    return decoder_layers.attend(sketch, *operands, bias)


def gated_layer(sketch, rows=1):
    """A norm that two products read, and a norm of their results."""

    def normed(x):
        squares = reduce_axes(sketch, "add", [-1], lambda value: value * value, x)
        return sketch.apply(lambda value, total: value / total, x, squares)

    x = normed(sketch.input((rows, 72)))
    gate, up = (sketch.matmul(x, sketch.weights((40, 72))) for _ in range(2))
    return sketch.matmul(
        normed(sketch.apply(lambda a, b: a * b, gate, up)), sketch.weights((8, 40))
    )


def variance(sketch):
    """Two reductions of one long row, of which the second needs the first."""
    x = sketch.input((1, 3500))
    mean = reduce_axes(sketch, "add", [-1], lambda value: value / 3500, x)
    return reduce_axes(sketch, "add", [-1], lambda a, b: (a - b) * (a - b) / 3500, x, mean)


def computed_weights(sketch):
    """Both operands come from the product's prologue."""
    x, w = (sketch.apply(tanh, sketch.input(shape)) for shape in ((3, 4), (2, 4)))
    return sketch.matmul(x, w)


def excited(sketch):
    """A gate for each sample and channel, on the input of a strided pointwise convolution."""
    x, gate = sketch.input((2, 5, 6, 40)), sketch.input((2, 1, 1, 40))
    x, w = sketch.apply(lambda a, b: maximum(a * b, 0), x, gate), sketch.weights((12, 1, 1, 40))
    return sketch.contract(x, w, segments.sliding_over(x, 1, 2), FLOAT32)


def cascade(sketch, dtype="float32", channels=(24, 40), size=(1, 3), stride=1, dilation=1):
    """A convolution with an activation, and a window on its result. An even window pools."""
    x = sketch.input((2, 7, 9, channels[0]), dtype)
    w = sketch.weights((channels[1], size[0], size[0], channels[0]), dtype)
    sums = FLOAT32 if dtype == "float32" else INT32
    zeros = {"float32": (0, 0), "int8": (-7, 0), "uint8": (120, 133)}[dtype]
    total = sketch.contract(x, w, segments.sliding_over(x, size[0]), sums, *zeros)
    bias = sketch.weights((channels[1],), sums)
    inner = sketch.apply(lambda a, b: maximum(a + b, 0).cast(dtype), total, bias)
    sliding = segments.sliding_over(inner, size[1], stride, dilation)
    if size[1] % 2 == 0:
        return sketch.window(Window(inner, None, sliding, sums, "max", -np.inf))
    taps = sketch.weights((size[1], size[1], channels[1]), dtype)
    outer = sketch.window(Window(inner, taps, sliding, sums, fill=5))
    return sketch.apply(lambda a, b: a + b, outer, sketch.input(outer.shape, sums))


def recurrence(sketch, steps=5):
    x, w = sketch.input((steps, 1, 16)), sketch.weights((16, 16))
    outputs = View.new(x.shape, x.dtype)

    def step(time, state):
        sums = sketch.matmul(state[0], w)
        new = sketch.map(sums.shape, x.dtype, lambda at: tanh(sums[at] + x[(time, *at)]))
        write_slice(sketch, outputs, 0, time, new)
        return [new]

    (last,) = counted_loop(sketch, steps, [sketch.input((1, 16))], step)
    return sketch.apply(lambda a, b: a + b, outputs, last)


LAYERS = {
    "float": segments.convolution,
    "stem": partial(segments.convolution, channels=3, outputs=18, stride=2),
    "deep": partial(segments.convolution, channels=112, outputs=5, size=1, stride=2),
    "int8": partial(segments.convolution, dtype="int8", channels=16, zeros=(-7, 0)),
    "uint8": partial(segments.convolution, dtype="uint8", channels=6, zeros=(120, 133)),
    "stem_uint8": partial(segments.convolution, dtype="uint8", channels=3, zeros=(120, 133)),
    "far_zero": partial(segments.convolution, dtype="int8", zeros=(128, -200)),
    "int16": partial(segments.convolution, dtype="int16", size=1),
    "scores": segments.attention_scores,
    "scores_int8": partial(segments.attention_scores, dtype="int8"),
    "depthwise": segments.depthwise,
    "strided": partial(segments.depthwise, dtype="int8", channels=6, size=5, stride=2),
    "depthwise_int8": partial(segments.depthwise, dtype="int8", channels=16),
    "dilated": partial(segments.depthwise, channels=3, dilation=2),
    "pool": segments.max_pool,
    "softmax": segments.softmax,
    "columns": segments.column_sums,
    "long": partial(segments.column_sums, length=1001),
    "variance": variance,
    "shuffle": segments.shuffle,
    "int4": partial(decoder_layers.product, rows=9, bits=4, blocks=0, depth=96),
    "int4_blocks": partial(decoder_layers.product, rows=1, bits=4, blocks=3, depth=96),
    "int2_blocks": partial(decoder_layers.product, rows=2, bits=2, blocks=2, depth=128),
    "int8_blocks": partial(decoder_layers.product, rows=3, bits=8, blocks=2, depth=64),
    "one_token": partial(attention, rows=1, keys=131, depth=8, width=12, transposed="v"),
    "few_tokens": partial(attention, rows=3, keys=21, depth=6, width=5, transposed="qk"),
    "prompt": partial(attention, rows=11, keys=35, depth=20, width=8, transposed="v"),
    "encoder": partial(attention, rows=18, keys=18, depth=8, width=36, masked=False),
    "wide_heads": partial(attention, rows=9, keys=20, depth=72, width=136, transposed="v"),
    "gated": gated_layer,
    "computed_weights": computed_weights,
    "recurrence": recurrence,
    "excited": excited,
}
CASCADES = {
    "cascade": cascade,
    "cascade_strided": partial(cascade, dtype="int8", channels=(80, 20), size=(1, 5), stride=2),
    "cascade_dilated": partial(cascade, dtype="uint8", channels=(8, 36), dilation=2),
    "cascade_pool": partial(cascade, channels=(3, 8), size=(3, 2), stride=2),
}
# On two warps and one unit, these take the two kinds of tiling that have a ring.
RING_LAYERS = {
    "ring_int8": partial(
        segments.convolution, dtype="int8", channels=64, outputs=128, zeros=(-7, 0)
    ),
    "ring_ragged": partial(segments.convolution, channels=40, outputs=256),
}
CONTRACTIONS = "float stem deep int8 uint8 stem_uint8 far_zero scores scores_int8".split()
_WITHOUT_WARPS = ("int16", "columns", "long", "variance", "shuffle")
_ONLY_WITH_WARPS = ("wide_heads",)  # its portable code has a constant too wide for Oclgrind


def backend_with(precision="float32", **traits):
    device = open_device(None)
    return OpenCL(replace(device, traits=replace(device.traits, **traits)), precision)


def with_drivers_of(folder):
    """An environment in which OpenCL finds only the drivers that this folder lists."""
    kept = {name: value for name, value in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    return kept | {"OCL_ICD_VENDORS": str(folder)}


def check(backend, layers, seed=None):
    """With a seed, each kernel takes a random one of its tilings."""
    sketch, draw = segments.Sketch(), random.Random(seed)
    sketch.returning(*((LAYERS | CASCADES | RING_LAYERS)[name](sketch) for name in layers))
    choose = None if seed is None else lambda key, tilings: draw.choice(tilings[:60])
    compilation = backend.compilation(*sketch.request(backend), choose=choose)
    sketch.check(compilation.program(), 1e-5 if backend.precision == "float32" else 2e-3)
    return compilation


def main(style, seeds):
    gpu = {"is_gpu": True, "units": 4, "threads": 64, "matrix_units": style == "matrix"}
    if "Oclgrind" in open_device(None).name:
        os.cpu_count = lambda: 1  # its compiler may crash if two threads build programs
    gpu["emulated"] = not open_device(None).traits.matrix_units
    for seed in range(seeds):
        for name in LAYERS:
            if name not in (_WITHOUT_WARPS if style == "matrix" else _ONLY_WITH_WARPS):
                check(backend_with(**gpu), [name], f"{name}{seed}")
        check(backend_with("float16", **gpu), ["stem", "scores", "depthwise", "encoder"], seed)
    phases = check(backend_with("float16", **gpu), ["excited"]).phases
    assert len(phases) == (1 if style == "matrix" else 2)
    for name, seed in product(CASCADES, range(seeds)) if style == "matrix" else ():
        precision = "float16" if name == "cascade_pool" else "float32"
        phases = check(backend_with(precision, **gpu), [name], f"{name}{seed}").phases
        assert [routine.template for routine in phases[-1].routines] == ["cascade"]
    for name in RING_LAYERS if style == "matrix" else ():
        phases = check(backend_with("float16", **gpu | {"units": 1}), [name]).phases
        assert any("RING" in routine.tiling for phase in phases for routine in phase.routines)
    if style == "matrix":
        check_cached_token(backend_with(**gpu))
    # One work-group is the most that every device runs together.
    alone = gpu | {"units": 1, "persistent": True}
    check(backend_with(**alone), ["gated", "recurrence"])
    sketch = segments.Sketch()
    sketch.returning(gated_layer(sketch))
    check_launch_copies(sketch, backend_with(**alone, host_addresses=True))
    sketch, backend = segments.unbounded_product(segments.Sketch()), backend_with(**gpu)
    sketch.check(sketch.compiled(backend))
    print(f"passed on {backend.device_name}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
