"""An index that comes from data and lies outside is an error on every backend."""

import numpy as np
import pytest

import tflrun
from tests.models import constant
from tests.one_operator import One, ints, numbered

FLOAT = ["float32"]
# Each takes its first array as the indices, and accepts it as it stands here.
INDEXING = {
    "gather": One("GATHER", constant(numbered(3, 2)), ints(1), out=FLOAT, axis=0),
    "gather_nd": One("GATHER_ND", constant(numbered(3, 2)), ints([1, 1]), out=FLOAT),
    "embedding": One("EMBEDDING_LOOKUP", ints(1), constant(numbered(3, 2)), out=FLOAT),
    "sparse embedding": One(
        "EMBEDDING_LOOKUP_SPARSE", ints(1), [[0, 0]], [1, 1], [1.0], numbered(3, 2), out=FLOAT
    ),
    "scatter": One("SCATTER_ND", ints([1]), numbered(1), [4], out=FLOAT),
    "sparse_to_dense": One("SPARSE_TO_DENSE", ints(1), [4], numbered(1), 0.0, out=FLOAT),
    "slice": One("SLICE", constant(numbered(4)), ints(1), [2], out=FLOAT),
    "strided_slice": One(
        "STRIDED_SLICE", constant(numbered(4)), ints(1), [0], [1], out=FLOAT, shrink_axis_mask=1
    ),
    "reverse_sequence": One(
        "REVERSE_SEQUENCE", constant(numbered(1, 4)), ints(1), out=FLOAT, seq_dim=1, batch_dim=0
    ),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_outside_fails_and_leaves_the_model_usable(backend, name):
    one = INDEXING[name]
    indices, *others = one.inputs
    model = tflrun.load(one.model, backend, strict=True)
    for outside in (5, -5, 2**31 - 1, -(2**31)):
        with pytest.raises(tflrun.InputError, match="outside"):
            model.run(np.full_like(indices, outside), *others)
    np.testing.assert_array_equal(model.run(*one.inputs)[0], one.run("reference")[0])
