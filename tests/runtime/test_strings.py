"""Trailing NULs are part of a string, by every way into and out of a model."""

import numpy as np
import pytest

import tflrun
from tests.models import Net, litert
from tflrun.devtools.testing.cases import read_case, write_case
from tflrun.devtools.testing.record import record
from tflrun.devtools.tolerance import Tolerance, mismatch
from tflrun.io.fit.target import FitOptions
from tflrun.io.inputs import read_inputs, targets_of
from tflrun.io.write.files import write_arrays
from tflrun.ops.custom import _copied

TEXT = b"a\0b\0\0"


def identity(shape=()):
    net = Net()
    x = net.input(shape, "S1", name="x")
    return net.model(x, signatures={"main": net.signature({"x": x}, {"y": x})})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (TEXT, TEXT),
        (TEXT.decode(), TEXT),
        (np.bytes_(TEXT), TEXT),
        (np.array(TEXT), TEXT),
        (np.array(TEXT, object), TEXT),
        (b"", b""),
        ([TEXT, b"c"], [TEXT, b"c"]),
        (np.array([b"long", b"c"]), [b"long", b"c"]),
    ],
)
def test_every_python_interface_keeps_them(value, expected):
    content = identity(np.shape(expected))
    interpreter = tflrun.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, value)
    interpreter.invoke()
    assert interpreter.get_tensor(0).tolist() == expected
    assert interpreter.get_signature_runner()(x=value)["y"].tolist() == expected
    assert tflrun.load(content).run(value)[0].tolist() == expected
    assert _copied(value, np.dtype(object)).tolist() == expected  # a custom operator's result


def test_litert_keeps_them_too():
    assert litert(identity(), np.array(TEXT))[0].item() == TEXT


def test_files_keep_them_or_say_that_they_cannot(tmp_path, caplog):
    path = tmp_path / "x.npy"
    write_arrays(path, {"y": np.array(TEXT, object)})
    (array,), _ = read_inputs(targets_of(tflrun.load(identity()), FitOptions()), [str(path)])
    assert array.item() == TEXT
    assert not caplog.text
    write_arrays(path, {"y": np.array([TEXT], object)})
    assert "end in NUL bytes" in caplog.text


@pytest.mark.parametrize("texts", [[TEXT], [b""], [b"long", b"c"]])
def test_a_case_gives_back_its_strings_without_padding(texts, tmp_path):
    model = tflrun.load(identity())
    write_case(tmp_path, record(model, [[np.array(text, object)] for text in texts]))
    assert [model.run(*step)[0].item() for step in read_case(tmp_path).inputs] == texts


def test_two_runs_that_differ_by_a_nul_differ():
    assert mismatch(np.array([b"a\0"], object), np.array([b"a"], object), Tolerance())
