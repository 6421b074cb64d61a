"""Runs a single operator by its reference and by its lowering, with nothing to compile."""

from unittest import mock

import numpy as np
import pytest

import tflrun
from tests.models import Net, Tensor, litert, tensor
from tflrun.backends.reference import KernelInterpreter
from tflrun.backends.table import BackendTable


def interpreted():
    """Within this, the `cpu` backend runs its kernels in NumPy."""
    return mock.patch.object(BackendTable, "open", return_value=KernelInterpreter())


def ints(*values):
    return np.array(values, "int32")


def numbered(*shape, dtype="float32"):
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)


class One:
    """Arrays are the model's inputs; other operands are constants. `out` lists output types."""

    def __init__(self, name, *operands, out=None, **options):
        net = Net()
        self.inputs = [x for x in operands if isinstance(x, np.ndarray)]
        operands = [
            net.input(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in operands
        ]
        outputs = [
            kind if isinstance(kind, Tensor) else tensor((), kind)
            for kind in out or [self.inputs[0].dtype]
        ]
        self.model = net.model(*net.op(name, *operands, out=outputs, **options))

    def run(self, backend):
        if backend != "lowered":
            return list(tflrun.load(self.model, backend=backend).run(*self.inputs))
        with interpreted():
            return self.run("cpu")

    def gives(self, *expected, atol=0):
        for backend in ("reference", "lowered"):
            for actual, wanted in zip(self.run(backend), expected, strict=True):
                assert actual.shape == np.shape(wanted), backend
                if atol:
                    np.testing.assert_allclose(actual, wanted, 0, atol, err_msg=backend)
                else:
                    np.testing.assert_array_equal(actual, wanted, err_msg=backend)

    def matches_litert(self, atol=0):
        self.gives(*litert(self.model, *self.inputs), atol=atol)

    def matches_litert_on_cpu(self, atol=0):
        """For sizes that the NumPy interpreter would take too long over. Nothing may fall back."""
        results = tflrun.load(self.model, "cpu", strict=True).run(*self.inputs)
        for actual, wanted in zip(results, litert(self.model, *self.inputs), strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, 0, atol)

    def fails(self, error, message):
        for backend in ("reference", "lowered"):
            with pytest.raises(error, match=message):
                self.run(backend)
