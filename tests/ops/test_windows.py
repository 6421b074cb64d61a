import numpy as np
import pytest

from tests.models import Net, tensor
from tests.one_operator import One, ints, numbered
from tflrun import ModelError


def region(*names):
    net = Net()
    old, result = net.input(()), net.input(())
    for name in names:
        result = net.op(name, old, result)
    return net.returning(result)


def scatter(body):
    """Pairs, of which two overlap, one hangs over the end, and one misses."""
    return One(
        "STABLEHLO_SCATTER",
        numbered(5),
        ints(0, 1, 4, -(2**31)),
        numbered(4, 2) * 10,
        update_window_dims=[1],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
        update_computation_subgraph_index=body,
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [([], [10, 30, 40, 4, 50]), (["STABLEHLO_MULTIPLY"], [10, 1200, 120, 4, 250])],
)
def test_scatter_drops_what_falls_outside(names, expected):
    scatter(region(*names)).gives(expected)


def test_a_region_that_is_not_supported_is_named():
    scatter(region("STABLEHLO_ADD", "DIV")).fails(ModelError, "STABLEHLO_ADD and DIV")


def test_gather_moves_windows_inside():
    x = numbered(4, 5)
    options = {"offset_dims": [0], "collapsed_slice_dims": [0], "start_index_map": [1, 0]}
    one = One(
        "STABLEHLO_GATHER",
        x,
        ints([9, -9, 1], [0, 2, 9]),
        out=[tensor((2, 3))],
        index_vector_dim=0,
        slice_sizes=[1, 2],
        **options,
    )
    one.gives(np.transpose([x[0, 3:], x[2, :2], x[3, 1:3]]))


def test_a_window_larger_than_its_tensor_gives_nothing():
    One("REDUCE_WINDOW", numbered(2), 0.0, [3], [1], [1], reduce_function=1).gives([])


def test_index_vectors_must_lie_along_an_axis():
    one = One("STABLEHLO_GATHER", numbered(4), ints(0), index_vector_dim=2**31 - 1, slice_sizes=[1])
    one.fails(ModelError, "has no axis")


@pytest.mark.parametrize(("name", "combine"), [("MAXIMUM", np.max), ("ADD", np.sum)])
def test_a_region_may_hold_a_builtin_operator(name, combine):
    x, window = numbered(2, 4, 6), {"window_dimensions": [2, 2, 2], "window_strides": [2, 2, 2]}
    one = One("STABLEHLO_REDUCE_WINDOW", x, 0.0, body_subgraph_index=region(name), **window)
    one.gives(combine(x.reshape(1, 2, 2, 2, 3, 2), axis=(1, 3, 5)))
