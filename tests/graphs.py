"""Models of any number of operators, in the shapes that strain different parts of planning."""

import numpy as np

from tests.models import Net, constant, tensor

WIDTH = 16
ON_HOST = {"SIN": "reference"}


def _layer(net, x, rng):
    weights = rng.uniform(-0.3, 0.3, (WIDTH, WIDTH)).astype("float32")
    return net.op("FULLY_CONNECTED", x, weights, None)


def _vector(rng):
    return rng.uniform(0.5, 1, WIDTH).astype("float32")


def elementwise(net, x, count, rng):
    """One long expression."""
    for _ in range(count // 2):
        x = net.op("ADD", net.op("MUL", x, _vector(rng)), _vector(rng))
    return x


def layers(net, x, count, rng):
    for _ in range(count):
        x = _layer(net, x, rng)
    return x


def quantized(net, x, count, rng):
    x = net.op("QUANTIZE", x, out=tensor((1, WIDTH), "int8", scale=0.1))
    for _ in range(count - 1):
        weights = constant(rng.integers(-9, 9, (WIDTH, WIDTH), "int8"), scale=0.05)
        x = net.op("FULLY_CONNECTED", x, weights, None)
    return x


def fan(net, x, count, rng):
    """Every layer reads the input, and one concatenation reads them all."""
    branches = [_layer(net, x, rng) for _ in range(count - 1)]
    return net.op("CONCATENATION", *branches, out=(len(branches), WIDTH), axis=0)


def total(net, x, count, rng):
    """The same, with one sum."""
    return net.op("ADD_N", *(_layer(net, x, rng) for _ in range(count - 1)))


def ladder(net, x, count, rng):
    """Residual blocks."""
    for _ in range(count // 3):
        x = net.op("ADD", x, _layer(net, net.op("TANH", x), rng))
    return x


def hourglass(net, x, count, rng):
    """Each value of the first half is read again in the second."""
    skips = [x := _layer(net, x, rng) for _ in range(count // 3)]
    for skip in reversed(skips):
        x = net.op("ADD", _layer(net, x, rng), skip)
    return x


def views(net, x, count, rng):
    """Operators that move no data, until the end."""
    x = net.op("RESHAPE", x, [2, 8], out=(2, 8))
    for _ in range(count // 2):
        x = net.op("RESHAPE", net.op("TRANSPOSE", x, [1, 0], out=(8, 2)), [2, 8], out=(2, 8))
    return x


def shuffles(net, x, count, rng):
    """Reshapes and transposes that do not cancel, so that fused addresses keep growing."""
    x = net.op("TILE", x, [1, 72], out=(1, 72 * WIDTH))
    for rows in rng.choice([3, 9, 32, 48, 128], count // 2).tolist():
        shape = (rows, 72 * WIDTH // rows)
        x = net.op(
            "TRANSPOSE", net.op("RESHAPE", x, list(shape), out=shape), [1, 0], out=shape[::-1]
        )
    return x


def alternating(net, x, count, rng):
    """With `ON_HOST`, every operator is a step of its own."""
    for _ in range(count // 2):
        x = net.op("SIN", net.op("ADD", x, _vector(rng)))
    return x


SHAPES = (
    elementwise,
    layers,
    quantized,
    fan,
    total,
    ladder,
    hourglass,
    views,
    shuffles,
    alternating,
)


def grown(shape, count):
    """The bytes of a model with about this many operators. It takes float32[1, WIDTH]."""
    net = Net()
    return net.model(shape(net, net.input((1, WIDTH)), count, np.random.default_rng(0)))


def with_free_batch():
    net = Net()
    weights = np.eye(WIDTH, dtype="float32")
    x = net.input((1, WIDTH), free_axes=(0,))
    y = net.op("FULLY_CONNECTED", x, weights, None, out=tensor((1, WIDTH), free_axes=(0,)))
    return net.model(y)
