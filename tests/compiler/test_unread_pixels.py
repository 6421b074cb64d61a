import pytest

from tests.segments import Sketch, sliding_over
from tflrun.backends.reference import KernelInterpreter
from tflrun.ir.kernel import Window
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32


def layer(sketch, x, size=1, stride=1, dilation=1):
    w = sketch.weights((4, size, size, x.shape[3]))
    return sketch.contract(x, w, sliding_over(x, size, stride, dilation))


def computed_pixels(sketch):
    """Of each kernel, having checked that no result changed."""
    interpreter = KernelInterpreter()
    segment = sketch.segment(interpreter)
    sketch.check(interpreter.compile(segment), tolerance=1e-6)
    return [kernel.shape[1:3] for kernel in segment.kernels]


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_a_stride_moves_back_through_a_residual_block(stride, dilation):
    sketch = Sketch()
    x = layer(sketch, sketch.input((2, 7 * stride, 10 * stride, 4)))
    branch = layer(sketch, layer(sketch, x, 3, stride, dilation))
    block = sketch.apply(lambda a, b: a + b, branch, sketch.input(branch.shape))
    pooled = sketch.window(Window(block, None, sliding_over(block, 1, 2), FLOAT32, "max"))
    sketch.returning(layer(sketch, block, stride=2), pooled)
    assert computed_pixels(sketch) == [(7 * stride, 10 * stride), *[(4, 5)] * 4]


OTHER_READERS = {
    "an output": lambda sketch, x: x,
    "another stride": lambda sketch, x: layer(sketch, x, stride=3),
    "several taps": lambda sketch, x: layer(sketch, x, 3, 2),
    "other pixels": lambda sketch, x: layer(sketch, x.slice(slice(None), slice(1, None)), stride=2),
    "an epilogue": lambda sketch, x: sketch.apply(
        lambda a, b: a + b, layer(sketch, x, stride=2), x.slice(slice(None), slice(3), slice(3))
    ),
    "padding": lambda sketch, x: sketch.contract(
        x, sketch.weights((4, 1, 1, 4)), Sliding((3, 3), stride=(2, 2), padding=(1, 1))
    ),
}


@pytest.mark.parametrize("other", OTHER_READERS)
def test_a_feature_map_stays_whole_for_any_other_reader(other):
    sketch = Sketch()
    x = layer(sketch, sketch.input((1, 6, 6, 4)))
    sketch.returning(layer(sketch, x, stride=2), OTHER_READERS[other](sketch, x))
    assert computed_pixels(sketch)[0] == (6, 6)
