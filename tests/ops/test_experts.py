import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import tflrun
from tests.models import constant, litert
from tests.one_operator import One

TOKENS, EXPERTS, ACTIVE, WIDTH, HIDDEN = 5, 6, 2, 96, 40


def mixture(rng, kind="fp32", chosen=None, **changes):
    def matrix(outputs, depth):
        shape = (outputs, EXPERTS, 1, depth)
        if kind == "fp32":
            return [constant(rng.normal(0, 0.1, shape), "float32")]
        scales = rng.uniform(0.001, 0.002, (outputs, EXPERTS, 1, 1 if kind == "int8" else 2))
        stored = rng.integers(-127, 128, shape if kind == "int8" else (*shape[:3], depth // 2))
        return [constant(stored, "int8"), constant(scales * (1 if kind == "int8" else 16), "f4")]

    if chosen is None:
        chosen = rng.integers(-EXPERTS, EXPERTS, (1, TOKENS, ACTIVE))
    options = {"num_experts": EXPERTS, "num_active_experts": ACTIVE, "weight_type": kind}
    return One(
        "moe",
        rng.normal(size=(1, TOKENS, WIDTH)).astype("float32"),
        rng.uniform(size=(1, TOKENS, ACTIVE)).astype("float32"),
        chosen.astype("int32"),
        *matrix(HIDDEN, WIDTH),
        *matrix(HIDDEN, WIDTH),
        *matrix(WIDTH, HIDDEN),
        constant(rng.uniform(0.5, 2, (1, 1, 1, EXPERTS)), "float32"),
        **options | {"model_dim": WIDTH, "hidden_dim": HIDDEN} | changes,
    )


@pytest.mark.parametrize(
    ("kind", "activation"), [("fp32", "gelu_tanh"), ("int8", "gelu"), ("int4", "gelu_tanh")]
)
def test_it_matches_xnnpack(rng, backend, kind, activation):
    one = mixture(rng, kind, activation=activation)
    (expected,) = litert(one.model, *one.inputs, kernels=OpResolverType.AUTO)
    (actual,) = tflrun.load(one.model, backend, strict=True).run(*one.inputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_choice_of_no_expert_is_a_bad_input(rng):
    one = mixture(rng, chosen=np.full((1, TOKENS, ACTIVE), EXPERTS))
    one.fails(tflrun.InputError, "an index is outside 0 to 5")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "silu"}, "gelu or gelu_tanh"),
        ({"weight_type": "int8"}, "takes 10 operands"),
        ({"weight_type": "fp8"}, "fp32, int8 or int4"),
        ({"num_experts": 0}, "num_experts must be a positive integer"),
    ],
)
def test_bad_options(rng, changes, message):
    mixture(rng, **changes).fails(tflrun.ModelError, message)
