import logging

import numpy as np
import pytest

import tflrun
from test_models.metadata import feature, with_metadata
from tests.models import Net
from tflrun.io.fit.target import FitOptions
from tflrun.io.inputs import read_inputs, targets_of


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "tflrun")


@pytest.fixture
def taking():
    """A model with one input, which `about` describes as metadata does."""

    def build(shape, dtype="float32", about=None, **fields):
        net = Net()
        content = net.model(net.input(shape, dtype, name="x", **fields))
        if about:
            content = with_metadata(content, [about], [feature("y")])
        return tflrun.load(content, backend="reference")

    return build


@pytest.fixture
def read():
    """What a model's only input gets from a file, or from an array saved as one."""

    def read(model, given, **options):
        if not isinstance(given, str):
            np.save("given.npy", given)
            given = "given.npy"
        (array,), _ = read_inputs(targets_of(model, FitOptions(**options)), [given])
        assert array.dtype == model.inputs[0].dtype
        return array

    return read
