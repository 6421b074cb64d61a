import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import tflrun
from tests.models import Net, constant, litert, tensor
from tests.one_operator import One
from tflrun.model import introspect

NAME = "odml.scaled_dot_product_attention"


def attention(rng, query, key, mask, *more, **options):
    shapes = [query, key, key, *([mask] if mask else [])]
    operands = [rng.normal(size=shape).astype("float32") for shape in shapes]
    return One(NAME, *operands, *more, out=[tensor(query)], **options)


def assert_matches(backend, one, peer=None):
    """Only LiteRT's XNNPACK delegate has this operator."""
    peer = peer or one
    (expected,) = litert(peer.model, *peer.inputs, kernels=OpResolverType.AUTO)
    (actual,) = tflrun.load(one.model, backend=backend, strict=True).run(*one.inputs)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        pytest.param((2, 5, 4, 8), (2, 7, 4, 8), (2, 4, 5, 7), id="a mask for each head"),
        pytest.param((2, 37, 6, 33), (2, 130, 2, 33), (1, 1, 37, 130), id="grouped heads"),
        pytest.param((1, 1, 8, 64), (1, 100, 1, 64), (1, 1, 1, 100), id="one key head and token"),
        pytest.param((2, 5, 4, 8), (1, 7, 4, 8), (5, 7), id="keys shared by the batch"),
        pytest.param((1, 5, 3, 7), (1, 5, 3, 7), None, id="no mask"),
    ],
)
def test_shapes(rng, backend, query, key, mask):
    assert_matches(backend, attention(rng, query, key, mask))


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.75}, {"scale": 0.0}, {"logit_cap": 1.5}, {"scale": 2.0, "logit_cap": 3.0}],
)
def test_options(rng, backend, options):
    assert_matches(backend, attention(rng, (1, 5, 4, 8), (1, 7, 2, 8), (1, 1, 5, 7), **options))


def test_a_causal_mask_of_infinities(rng, backend):
    mask = constant(np.triu(np.full((1, 1, 9, 9), -np.inf, "float32"), 1))
    assert_matches(backend, attention(rng, (1, 9, 2, 8), (1, 9, 2, 8), None, mask))


def test_a_fifth_operand_is_ignored(rng):
    one = attention(rng, (1, 5, 2, 8), (1, 7, 2, 8), (1, 1, 5, 7), constant(0.5))
    assert_matches("reference", one)


@pytest.mark.parametrize(
    ("given", "meant"), [({"logit_cap": 0.0}, {}), ({"scale": 2}, {"scale": 2.0})]
)
def test_options_that_litert_misreads(given, meant):
    one, peer = (
        attention(np.random.default_rng(0), (1, 5, 2, 8), (1, 7, 2, 8), None, **options)
        for options in (given, meant)
    )
    assert_matches("reference", one, peer)


@pytest.mark.parametrize("key", [(1, 7, 3, 8), (1, 7, 2, 6), (7, 2, 8)])
def test_shapes_that_do_not_fit_are_refused(rng, key):
    attention(rng, (1, 5, 4, 8), key, None).fails(tflrun.ModelError, "do not fit")


def test_a_bool_mask_is_refused(rng):
    one = attention(rng, (1, 5, 4, 8), (1, 5, 4, 8), None, np.ones((5, 5), bool))
    one.fails(tflrun.ModelError, "float32 operands, not bool")


@pytest.mark.parametrize("mask", [None, "before", "after"])
@pytest.mark.parametrize("keys", [21, 40])
def test_scores_with_the_keys_first_are_one_kernel(rng, backend, mask, keys):
    """Keras's MultiHeadAttention converts to K times Q, and a TRANSPOSE."""
    net, shapes = Net(), [(1, 2, 21, 16), (1, 2, keys, 16), (1, 2, keys, 16)]
    q, k, v = map(net.input, shapes)
    bias = rng.normal(size=(21, keys)).astype("float32")
    scores = net.op("BATCH_MATMUL", k, q, adj_y=True)
    scores = net.op("ADD", scores, bias.T) if mask == "before" else scores
    scores = net.op("TRANSPOSE", scores, [0, 1, 3, 2])
    scores = net.op("ADD", scores, bias) if mask == "after" else scores
    content = net.model(net.op("BATCH_MATMUL", net.op("SOFTMAX", scores, beta=1.0), v))
    inputs = [rng.normal(size=shape).astype("float32") for shape in shapes]
    model = introspect(tflrun.load(content, backend, strict=True))
    np.testing.assert_allclose(*model.execute(inputs), *litert(content, *inputs), atol=1e-5)
    kinds = [kernel.kind for step in model.steps if step.call for kernel in step.call.kernels]
    assert backend == "reference" or "attention" in kinds


@pytest.mark.parametrize(("width", "fused"), [(512, True), (2000, False)])
def test_very_wide_heads_stay_matrix_products(rng, width, fused):
    one = attention(rng, (1, 24, 2, width), (1, 24, 2, width), None)
    assert_matches("cpu", one)
    (step,) = introspect(tflrun.load(one.model, "cpu")).steps
    assert any(kernel.kind == "attention" for kernel in step.call.kernels) == fused
