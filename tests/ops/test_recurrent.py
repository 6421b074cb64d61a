import numpy as np
import pytest

import tflrun
from tests.layers import Layer, fed, weights
from tests.models import litert, tensor
from tflrun import ModelError
from tflrun.compiler import pipeline

BATCH, STEPS, DEPTH, CELLS = 3, 6, 5, 8
RNN = "UNIDIRECTIONAL_SEQUENCE_RNN"
TANH = {"fused_activation_function": "TANH"}


@pytest.fixture(autouse=True, params=["unrolled", "looped"])
def short_sequences(request, monkeypatch):
    if request.param == "looped":
        monkeypatch.setattr("tflrun.ops.recurrent.sequence._MOST_UNROLLED", 1)


def state(width, dtype="float32", batch=BATCH, **fields):
    return tensor((batch, width), dtype, variable=True, **fields)


def float_lstm(rng, depth=DEPTH, recurrent=(CELLS, CELLS)):
    """Operands 1 to 17."""
    shapes = [(CELLS, depth)] * 4 + [recurrent] * 4 + [None] * 3 + [(CELLS,)] * 4 + [None] * 2
    return [shape and weights(rng, shape) for shape in shapes]


def integer_lstm(rng, features, cell_scale=2**-11, intermediates=5, steps=3):
    def each(count, shape, dtype, scale, most=None, wanted=True):
        made = [
            weights(rng, shape, dtype, most, scale=scale * rng.uniform(1, 2)) for _ in range(count)
        ]
        if count > 1 and "cifg" in features:
            made[0] = None
        return made if wanted else [None] * count

    projected = "projection" in features
    output = {"scale": 0.0071, "zero_point": 9}
    hidden = {"scale": 0.0043, "zero_point": -30} if projected else output
    gates = [tensor((0,), "int16", scale=rng.uniform(2e-4, 4e-4)) for _ in range(intermediates - 1)]
    return Layer(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        fed(rng, (40, steps, DEPTH), "int8", scale=0.013, zero_point=-5),
        *each(4, (CELLS, DEPTH), "int8", 0.004),
        *each(4, (CELLS, CELLS), "int8", 0.004),
        *each(3, (CELLS,), "int16", 2e-5, wanted="peephole" in features),
        *each(4, (CELLS,), "int32", 5e-5, 9999),
        *each(1, (CELLS, CELLS), "int8", 0.004, wanted=projected),
        *each(1, (CELLS,), "int32", 2e-5, 999, wanted=projected),
        state(CELLS, "int8", 40, **output),
        state(CELLS, "int16", 40, scale=cell_scale),
        *each(4, (CELLS,), "int16", 3e-5, wanted="norm" in features),
        out=[tensor((), "int8", **output)],
        intermediates=[*gates, tensor((0,), "int8", **hidden)],
        **TANH,
        **({"cell_clip": 0.7, "proj_clip": 0.4} if "clip" in features else {}),
    )


@pytest.mark.parametrize(
    ("features", "cell_scale"),
    [
        ("peephole", 2**-15),
        ("projection", 2**-9),
        ("norm", 2**-12),
        ("cifg peephole projection norm clip", 2**-11),
    ],
)
def test_integer_lstm(rng, features, cell_scale):
    integer_lstm(rng, features, cell_scale).matches_litert()


def test_integer_lstms_that_cannot_run(rng):
    integer_lstm(rng, "", cell_scale=0.0003).fails(ModelError, "power of two")
    integer_lstm(rng, "", intermediates=12).fails(ModelError, "needs 5 intermediate")


