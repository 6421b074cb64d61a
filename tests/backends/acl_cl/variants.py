"""A sample of every template, type and tiling. As a program, it checks them on the best device."""

import os
import random
import sys
from dataclasses import replace
from functools import partial

from tests import segments
from tflrun.backends.acl_cl.backend import OpenCL
from tflrun.backends.acl_cl.runtime.devices import open_device

LAYERS = {
    "float": segments.convolution,
    "stem": partial(segments.convolution, channels=3, outputs=18, stride=2),
    "deep": partial(segments.convolution, channels=112, outputs=5, size=1, stride=2),
    "int8": partial(segments.convolution, dtype="int8", channels=16, zeros=(-7, 0)),
    "uint8": partial(segments.convolution, dtype="uint8", channels=6, zeros=(120, 133)),
    "far_zero": partial(segments.convolution, dtype="int8", zeros=(128, -200)),
    "int16": partial(segments.convolution, dtype="int16", size=1),
    "attention": segments.attention_scores,
    "attention_int8": partial(segments.attention_scores, dtype="int8"),
    "depthwise": segments.depthwise,
    "strided": partial(segments.depthwise, dtype="int8", channels=6, size=5, stride=2),
    "dilated": partial(segments.depthwise, channels=3, dilation=2),
    "pool": segments.max_pool,
    "softmax": segments.softmax,
    "columns": segments.column_sums,
    "long": partial(segments.column_sums, length=1001),
    "shuffle": segments.shuffle,
}
CONTRACTIONS = ("float", "stem", "deep", "int8", "uint8", "far_zero", "attention", "attention_int8")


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
    sketch.returning(*(LAYERS[name](sketch) for name in layers))
    choose = None if seed is None else lambda key, tilings: draw.choice(tilings[:60])
    compilation = backend.compilation(*sketch.request(backend), choose=choose)
    sketch.check(compilation.program(), 1e-5 if backend.precision == "float32" else 2e-3)
    return compilation


def main(style, seeds):
    gpu = {"is_gpu": True, "units": 4, "threads": 64, "matrix_units": style == "matrix"}
    gpu["emulated"] = not open_device(None).traits.matrix_units
    for seed in range(seeds):
        for name in CONTRACTIONS if style == "matrix" else LAYERS:
            check(backend_with(**gpu), [name], f"{name}{seed}")
        check(backend_with("float16", **gpu), ["stem", "attention", "depthwise"], seed)
    sketch, backend = segments.unbounded_product(segments.Sketch()), backend_with(**gpu)
    sketch.check(sketch.compiled(backend))
    print(f"passed on {backend.device_name}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
