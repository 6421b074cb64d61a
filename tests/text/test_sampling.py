import numpy as np
import pytest

import tflrun
from tflrun.text.sampling import Sampler, Sampling

SHARES = np.array([0.05, 0.5, 0.15, 0.3])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1e-320), [0, 1, 0, 0]),
        (Sampling(1), SHARES),
        (Sampling(0.5), SHARES**2),
        (Sampling(1, top_k=3), [0, 0.5, 0.15, 0.3]),
        (Sampling(1, top_p=0.7), [0, 0.5, 0, 0.3]),
        (Sampling(1, top_p=0.81), [0, 0.5, 0.15, 0.3]),
        (Sampling(1, top_k=2, top_p=0.6), [0, 1, 0, 0]),
    ],
)
@pytest.mark.parametrize("tokens", [[0, 1, 2, 3], [7, 1031, 1032, 5000]], ids=["few", "many"])
def test_tokens_come_in_their_shares(sampling, expected, tokens):
    logits = np.full(tokens[-1] + 1, -40, "float32")
    logits[tokens] = np.log(SHARES)
    sampler = Sampler(sampling._replace(seed=0))
    picks = [tokens.index(sampler.pick(logits)) for _ in range(2000)]
    shares = np.bincount(picks, minlength=4) / len(picks)
    np.testing.assert_allclose(shares, np.divide(expected, sum(expected)), atol=0.03)
    np.testing.assert_array_equal(shares == 0, np.equal(expected, 0))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("count", [1, 40])
def test_top_k_of_a_large_vocabulary(count, dtype):
    logits = np.random.default_rng(0).uniform(-9, 0, 50_001).astype(dtype)
    best = np.linspace(0, 50_000, count + 1).astype(int)
    logits[best] = 1 + np.arange(count + 1) / 64
    sampler = Sampler(Sampling(1e300, count, seed=0))
    assert {sampler.pick(logits) for _ in range(500)} == set(best[1:])


def test_top_p_of_equal_logits_keeps_them_all():
    sampler = Sampler(Sampling(1, top_p=1e-9, seed=0))
    assert {sampler.pick(np.zeros(3, "float32")) for _ in range(50)} == {0, 1, 2}


def test_top_k_alone_asks_for_sampling():
    assert Sampling().overridden(None, 5, None, None) == Sampling(1, 5)
    assert Sampling(0.7, 40).overridden(None, None, 0.9, 3) == Sampling(0.7, 40, 0.9, 3)


def test_a_nan_is_not_a_token():
    with pytest.raises(tflrun.ModelError, match="a logit of nan"):
        Sampler(Sampling()).pick(np.array([1, np.nan], "float32"))