def test_diagonal_recurrent_weights(rng):
    operands = *float_lstm(rng, recurrent=(CELLS,)), state(CELLS), state(CELLS)
    x = fed(rng, (BATCH, STEPS, DEPTH))
    layer = Layer(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, diagonal_recurrent_tensors=True, **TANH
    )
    layer.matches_litert(atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_auxiliary_input_of_a_bidirectional_lstm(rng, weighted):
    Layer(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        fed(rng, (STEPS, BATCH, DEPTH)),
        *float_lstm(rng),
        *float_lstm(rng),
        *(state(CELLS) for _ in range(4)),
        fed(rng, (STEPS, BATCH, DEPTH)),
        *(weights(rng, (CELLS, DEPTH)) if weighted else None for _ in range(8)),
        out=[tensor(), tensor()],
        **TANH,
    ).matches_litert(atol=1e-5)


def test_the_basic_lstm_in_uint8(rng):
    byte, cell = {"scale": 2**-7, "zero_point": 128}, {"scale": 2**-11}
    Layer(
        "LSTM",
        fed(rng, (50, DEPTH), "uint8", **byte),
        fed(rng, (50, CELLS), "uint8", **byte),
        weights(rng, (4 * CELLS, DEPTH + CELLS), "uint8", scale=0.013, zero_point=120),
        weights(rng, (4 * CELLS,), "int32", 9999, scale=0.013 / 128),
        fed(rng, (50, CELLS), "int16", **cell),
        out=[
            tensor((), dtype, **fields) for dtype, fields in [("uint8", byte), ("int16", cell)] * 2
        ],
        kernel_type=1,
        **TANH,
    ).matches_litert()


def test_the_basic_lstm_keeps_variables_between_runs(rng):
    x = fed(rng, (BATCH, DEPTH))
    w, bias = weights(rng, (4 * CELLS, DEPTH + CELLS)), weights(rng, (4 * CELLS,))

    def basic(output, cell):
        out = [tensor() for _ in range(4)]
        return Layer("LSTM", x, output, w, bias, cell, out=out, kernel_type=1, **TANH).model

    model = tflrun.load(basic(state(CELLS), state(CELLS)), backend="reference")
    output, cell, *_ = model.run(x.value)
    explicit = basic(fed(rng, output.shape), fed(rng, cell.shape))
    expected = litert(explicit, x.value, output, cell)[0]
    np.testing.assert_allclose(model.run(x.value)[0], expected, atol=1e-5)


def rnn(rng, steps, batch=BATCH):
    parameters = [weights(rng, shape) for shape in ((1, DEPTH), (1, 1), (1,))]
    x = fed(rng, (batch, steps, DEPTH))
    return Layer(RNN, x, *parameters, state(1), **TANH)


@pytest.mark.parametrize("steps", [32, 33, 300])
def test_a_sequence_of_any_length_is_compiled(rng, steps, caplog):
    rnn(rng, steps).matches_litert(atol=1e-4)
    assert not caplog.text


def test_a_longer_sequence_needs_no_more_code(rng):
    def kernels(steps):
        found = []
        with pipeline.observing(lambda step, ir: step.name == "fuse" and found.extend(ir.kernels)):
            model = tflrun.load((layer := rnn(rng, steps)).model, "cpu", strict=True)
            model.run(*layer.inputs)
        assert [(p.op, p.backend) for p in model.placement] == [(RNN, "cpu")]
        return len(found)

    assert 0 < kernels(100) == kernels(10_000)


@pytest.mark.opencl
@pytest.mark.parametrize("steps", [20, 301])
def test_a_sequence_of_any_length_stays_on_the_gpu(rng, steps):
    layer = rnn(rng, steps)
    model = tflrun.load(layer.model, "acl_cl")
    (expected,) = litert(layer.model, *layer.inputs)
    np.testing.assert_allclose(model.run(*layer.inputs)[0], expected, atol=1e-4)
    assert [(p.backend, p.reason) for p in model.placement] == [("acl_cl", None)]


@pytest.mark.parametrize("features", ["", "cifg peephole projection norm clip"])
def test_a_long_integer_lstm_is_exact_from_run_to_run(rng, features):
    layer = integer_lstm(rng, features, steps=40)
    layer.matches_litert()
    models = [tflrun.load(layer.model, name, strict=True) for name in ("cpu", "reference")]
    for _ in range(3):
        np.testing.assert_array_equal(*(model.run(*layer.inputs)[0] for model in models))


def test_an_empty_sequence(rng):
    rnn(rng, 0).gives(np.zeros((BATCH, 0, 1)))


def test_a_state_for_another_batch(rng):
    rnn(rng, 2, batch=1).fails(ModelError, "not for a batch of 1")


@pytest.mark.parametrize("memory", [1, 4])
def test_integer_svdf(rng, memory):
    Layer(
        "SVDF",
        fed(rng, (50, DEPTH), "int8", scale=0.013, zero_point=7),
        weights(rng, (CELLS, DEPTH), "int8", scale=0.017),
        weights(rng, (CELLS, memory), "int16", scale=3e-5),
        weights(rng, (CELLS // 2,), "int32", 2**26, scale=9e-9),
        state(CELLS * memory, "int16", batch=50, scale=3e-4),
        out=[tensor((), "int8", scale=0.04, zero_point=-9)],
        rank=2,
        fused_activation_function="RELU",
    ).matches_litert()
