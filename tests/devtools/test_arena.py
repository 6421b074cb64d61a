"""Each size is the "head" that TFLite Micro's `print_allocations` gives for the same model."""

import numpy as np
import pytest

from tests import programs
from tests.models import Net, constant, tensor
from tflrun.devtools.arena import plan_arena
from tflrun.loader.module import read_module


def dense(*widths):
    net = Net()
    x = net.input((1, widths[0]))
    for width in widths[1:]:
        x = net.op("FULLY_CONNECTED", x, np.ones((width, x.shape[1]), "f4"), None, out=(1, width))
    return net.model(x)


def residual():
    net = Net()
    x = net.input((1, 1000))
    return net.model(net.op("ADD", net.op("ABS", net.op("NEG", x)), x))


def folded():
    """tflrun folds the NEG away, but TFLite Micro runs it."""
    net = Net()
    return net.model(net.op("ADD", net.input((500,)), net.op("NEG", np.ones(500, "f4"))))


def transposed():
    net = Net()
    x, w = net.input((1, 8, 8, 4), "int8", scale=1), np.ones((6, 2, 2, 4), "int8")
    shape, out = [1, 16, 16, 6], tensor((1, 16, 16, 6), "int8", scale=1)
    strides = {"stride_w": 2, "stride_h": 2}
    return net.model(net.op("TRANSPOSE_CONV", shape, constant(w, scale=1), x, out=out, **strides))


def mean():
    net = Net()
    return net.model(
        net.op("MEAN", net.input((1, 2, 2, 300), "int8", scale=1), [1, 2], out=(1, 300))
    )


def loop():
    net = Net()
    start, stop = net.input((), "int32"), net.input((), "int32")
    iteration = lambda body, i, x: [body.op("NEG", x)]  # noqa: E731
    return net.model(*programs.counted_loop(net, start, stop, [net.input((200,))], iteration))


MODELS = {
    "aligned": (dense(101, 7), 448, 0),
    "gaps": (dense(400, 300, 200, 400, 10), 3600, 0),
    "residual": (residual(), 12000, 1),
    "folded": (folded(), 6000, 1),
    "transposed": (transposed(), 7936, 0),
    "mean": (mean(), 2736, 0),
    "loop": (loop(), 3296, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_arena_is_as_large_as_tflite_micros(name):
    model, size, peak = MODELS[name]
    arena = plan_arena(read_module(model))
    assert (arena.size, arena.peak.index) == (size, peak)
