"""Loops and branches that are compiled into the segment around them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tflrun
from tests import programs
from tests.models import Net, constant, litert, tensor
from tflrun.runtime.executor import Executor

STEPS, WIDTH = 120, 24


@pytest.fixture
def compiled(monkeypatch):
    """Loads a model on `cpu`, and fails the test if the executor has to run a subgraph for it."""

    def forbid(method):
        def forbidden(self, *args):
            assert self.session.table.preferred == "reference", "a subgraph was not compiled"
            return method(self, *args)

        return forbidden

    for name in ("loop", "call"):
        monkeypatch.setattr(Executor, name, forbid(getattr(Executor, name)))
    yield lambda content, **options: tflrun.load(content, "cpu", strict=True, **options)
    tflrun.set_limits(loop_turns=None)


def agree(model, content, *samples):
    for inputs in samples:
        expected = tflrun.load(content, "reference").run(*inputs)
        for actual, wanted in zip(model.run(*inputs), expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)


def loop_of(iteration, *shapes):
    """A model of a count and of values of these shapes."""
    net = Net()
    stop, values = net.input((), "int32"), [net.input(shape) for shape in shapes]
    return net.model(*programs.counted_loop(net, constant(0), stop, values, iteration))


def set_item(net, items, index, item, skip=1):
    """`items[index] = item`, as TensorFlow's converter writes it."""

    def vector(first, rest):
        head = net.op("RESHAPE", first, [1], out=(1,))
        return net.op("CONCATENATION", head, [rest, rest], out=(3,), axis=0)

    def sliced(begin, size):
        return net.op("SLICE", items, begin, size, out=tensor((1, 1, 1), dynamic=True))

    before = sliced([0, 0, 0], vector(index, -1))
    after = sliced(vector(net.op("ADD", index, skip), 0), [-1, -1, -1])
    item = net.op("EXPAND_DIMS", item, 0, out=(1, *item.shape))
    return net.op("CONCATENATION", before, item, after, out=items.shape, axis=0)


def recurrence(rng, skip=1):
    weights = rng.normal(0, 0.1, (WIDTH, WIDTH)).astype("float32")

    def iteration(body, i, state, xs, items):
        x = body.op("GATHER", xs, i, out=state.shape)
        state = body.op("TANH", body.op("ADD", body.op("FULLY_CONNECTED", state, weights, None), x))
        return state, xs, set_item(body, items, i, state, skip)

    shapes = (2, WIDTH), (STEPS, 2, WIDTH), (STEPS, 2, WIDTH)
    return loop_of(iteration, *shapes), [rng.normal(size=s).astype("float32") for s in shapes]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_recurrence_that_fills_a_tensor_list(compiled, rng, threads):
    content, arrays = recurrence(rng)
    model = compiled(content, threads=threads)
    for count in (STEPS, 0, 1, 50):
        expected = litert(content, np.int32(count), *arrays)
        for actual, wanted in zip(model.run(np.int32(count), *arrays), expected, strict=True):
            assert_allclose(actual, wanted, atol=1e-5)
    homes = {(p.op, p.backend) for p in model.placement}
    assert homes >= {("WHILE", "cpu"), ("SLICE", None), ("CONCATENATION", "cpu"), ("TANH", "cpu")}


def test_slices_that_replace_no_single_item_are_left_alone(rng):
    content, arrays = recurrence(rng, skip=2)
    actual = tflrun.load(content, "cpu").run(3, *arrays)[2]
    assert actual.shape == (STEPS - 3, 2, WIDTH)
    assert_allclose(actual, litert(content, np.int32(3), *arrays)[2], atol=1e-5)


def test_a_failed_check_ends_the_loop_and_only_that_run(compiled, rng):
    content, arrays = recurrence(rng)
    model = compiled(content)
    with pytest.raises(tflrun.InputError, match=f"GATHER .* outside 0 to {STEPS - 1}"):
        model.run(2**31 - 1, *arrays)
    agree(model, content, (0, *arrays), (5, *arrays))


def test_values_that_change_places(compiled):
    content = loop_of(lambda body, i, a, b, c: (b, body.op("ADD", a, c), a), (3,), (3,), (3,))
    values = np.arange(9, dtype="float32").reshape(3, 3)
    agree(compiled(content), content, *((count, *values) for count in (0, 1, 2, 11)))


def random_iteration(rng, width, nested=False):
    """A body over three matrices and two lists. It may read a list again after updating it."""
    square = (width, width)

    def pick(values):
        return values[rng.integers(-3 if rng.random() < 0.5 and values[2:] else -len(values), 0)]

    def iteration(body, i, *values):
        matrices, lists = list(values[:3]), list(values[3:])

        def index():
            return body.op("FLOOR_MOD", body.op("ADD", i, int(rng.integers(3))), width)

        def updated(items, item):
            first = body.op("RESHAPE", index(), [1], out=(1,))
            start = body.op("CONCATENATION", first, [0, 0], out=(3,), axis=0)
            item = body.op("EXPAND_DIMS", item, 0, out=(1, *square))
            return body.op("DYNAMIC_UPDATE_SLICE", items, item, start)

        def chosen():
            return [*(pick(matrices) for _ in range(3)), pick(lists), pick(lists)]

        for choice in rng.integers(7 if nested else 8, size=rng.integers(1, 8)):
            x, y, items = pick(matrices), pick(matrices), pick(lists)
            if choice == 0:
                matrices.append(body.op("TANH", body.op("BATCH_MATMUL", x, y)))
            elif choice == 1:
                matrices.append(body.op("TRANSPOSE", x, [1, 0]))
            elif choice == 2:
                matrices.append(body.op("GATHER", items, index(), out=square))
            elif choice == 3:
                matrices.append(body.op("MEAN", items, [int(rng.integers(3))], out=square))
            elif choice == 4:
                lists.append(set_item(body, items, index(), x))
            elif choice == 5:
                lists.append(updated(items, x))
            elif choice == 6:
                lists.append(body.op("TRANSPOSE", items, [1, 0, 2]))
            else:
                inner, count = random_iteration(rng, width, True), body.op("FLOOR_MOD", i, 3)
                results = programs.counted_loop(body, constant(0), count, chosen(), inner)
                matrices, lists = matrices + results[:3], lists + results[3:]
        return chosen()

    return iteration


