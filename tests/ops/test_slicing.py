import numpy as np
import pytest

import tflrun
from tests.one_operator import One, interpreted, ints, numbered
from tflrun import InputError, ModelError


def random_key(rng, shape):
    """A NumPy index, with every kind of entry."""

    def bound():
        return None if rng.random() < 0.3 else int(rng.integers(-6, 7))

    key = [
        int(rng.integers(-extent, extent))
        if rng.random() < 0.3
        else slice(bound(), bound(), int(rng.choice([-3, -1, 1, 1, 2])))
        for extent in shape
    ]
    first, last = sorted(rng.integers(0, len(shape) + 1, 2))
    key[first:last] = [...] if rng.random() < 0.5 else key[first:last]
    for _ in range(rng.integers(3)):
        key.insert(rng.integers(len(key) + 1), None)
    return key


def strided_slice(x, key, operand):
    cuts = [k if isinstance(k, slice) else slice(k if isinstance(k, int) else 0, 0) for k in key]
    members = {
        "begin": [cut.start is None for cut in cuts],
        "end": [cut.stop is None for cut in cuts],
        "shrink_axis": [isinstance(k, int) for k in key],
        "ellipsis": [k is ... for k in key],
        "new_axis": [k is None for k in key],
    }
    masks = {f"{name}_mask": sum(b << i for i, b in enumerate(m)) for name, m in members.items()}
    begin, end = [cut.start or 0 for cut in cuts], [cut.stop or 0 for cut in cuts]
    strides = [cut.step or 1 for cut in cuts]
    return One("STRIDED_SLICE", x, operand(begin), operand(end), strides, **masks)


@pytest.mark.parametrize("operand", [list, np.int32], ids=["constant", "fed"])
def test_strided_slice_is_numpy_indexing(rng, operand):
    for _ in range(60):
        x = numbered(*rng.integers(1, 6, rng.integers(1, 4)))
        key = random_key(rng, x.shape)
        strided_slice(x, key, operand).gives(x[tuple(key)])


@pytest.mark.parametrize(
    "one",
    [
        One("SLICE", numbered(9, 2), ints(0, 0), [1, 2]),
        One("STRIDED_SLICE", numbered(9, 2), ints(0, 0), [1, 2], [1, 1], offset=True),
        One("STRIDED_SLICE", numbered(9, 2), ints(0), [0], [1], shrink_axis_mask=1),
    ],
    ids=["size", "offset", "shrink"],
)
def test_one_plan_serves_every_start(one):
    x, begin = one.inputs[0], one.inputs[1].copy()
    with interpreted():
        model = tflrun.load(one.model, backend="cpu")
        for row in range(9):  # more starts than a plan may have variants
            begin[0] = row
            assert model.run(x, begin)[0].ravel().tolist() == x[row].tolist()
            assert [entry.backend for entry in model.placement] == ["interpreter"]
        begin[0] = 9
        with pytest.raises(InputError, match=r"reaches outside \[9, 2\]"):
            model.run(x, begin)


def test_a_constant_slice_outside_is_the_models_fault():
    One("SLICE", numbered(4), [3], [2]).fails(ModelError, "reaches outside")
    One("SLICE", numbered(4), [-1], [1]).fails(ModelError, "reaches outside")
    One("STRIDED_SLICE", numbered(4), [0], [4], [0]).fails(ModelError, "stride is zero")


def test_a_slice_may_be_empty_at_the_end():
    One("SLICE", numbered(4, 2), ints(4, 0), [0, 2]).gives(np.empty((0, 2)))
    One("SLICE", numbered(4, 2), [4, 0], [-1, -1]).gives(np.empty((0, 2)))


def test_strings_keep_their_trailing_zeros():
    words = np.array([b"a\0", b"", b"c\0\0"], object)
    one = One("STRIDED_SLICE", words.astype("S"), [0], [0], [-2], begin_mask=1, end_mask=1)
    assert tflrun.load(one.model).run(words)[0].tolist() == [b"c\0\0", b"a\0"]


def test_an_update_is_moved_inside_from_any_distance():
    start = np.array([2**40, -(2**40)])
    One("DYNAMIC_UPDATE_SLICE", numbered(2, 3), -numbered(1, 2), start).gives(
        [[1, 2, 3], [-1, -2, 6]]
    )


@pytest.mark.parametrize("start", [(1, 2, 0), (9, 9, 9), (0, -1, 1)])
def test_a_patch_of_whole_pixels(start):
    x, patch = numbered(5, 11, 3), -numbered(2, 7, 3)
    One("DYNAMIC_UPDATE_SLICE", x, patch, ints(*start)).matches_litert()
