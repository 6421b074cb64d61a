"""A small file cannot ask for much: each limit is met before the memory is taken."""

import tracemalloc
import typing
from unittest import mock

import numpy as np
import pytest

import tflrun
from tests import processes, programs
from tests.models import Net, constant, tensor
from tflrun.limits import Limit, limit
from tflrun.ops import Operation

WIDE = 2**13  # a square of floats this wide takes 256 MiB


@pytest.fixture(autouse=True)
def default_limits():
    yield
    tflrun.set_limits(**dict.fromkeys(typing.get_args(Limit)))


def one(op, *operands, out=None, **options):
    net = Net()
    inputs = [net.input(x) if isinstance(x, tuple) else x for x in operands]
    return net.model(net.op(op, *inputs, out=out or tensor((1,), dynamic=True), **options))


GREEDY = {
    "fill": one("FILL", [WIDE, WIDE], ()),
    "constant fill": one("FILL", [WIDE, WIDE], 1.0),
    "tile": one("TILE", (2, 2), [WIDE, WIDE]),
    "pad": one("PAD", (1, 1), [[0, WIDE], [0, WIDE]]),
    "range": one("RANGE", 0, WIDE**2, 1, out=tensor((1,), "int32")),
    "float range": one("RANGE", 0.0, float(WIDE**2), 1.0),
    "one hot": one("ONE_HOT", [0], WIDE**2, (), 0.0, axis=-1),
    "resize": one("RESIZE_BILINEAR", (1, 2, 2, 1), [WIDE, WIDE]),
    "broadcast": one("ADD", (WIDE, 1), (1, WIDE)),
    "outer product": one("BATCH_MATMUL", (WIDE, 1), (1, WIDE)),
    "gather": one("GATHER", (1, WIDE), np.zeros(WIDE, "int32")),
    "scatter": one("SCATTER_ND", [[0]], (1,), [WIDE**2]),
    "random": one("RANDOM_UNIFORM", [WIDE, WIDE]),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", GREEDY)
def test_a_large_result_is_refused_before_it_is_allocated(name, backend):
    tflrun.set_limits(tensor_bytes=1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(tflrun.Error, match="TFLRUN_MAX_TENSOR_BYTES"):
            model = tflrun.load(GREEDY[name], backend)
            model.run(*(np.zeros(port.shape, port.dtype) for port in model.inputs))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_memory_that_cannot_be_had_is_an_error_and_the_model_lives_on(backend):
    net = Net()
    content = net.model(net.op("TILE", net.input((1,)), net.input((1,), "int32")))
    script = f"""
        import resource, tflrun
        model = tflrun.load({content!r}, {backend!r}, threads=1)
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        tflrun.set_limits(work_per_byte=1e12)
        try:
            model.run([1], [2**29])
        except tflrun.BackendError as error:
            print(error, model.run([7], [2])[0])
    """
    status, out, errors = processes.run(script, OPENBLAS_NUM_THREADS=1)
    assert status == 0 and "memory" in out and out.endswith("[7. 7.]\n"), errors


def nested(depth, calls):
    graph = None
    for _ in range(depth + 1):
        net = Net()
        x = net.input((1,))
        for _ in range(calls if graph else 0):
            x = net.op("STABLEHLO_COMPOSITE", x, decomposition_subgraph_index=graph)
        graph = net.returning(x)
    return net.model(x)


@pytest.mark.parametrize(
    ("name", "value", "model"),
    [
        ("tensor_bytes", None, one("NEG", (2**20, 2**20))),
        ("tensor_bytes", None, one("NEG", (0, 2**30, 2**30))),
        ("rank", None, one("NEG", (1,) * 17)),
        ("total_bytes", 100, Net().model(constant([0.0] * 20), tensor((20,), variable=True))),
        ("total_bytes", 100, one("NEG", (40,))),
        ("operators", 3, programs.running_total()),
        ("operators", 100, nested(7, 2)),
        ("work_per_byte", 10_000, nested(7, 2)),
        ("nesting", None, nested(33, 1)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_model_past_a_limit_is_refused(name, value, model):
    tflrun.set_limits(**{name: value})
    with pytest.raises(tflrun.ModelError, match=f"TFLRUN_MAX_{name.upper()}"):
        loaded = tflrun.load(model, "cpu")
        loaded.run(*(np.zeros(port.shape, port.dtype) for port in loaded.inputs))


def test_loop_iterations_are_counted_for_each_run():
    net = Net()
    stop, x = net.input((), "int32"), net.input(())
    results = programs.counted_loop(net, constant(0), stop, [x], lambda body, i, x: [x])
    model = tflrun.load(net.model(*results), "reference")
    tflrun.set_limits(loop_turns=5)
    assert model.run(5, 1)[0] == model.run(5, 1)[0] == 1
    with pytest.raises(tflrun.ModelError, match=r"WHILE .* 6 loop iterations"):
        model.run(6, 1)


def counting_model():
    net = Net()
    stop, x = net.input((), "int32"), net.input(())
    results = programs.counted_loop(
        net, constant(0), stop, [x], lambda body, i, x: [body.op("ADD", x, 1.0)]
    )
    return net.model(*results)


@pytest.mark.parametrize(("backend", "iterations"), [("cpu", 300_000), ("reference", 20_000)])
def test_a_long_loop_is_within_the_default_limits(backend, iterations):
    assert tflrun.load(counting_model(), backend).run(iterations, 0)[0] == iterations


def test_a_loop_whose_values_repeat_is_stopped_long_before_the_limit(backend):
    tflrun.set_limits(loop_turns=5000)
    with pytest.raises(tflrun.ModelError, match=r"WHILE .* never ends"):
        tflrun.load(programs.endless_loop(["NEG"]), backend).run(1.0)


def test_a_counter_that_the_condition_ignores_does_not_hide_an_endless_loop():
    net = Net()
    state = [net.input((), "bool"), net.input((), "int32")]
    condition, (go, _) = programs.scope(*state)
    body, (again, count) = programs.scope(*state)
    results = net.op(
        "WHILE",
        *state,
        out=[tensor((), "bool"), tensor((), "int32")],
        cond_subgraph_index=condition.returning(go),
        body_subgraph_index=body.returning(again, body.op("ADD", count, 1)),
    )
    with pytest.raises(tflrun.ModelError, match="never ends"):
        tflrun.load(net.model(*results), "cpu").run(True, 0)


def test_a_loop_that_counts_in_a_variable_is_not_taken_for_endless():
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=programs.initializer(count=0))
    x = net.input(())
    condition, (stop,) = programs.scope(x)
    count = programs.read(condition, "count", ())
    condition.returning(condition.op("LESS", count, stop, out=tensor((), "bool")))
    body, (same,) = programs.scope(x)
    programs.assign(body, "count", body.op("ADD", programs.read(body, "count", ()), 1.0))
    net.op(
        "WHILE", x, cond_subgraph_index=condition.graph, body_subgraph_index=body.returning(same)
    )
    assert tflrun.load(net.model(programs.read(net, "count", ())), "cpu").run(2100)[0] == 2100


def laborious(op, *operands, out=None, **options):
    """A tuple stands for random numbers of that shape, which cost the file nothing."""
    net = Net()
    inputs = [
        net.op("RANDOM_UNIFORM", list(x), out=tensor(x)) if isinstance(x, tuple) else x
        for x in operands
    ]
    outputs = out or [tensor((1,), dynamic=True)]
    return net.model(*net.op(op, *inputs, out=outputs, **options))


SAME = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
IMAGE = (1, 512, 512, 1)
LABORIOUS = {
    "convolution": laborious("CONV_2D", IMAGE, IMAGE, None, **SAME),
    "pool": laborious("MAX_POOL_2D", IMAGE, filter_height=999, filter_width=999, **SAME),
    "window": laborious("REDUCE_WINDOW", (2**17,), 0.0, [2**16], [1], [1], reduce_function=1),
    "response": laborious("LOCAL_RESPONSE_NORMALIZATION", (1, 1, 1, 2**18), radius=2**30),
    "sequence": laborious(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        *((1, 10**5, 1), (1, 1), (1, 1), (1,), tensor((1, 1), variable=True)),
    ),
    "hashes": laborious("LSH_PROJECTION", (2**10, 32), (2**14,), type=2),
    "random bits": laborious("RANDOM_STANDARD_NORMAL", [2**22]),
    "samples": laborious("MULTINOMIAL", (10**5, 1), 1, out=[tensor((1,), "int64")]),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", LABORIOUS)
def test_work_out_of_proportion_is_refused_before_it_is_done(name, backend):
    tflrun.set_limits(work_per_byte=10**6, tensor_bytes=1 << 60)
    model = tflrun.load(LABORIOUS[name], backend)
    with pytest.raises(tflrun.ModelError, match=r"^(?!RANDOM_UNIFORM).*TFLRUN_MAX_WORK_PER_BYTE"):
        model.run()


def test_work_is_counted_over_the_iterations_of_each_run(backend):
    model = tflrun.load(programs.endless_loop(), backend)
    tflrun.set_limits(work_per_byte=1000)
    with pytest.raises(tflrun.ModelError, match=r"WHILE .*TFLRUN_MAX_WORK_PER_BYTE"):
        model.run(1.0)
    assert np.isnan(model.run(np.nan)[0])


def test_larger_inputs_may_ask_for_more_work():
    tflrun.set_limits(work_per_byte=1000)
    x = np.ones(2**20, "float32")
    assert tflrun.load(one("NEG", x.shape), "reference").run(x)[0].sum() == -x.size
    with pytest.raises(tflrun.ModelError, match="TFLRUN_MAX_WORK_PER_BYTE"):
        tflrun.load(one("FILL", [x.size], ()), "reference").run(1)


def test_a_constant_of_a_plan_counts_as_work():
    options = {f"stride_{axis}": 1 for axis in "dhw"} | {"dilation_h_factor": 2**28}
    weights = np.ones((1, 2, 1, 1, 1), "float32")
    model = one("CONV_3D_TRANSPOSE", [1] * 5, weights, (1,) * 5, padding="SAME", **options)
    with pytest.raises(tflrun.ModelError, match="TFLRUN_MAX_WORK_PER_BYTE"):
        tflrun.load(model, "cpu").run(np.ones((1,) * 5, "float32"))


def test_every_n_gram_counts_as_work():
    options = {"ngram_size": 30, "max_skip_size": 60, "out": tensor((1,), "S")}
    tflrun.set_limits(work_per_byte=100_000)
    with pytest.raises(tflrun.ModelError, match="TFLRUN_MAX_WORK_PER_BYTE"):
        tflrun.load(one("SKIP_GRAM", np.array([b"word " * 60]), **options))


def test_operators_before_a_bad_one_are_planned_once():
    net = Net()
    x = net.input((2,))
    for _ in range(20):
        x = net.op("NEG", x)
    with mock.patch.object(Operation, "lower", autospec=True, side_effect=Operation.lower) as lower:
        tflrun.load(net.model(net.op("RESHAPE", x, [3])), "cpu")
    assert lower.call_count == 21


def test_a_call_beats_the_environment(monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_RANK", "2e1")
    tflrun.set_limits(rank=3)
    assert limit("rank") == 3
    tflrun.set_limits(rank=None)
    assert limit("rank") == 20


@pytest.mark.parametrize("limits", [{"ranks": 1}, {"rank": -1}, {"rank": "many"}])
def test_a_bad_limit(limits):
    with pytest.raises(tflrun.InputError):
        tflrun.set_limits(**limits)
