import numpy as np
import pytest

import tflrun
from tests.models import constant
from tests.one_operator import One, ints, numbered
from tflrun import InputError


@pytest.mark.parametrize("index", [-1, 3, 2**32 + 1])
def test_an_index_outside_fails_on_every_backend(backend, index):
    with pytest.raises(InputError, match=r"GATHER .* outside 0 to 2"):
        One("GATHER", numbered(3, 2), np.array([0, index]), axis=0).run(backend)


def test_every_lookup_checks_its_indices():
    One("GATHER_ND", numbered(3, 2), ints([0, 2])).fails(InputError, r"the shape \[3, 2\]")
    One("GATHER", numbered(0, 2), ints(0), axis=0).fails(InputError, "outside")
    table = constant(numbered(3, 2))
    One("EMBEDDING_LOOKUP", ints(3), table, out=["float32"]).fails(InputError, "outside")


def test_narrow_indices_reach_into_a_long_axis():
    One("GATHER", numbered(40000), np.int16([32767, 0]), axis=0).gives([32768, 1])


def test_no_indices_give_no_rows():
    One("GATHER", numbered(3, 2), ints(), axis=0).gives(np.empty((0, 2)))
    One("GATHER", numbered(0, 2), ints(), axis=0).gives(np.empty((0, 2)))


def test_one_string_is_gathered():
    One("GATHER", np.array([b"a", b"bc"]), np.array(1, "int32"), axis=0).gives(b"bc")


@pytest.mark.parametrize("count", [1, 2, 7, 8, 9])
def test_hashtable_lookup_finds_every_key_and_no_other(count):
    keys, wanted = np.arange(count, dtype="int32") * 2, np.arange(-1, 2 * count, dtype="int32")
    values = numbered(count, 2)
    One("HASHTABLE_LOOKUP", wanted, keys, values, out=["float32", "uint8"]).matches_litert()


def test_a_missing_string_is_empty():
    one = One("HASHTABLE_LOOKUP", ints(5, 6), [1, 5], np.array([b"a", b"b"]), out=["S", "uint8"])
    one.gives([b"b", b""], [1, 0])


def test_an_empty_bag_of_embeddings_is_zero():
    operands = ints(0, 1), ints([2, 0], [2, 1]), [3, 2], np.float32([1, 3]), numbered(2, 2)
    one = One("EMBEDDING_LOOKUP_SPARSE", *operands, out=["float32"], combiner=1)
    one.gives([[0, 0], [0, 0], [2.5, 3.5]])


@pytest.mark.parametrize(
    ("indices", "options", "expected"),
    [
        (ints(1), {"axis": 0}, [[b"c\0", b""]]),
        (np.array(1), {"axis": 1}, [b"b", b""]),
        (ints([1], [0]), {"axis": 1, "batch_dims": 1}, [[b"b"], [b"c\0"]]),
    ],
)
def test_strings_are_gathered_whole(indices, options, expected):
    model = tflrun.load(One("GATHER", np.empty((2, 2), "S1"), indices, **options).model, "cpu")
    words = [[b"a", b"b"], [b"c\0", b""]]
    for given in (words, np.array(words, object), [["a", "b"], ["c\0", ""]]):
        assert model.run(given, indices)[0].tolist() == expected


def test_a_scalar_index_gives_a_string_tensor():
    (picked,) = One("GATHER", np.array([b"a", b"bc"]), np.array(1), axis=0).run("cpu")
    assert (picked.shape, picked.dtype, picked.item()) == ((), object, b"bc")
