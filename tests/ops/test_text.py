import numpy as np
import pytest

import tflrun
from tests.models import Net, tensor
from tests.one_operator import One


@pytest.mark.parametrize("length", [1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125, 200])
def test_rows_of_any_length_hash_as_in_litert(rng, length):
    seeds, rows = rng.random((4, 16), "float32"), rng.integers(0, 256, (3, length), "uint8")
    One("LSH_PROJECTION", seeds, rows, out=["int32"], type=1).matches_litert()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("every", [False, True])
def test_skip_grams_come_in_litert_s_order(size, every):
    sentence = np.array([b"a bb  c\td e\n"])
    options = {"ngram_size": size, "max_skip_size": 1, "include_all_ngrams": every}
    One("SKIP_GRAM", sentence, **options).matches_litert()


def test_a_sentence_shorter_than_a_gram_has_none():
    One("SKIP_GRAM", np.array([b"a b"]), ngram_size=3, include_all_ngrams=True).gives([])


@pytest.mark.parametrize("length", [0, 3, 3000])
def test_strings_are_sliced_and_compared_at_any_length(length):
    net = Net()
    x = net.input((3, 2), "S1", dynamic=True)
    bounds = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}
    column = tensor((3,), "S1", dynamic=True)
    net.op("STRIDED_SLICE", x, [0, 1], [0, 2], [-1, 1], out=column, **bounds)
    is_one = net.op("EQUAL", column, np.array(b"1"), out=tensor((3,), "bool", dynamic=True))
    model = tflrun.load(net.model(column, is_one))
    for start in range(3):
        words = np.arange(start, start + 2 * length).astype("S").reshape(-1, 2)
        sliced, found = model.run(words)
        assert sliced.tolist() == words[::-1, 1].tolist()
        assert found.tolist() == (words[::-1, 1] == b"1").tolist()
