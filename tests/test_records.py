from typing import NamedTuple

import numpy as np
import pytest

from tflrun import records


class Pair(NamedTuple):
    first: object
    second: object


def test_plain_data_comes_back_with_its_types():
    value = [Pair((1, 2), {3: b"\n\0", (4,): None}), "\udc80\n", 2**70, 0.1, True, np.dtype("i1")]
    decoded = records.decode(records.encode(value), [Pair])
    assert repr(decoded) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype="int16").reshape(2, 3).T,
        np.array(-0.0, "float32"),
        np.zeros((2, 0), "bool"),
        np.zeros((300, 300), "complex64"),
        np.array([[b"a\0", "handle"]], object),
    ],
    ids=lambda array: str(array.dtype),
)
def test_an_array_comes_back_read_only(array):
    content = records.encode(array)
    decoded = records.decode(content, [])
    assert (decoded.shape, decoded.dtype) == (array.shape, array.dtype)
    assert repr(decoded.tolist()) == repr(array.tolist())
    assert not decoded.flags.writeable
    assert len(content) < 200
