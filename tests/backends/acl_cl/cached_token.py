"""Checks attention that first adds a token to its cache. PoCL cannot run the emulated warps."""

from unittest.mock import patch

import numpy as np

import tflrun
from tests.models import Net, tensor
from tflrun.backends import acl_cl
from tflrun.model import introspect

# Each head has two work-groups, and the second stores every token. So Oclgrind finds a race if the
# first stores one that it does not read, or if either stores another head's.
HEADS, ROWS, KEYS, DEPTH = 2, 1, 128, 16


def layer():
    """Its values have time as their last axis, as converters emit them."""
    net = Net()
    q, token = net.input((HEADS, ROWS, DEPTH)), net.input((HEADS, 1, DEPTH))
    row, column = net.input((3,), "int32"), net.input((3,), "int32")
    shapes = {"k": (HEADS, KEYS, DEPTH), "v": (HEADS, DEPTH, KEYS)}
    turned = net.op("RESHAPE", net.op("NEG", token), [HEADS, DEPTH, 1], out=(HEADS, DEPTH, 1))
    k, v = (
        net.op(
            "DYNAMIC_UPDATE_SLICE",
            net.input(shapes[name], name=name),
            *update,
            out=tensor(shapes[name], name=f"next_{name}"),
        )
        for name, update in (("k", (token, row)), ("v", (turned, column)))
    )
    scores = net.op("BATCH_MATMUL", q, k, adj_y=True, out=(HEADS, ROWS, KEYS))
    shares = net.op("SOFTMAX", scores, beta=1.0)
    return net.model(net.op("BATCH_MATMUL", shares, v, adj_y=True, out=q.shape), k, v)


def check_cached_token(backend):
    rng, carry = np.random.default_rng(0), {"next_k": "k", "next_v": "v"}
    with patch.object(acl_cl, "open_backend", lambda _: backend):
        actual, expected = (tflrun.load(layer(), b, carry=carry) for b in ("acl_cl", "reference"))
    for at in (64, 70, KEYS - 1):
        inputs = [rng.normal(0, 1, (HEADS, n, DEPTH)).astype("f4") for n in (ROWS, 1)]
        inputs += [np.array(start, "int32") for start in ([0, at, 0], [0, 0, at])]
        np.testing.assert_allclose(actual.run(*inputs)[0], expected.run(*inputs)[0], atol=1e-5)
    launches = introspect(actual).steps[0].program.launches
    assert [launch.phases[0][0] for launch in launches if launch.donated] == ["attention"]
