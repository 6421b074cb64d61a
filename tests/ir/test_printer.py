import numpy as np
import pytest

import tflrun
from tests.models import Net, constant, tensor
from tests.segments import Sketch
from tflrun.backends.cpu.cost_model import Tile
from tflrun.backends.cpu.microkernels.dots import Dot
from tflrun.backends.cpu.transforms.operands import Runs
from tflrun.devtools.ir_listing import ir_after, pass_names
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import variable
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Kernel, Segment, Store
from tflrun.ir.printer import format_segment
from tflrun.ir.types import FLOAT32, INT8, INT32, UINT8

I0, I1 = coordinates((40, 40))
A, B, C = (variable(name, INT32) for name in "abc")
X, Y, Z = (variable(name, FLOAT32) for name in "xyz")

GRAPH = """\
subgraph 0 (%0: float32[1,4]):
  %2: float32[1,3] = FULLY_CONNECTED(%0, const float32[3,4], _)  # 0
  %3: float32[1,3] = NEG(%2)  # 1
  return %3"""

SEGMENT = """\
segment (in0: int8[32]) -> (out0: int32[2,3]):
  map for i0 < 34:  # TEST 0
    with t0: int32[34]
    v0 = i0 >= 1 & i0 < 33
    v1 = int32(where(v0, in0[i0 - 1] if v0 else 0, 0)) - 128
    t0[i0] = v1
  contract for i2 < 2, i3 < 3:  # TEST 0
    with c0: int32[51]
    acc = contract(x=t0 as [1, 1, 2, 17], w=c0 as [3, 1, 1, 17], dtype=int32)
    out0[3*i2 + i3] = acc"""


def test_the_listing_of_a_graph():
    net = Net()
    x = net.input((1, 4))
    w = constant(np.ones((3, 4)), "float32")
    y = net.op("FULLY_CONNECTED", x, w, None, out=tensor((1, 3)))
    model = tflrun.load(net.model(net.op("NEG", y)), "reference")
    assert ir_after(model, pass_names(model)[0]) == GRAPH


def test_the_listing_of_a_segment():
    sketch = Sketch()
    x = sketch.input((32,), "int8")
    padded = sketch.map((34,), INT32, lambda at: x.get((at[0] - 1,), 0).cast(INT32) + -128)
    rows = sketch.reshape(padded, (2, 17))
    product = sketch.matmul(rows, sketch.weights((3, 17), "int32"), INT32)
    assert format_segment(Segment([x.buffer], [product], sketch.kernels)) == SEGMENT


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        ((I1 - 1).within(32), "i1 >= 1 & i1 < 33"),
        (2 * I0 - I1 >= 3, "2*i0 - i1 >= 3"),
        (2 * I0 - I1 < -3, "2*i0 - i1 < -3"),
        (7 - I0, "-i0 + 7"),
        (3 * (I0 // 4) - I1 % 2, "3*(i0 // 4) - i1 % 2"),
        ((I0 + I1) // 4, "(i0 + i1) // 4"),
        (A + -128, "a - 128"),
        (X + -0.5, "x - 0.5"),
        (X * Y + Z, "x * y + z"),
        (X * (Y + Z), "x * (y + z)"),
        (X + Y + Z, "x + y + z"),
        (X + (Y + Z), "x + (y + z)"),
        (X / (Y * Z), "x / (y * z)"),
        ((A + B) >> C, "(a + b) >> c"),
        ((A & B) < C, "(a & b) < c"),
        ((A | B) & C, "(a | b) & c"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_expression_is_printed_as_a_person_would_write_it(expr, text):
    kernel = Kernel((40, 40), (Store(Buffer(1600, expr.dtype), 40 * I0 + I1, expr),))
    assert format_segment(Segment([], [], [kernel])).endswith(f"t0[40*i0 + i1] = {text}")


def test_the_parts_of_a_cpu_product_have_short_names():
    assert str(Dot(UINT8, INT8, INT32, 4)) == "uint8*int8 x4"
    assert str(Dot(FLOAT32, FLOAT32, FLOAT32)) == "float32*float32"
    assert str(Tile(1, 16, 2, cycles=1234.5)) == "1x16 pixels by 2 vectors"
    assert str(Runs((3, 1), 48, 12)) == "3x1 of 48"
