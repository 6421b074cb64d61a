import pytest

from tests import segments
from tests.segments import Sketch, sliding_over
from tflrun.backends.reference import KernelInterpreter
from tflrun.ir.functions import sigmoid, sqrt
from tflrun.ir.reduction import reduce
from tflrun.ir.types import FLOAT32

INTERPRETER = KernelInterpreter()


def fused_kinds(sketch):
    """Having checked that fusing changed no result."""
    segment = sketch.segment(INTERPRETER)
    sketch.check(INTERPRETER.compile(segment), tolerance=1e-6)
    return [kernel.kind for kernel in segment.kernels]


def pointwise(sketch, x, outputs=4):
    return sketch.contract(x, sketch.weights((outputs, 1, 1, x.shape[3])), sliding_over(x, 1))


def row_mean(sketch, x):
    def element(at):
        return reduce("add", x.shape[-1], lambda r: x[(*at, r)]) / x.shape[-1]

    return sketch.map(x.shape[:-1], FLOAT32, element).expand(-1)


def joined(sketch, a, b):
    def shifted(at):
        return (*at[:-1], at[-1] + a.shape[-1])

    shape = (*a.shape[:-1], a.shape[-1] + b.shape[-1])
    return sketch.assemble(shape, FLOAT32, [(a, lambda at: at), (b, shifted)])


def test_bias_activation_and_residual_join_a_convolution():
    sketch = Sketch()
    assert fused_kinds(sketch.returning(segments.convolution(sketch))) == ["contract"]


def test_a_value_used_twice_or_also_returned_needs_no_second_kernel():
    sketch = Sketch()
    x = pointwise(sketch, sketch.input((1, 3, 5, 2)))
    swish = sketch.apply(lambda a, b: a * b, x, sketch.apply(sigmoid, x))
    assert fused_kinds(sketch.returning(swish, x)) == ["contract"]


def test_concatenations_and_transposes_are_written_in_place():
    sketch = Sketch()
    x = sketch.input((1, 3, 5, 2))
    both = joined(sketch, pointwise(sketch, x), pointwise(sketch, x, 3))
    sketch.outputs.append(both)
    sketch.returning(pointwise(sketch, both).transpose((0, 3, 1, 2)))
    assert fused_kinds(sketch) == ["contract"] * 3


def test_a_layer_norm_is_one_kernel():
    sketch = Sketch()
    x = sketch.input((2, 3, 16))
    centred = sketch.apply(lambda a, mean: a - mean, x, row_mean(sketch, x))
    variance = row_mean(sketch, sketch.apply(lambda a: a * a, centred))
    scale = sketch.apply(lambda v: 1 / sqrt(v + 1e-5), variance)
    assert fused_kinds(sketch.returning(sketch.apply(lambda a, s: a * s, centred, scale))) == [
        "reduce"
    ]


def test_a_reduction_is_not_repeated_for_each_reader_of_a_column():
    sketch = Sketch()
    x = sketch.input((6, 8))
    means = row_mean(sketch, x.transpose((1, 0))).transpose((1, 0))
    assert fused_kinds(sketch.returning(sketch.apply(lambda a, m: a - m, x, means))) == [
        "reduce",
        "map",
    ]


def test_a_reduction_with_several_readers_joins_the_one_that_goes_through_its_rows():
    sketch = Sketch()
    x = sketch.input((2, 3, 16))
    mean, energy = row_mean(sketch, x), row_mean(sketch, sketch.apply(abs, x))
    ratio = sketch.apply(lambda a, b: a / b, mean, energy)
    scaled = sketch.apply(lambda a, m, e: (a - m) / e, x, mean, energy)
    assert fused_kinds(sketch.returning(scaled, ratio)) == ["reduce"]


def test_what_a_row_shares_is_not_computed_again_for_each_result_of_a_product():
    sketch = Sketch()
    scale = sketch.apply(sigmoid, sketch.input((1, 3, 5, 1)))
    y = pointwise(sketch, sketch.input((1, 3, 5, 2)), 40)
    assert fused_kinds(sketch.returning(sketch.apply(lambda a, b: a * b, y, scale))) == [
        "map",
        "contract",
    ]


def test_equal_maps_are_computed_once():
    sketch = Sketch()
    x = sketch.input((1, 3, 5, 2))
    sketch.returning(*(pointwise(sketch, sketch.apply(sigmoid, x)) for _ in range(2)))
    assert fused_kinds(sketch) == ["map", "contract", "contract"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_depth():
    sketch = Sketch()
    x = sketch.input((4,))
    for _ in range(300):
        x = sketch.apply(lambda a: a * 0.999 + 0.01, x)
    assert 1 < len(fused_kinds(sketch.returning(x))) < 10


@pytest.mark.parametrize("seed", range(150))
def test_fusing_a_random_graph_changes_no_result(seed):
    sketch = Sketch(seed)
    rng = sketch.rng
    pool = [sketch.input((2, 3, 4, 6))]

    def padded(x):
        shape = (x.shape[0], x.shape[1] + 2, *x.shape[2:])
        return sketch.map(shape, FLOAT32, lambda at: x.get((at[0], at[1] - 1, *at[2:]), 2))

    def cropped(x):
        return sketch.assemble((*x.shape[:3], 1), FLOAT32, [(x, lambda at: (*at[:3], -at[3]))])

    def combined(x):
        other = rng.choice(
            [y for y in pool if all(map(lambda m, n: m in (1, n), y.shape, x.shape))]
        )
        return sketch.apply(lambda a, b: a * b - b, x, other)

    steps = [
        padded,
        cropped,
        combined,
        combined,
        lambda x: sketch.apply(sigmoid, x),
        lambda x: pointwise(sketch, x),
        lambda x: row_mean(sketch, x),
        lambda x: joined(sketch, x, sketch.apply(sigmoid, x)),
        lambda x: x.transpose(rng.permutation(4).tolist()),
        lambda x: x.slice(slice(None), slice(None, None, -2)),
        lambda x: sketch.reshape(x, rng.permutation(x.shape).tolist()),
    ]
    for _ in range(12):
        pool.append(rng.choice(steps)(pool[-rng.integers(1, min(len(pool), 2) + 1)]))
    sketch.returning(pool[-1], pool[rng.integers(len(pool))])
    assert len(fused_kinds(sketch)) <= len(sketch.kernels)
