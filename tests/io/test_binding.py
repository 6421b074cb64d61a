import numpy as np
import pytest

import tflrun
from tests.models import Net
from tflrun import InputError
from tflrun.io.fit.target import FitOptions
from tflrun.io.inputs import read_inputs, targets_of
from tflrun.io.random import random_inputs

A, B = np.float32([1]), np.float32([2])


def read(model, arguments, spare=None):
    return read_inputs(targets_of(model, FitOptions()), arguments, spare)[0]


@pytest.fixture
def model():
    """f(a, b), stored as b, a, as the converter often does."""
    net = Net()
    b, a = net.input((1,), name="default_b:0"), net.input((1,), name="default_a:0")
    y = net.op("SUB", a, b)
    content = net.model(y, signatures={"f": net.signature({"a": a, "b": b}, {"y": y})})
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("named.npz", a=A, b=B)
    np.savez("ordered.npz", B, A)
    np.savez("numbered.npz", **{"1": A, "0": B})
    np.savez("only_a.npz", a=A)
    np.savez("strange.npz", p=A, q=B)
    return tflrun.load(content, backend="reference")


@pytest.mark.parametrize(
    "arguments",
    [
        "a=a.npy b=b.npy",
        "default_a:0=a.npy default_b:0=b.npy",
        "1=a.npy 0=b.npy",
        "b.npy a.npy",
        "a.npy b=b.npy",
        "named.npz",
        "ordered.npz",
        "numbered.npz",
        "only_a.npz b.npy",
        "a=named.npz b.npy",
    ],
)
def test_every_way_to_bind_agrees_and_is_shown(arguments, model, caplog):
    assert model.run(*read(model, arguments.split()))["y"].tolist() == [-1]
    assert "input 0 'b' (float32[1]) takes" in caplog.text
    assert "WARNING" not in caplog.text


def test_a_file_named_after_another_input_gets_a_warning(model, caplog):
    read(model, ["a.npy", "b.npy"])
    assert "a.npy goes to input 'b' by position" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing is given for 'b', 'a'"),
        ("a=a.npy", "Add --input b=FILE, or --random"),
        ("c=a.npy", "no input 'c'"),
        ("2=a.npy", "no input '2'"),
        ("a=a.npy 1=b.npy", "given twice"),
        ("a.npy a.npy a.npy", "too many"),
        ("strange.npz", "'p', 'q': no such input"),
        ("a=strange.npz", "none is 'a'"),
        ("- -", "only once"),
    ],
)
def test_a_binding_that_cannot_be_made(arguments, message, model):
    with pytest.raises(InputError, match=message):
        read(model, arguments.split())


def test_random_values_fill_the_rest_and_follow_the_seed(model):
    first, again, other = (
        read(model, ["a=a.npy"], spare=random_inputs(model.inputs, seed)) for seed in (1, 1, 2)
    )
    assert first[1] == other[1] == A
    assert first[0] == again[0] != other[0]


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "int64", "bool", "complex64", "S"])
@pytest.mark.parametrize("shape", [(), (64,)])
def test_random_values_suit_every_type(dtype, shape, taking):
    model = taking(shape, dtype)
    (values,) = model.run(*random_inputs(model.inputs))
    assert values.shape == shape
    assert len(set(values.ravel().tolist())) > len(shape)