@pytest.mark.parametrize("seed", range(24))
def test_a_random_body_overwrites_nothing_that_it_still_reads(compiled, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([4, 5, 16]))
    shapes = [(width,) * rank for rank in (2, 2, 2, 3, 3)]
    content = loop_of(random_iteration(rng, width), *shapes)
    values = [rng.uniform(-0.2, 0.2, shape).astype("float32") for shape in shapes]
    agree(compiled(content), content, *((count, *values) for count in (5, 0, 1, 4)))


def nested_loops():
    def outer(body, i, x):
        return programs.counted_loop(
            body, constant(0), i, [x], lambda inner, j, y: [inner.op("ADD", y, 1.0)]
        )

    return loop_of(outer, ())


def test_an_inner_loop_that_starts_again_is_not_taken_for_endless(compiled):
    model = compiled(nested_loops())
    assert [model.run(n, 0)[0] for n in (2000, 0, 3)] == [2000 * 1999 // 2, 0, 3]


def test_the_limit_counts_the_iterations_of_every_run_exactly(compiled):
    model = compiled(loop_of(lambda body, i, x: [body.op("ADD", x, 1.0)], ()))
    tflrun.set_limits(loop_turns=3000)
    for _ in range(2):
        assert model.run(np.array(3000, "int32"), np.array(0, "float32"))[0] == 3000
    for count in (3001, 10**9):
        with pytest.raises(tflrun.ModelError, match=r"WHILE .* 3,001 loop iterations"):
            model.run(np.array(count, "int32"), np.array(0, "float32"))


def arm(x, compute):
    net, (value,) = programs.scope(x)
    return net.returning(compute(net, value))


def test_a_check_in_a_branch_counts_only_if_it_is_taken(compiled):
    net = Net()
    chosen, index = net.input((), "bool"), net.input((), "int32")
    then = arm(index, lambda arm, i: arm.op("GATHER", [5, 6, 7], i, out=()))
    otherwise = arm(index, lambda arm, i: arm.op("MUL", i, 2))
    options = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    model = compiled(net.model(net.op("IF", chosen, index, out=tensor((), "int32"), **options)))
    with pytest.raises(tflrun.InputError, match="outside 0 to 2"):
        model.run(True, 9)
    assert [model.run(*inputs)[0] for inputs in [(False, 9), (True, 1)]] == [18, 6]


def test_a_case_in_a_loop(compiled):
    def iteration(body, i, x):
        arms = [
            arm(x, lambda net, x: net.op("MUL", x, 3.0)),
            arm(x, lambda net, x: x),
            arm(x, lambda net, x: net.op("SUB", x, 1.0)),
        ]
        return [body.op("STABLEHLO_CASE", i, x, out=tensor(x.shape), branch_subgraph_indices=arms)]

    model = compiled(loop_of(iteration, (2,)))
    assert_array_equal([model.run(n, [1, 2])[0][1] for n in range(6)], [2, 6, 6, 5, 4, 3])


def test_a_large_body_on_several_threads(compiled, rng):
    weights = rng.normal(0, 0.05, (16, 3, 3, 16)).astype("float32")
    options = {"padding": "SAME", "stride_h": 1, "stride_w": 1}

    def iteration(body, i, x):
        y = body.op("TANH", body.op("CONV_2D", x, weights, np.zeros(16, "float32"), **options))
        return [body.op("CONV_2D", y, weights, np.ones(16, "float32") / 9, **options)]

    content = loop_of(iteration, shape := (1, 64, 64, 16))
    agree(compiled(content, threads=2), content, (4, rng.normal(size=shape).astype("float32")))


def test_weights_that_start_as_constants_and_then_change(compiled, rng):
    def iteration(body, i, w):
        return [body.op("TANH", body.op("FULLY_CONNECTED", w, w, None))]

    net, start = Net(), constant(rng.normal(0, 0.02, (384, 384)).astype("float32"))
    stop = net.input((), "int32")
    content = net.model(*programs.counted_loop(net, constant(0), stop, [start], iteration))
    agree(compiled(content), content, (3,), (0,), (1,))


def test_a_profile_follows_the_loop(compiled, rng):
    content, arrays = recurrence(rng)
    model = compiled(content)
    expected = model.run(STEPS, *arrays)
    model._executor.timeline = timeline = []
    for actual, wanted in zip(model.run(STEPS, *arrays), expected, strict=True):
        assert_array_equal(actual, wanted)
    assert 0 < len(timeline) < STEPS


def test_a_stored_plan_keeps_its_loops(compiled, rng):
    content, arrays = recurrence(rng)
    expected = compiled(content).run(7, *arrays)
    again = compiled(content)
    assert again._executor.cache.restored
    for actual, wanted in zip(again.run(7, *arrays), expected, strict=True):
        assert_array_equal(actual, wanted)
    assert ("SLICE", None) in {(p.op, p.backend) for p in again.placement}
