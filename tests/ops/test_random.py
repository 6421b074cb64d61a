import numpy as np
import pytest

import tflrun
from tests.models import tensor
from tests.one_operator import One, ints


def test_a_reset_restarts_a_seeded_stream():
    model = tflrun.load(One("RANDOM_UNIFORM", ints(5), out=["float32"], seed=1).model)
    first, second = model.run(ints(5))[0], model.run(ints(5))[0]
    model.reset()
    assert np.array_equal(model.run(ints(5))[0], first)
    assert not np.array_equal(second, first)


def test_many_small_draws_of_changing_size_are_one_stream():
    content = One("RANDOM_UNIFORM", ints(5), out=["float32"], seed=1).model
    model, sizes = tflrun.load(content), [8, 8, 0, 4, 4, 8, *[400] * 12, 5000, 4]
    drawn = np.concatenate([model.run(ints(size))[0] for size in sizes])
    assert np.array_equal(drawn, tflrun.load(content).run(ints(sum(sizes)))[0])


def test_without_seeds_each_load_has_its_own_stream():
    one = One("RANDOM_STANDARD_NORMAL", ints(9), out=["float32"])
    assert not np.array_equal(one.run("reference"), one.run("reference"))


def test_seeds_may_be_negative_and_wide():
    One("RANDOM_UNIFORM", ints(7), out=["float32"], seed=-3, seed2=2**62 + 5).matches_litert()


def test_logits_that_are_not_finite_are_never_drawn():
    logits = np.float32([[np.inf, 0, np.nan, 1, -np.inf]])
    One("MULTINOMIAL", logits, 50, out=["int32"], seed=4).matches_litert()


@pytest.mark.parametrize(("algorithm", "length"), [(0, 2), (1, 3), (2, 2)])
@pytest.mark.parametrize("counter", [2**32 - 2, 2**64 - 2])
def test_bit_counters_carry_and_wrap(algorithm, length, counter):
    state = np.array([2**64 - 9, counter, 2**63 + 1][:length], "uint64")
    out = [tensor(state.shape, "uint64"), tensor((3, 3), "int64")]
    One("STABLEHLO_RNG_BIT_GENERATOR", state, out=out, algorithm=algorithm).matches_litert()
