import numpy as np
import pytest

from tests.backends.cpu.targets import FOREIGN, RUNNABLE, compile_for
from tests.segments import Sketch
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.fingerprint import fingerprint
from tflrun.backends.reference import KernelInterpreter
from tflrun.ir.expr import variable
from tflrun.ir.printer import format_segment
from tflrun.ir.sequential_builder import index, sequential
from tflrun.ir.types import INT32
from tflrun.ir.verifier import InvalidIR, verify
from tflrun.ir.view import load
from tflrun.ops.indexing.tournament import least_positions

LISTING = """\
segment (in0: int32[40]) -> (out0: int32[20]):
  sequential for once:  # TEST 0
    with t0: int32[20]
    for i0 < 20:
      t0[i0] = -1
    s0 = 0
    for n1 < 40:
      break unless s0 < 20
      if 0 < in0[n1]:
"""


def positives(sketch, limit=40):
    """The first 20 positive elements, padded with -1."""
    x = sketch.input((40,), "int32")
    with sequential(sketch) as code:
        result, count = code.filled([20], INT32, -1), code.let(0)
        with code.loop(limit, lambda _: count < 20) as at, code.when(x[at] > 0):
            code.set(result[index(count, 20)], x[at])
            code.set(count, count + 1)
    return sketch.returning(result)


def sorted_and_multiplied(sketch):
    """Fusible maps on both sides, and a product that wants its operand recoded."""
    keys = sketch.apply(lambda x: x >> 3, sketch.input((5, 301), "int16"))
    order = least_positions(sketch, keys, 37)
    with sequential(sketch) as code:
        low = code.filled(order.shape, np.dtype("int8"))
        with code.loop(5) as row:
            code.set_each(37, lambda at: (low[row, at], low[row, at] + order[row, at].cast("int8")))
    product = sketch.matmul(low, sketch.weights((24, 37), "int8"), INT32)
    return sketch.returning(sketch.apply(lambda x: x + 1, order), product)


def test_the_interpreter_runs_loops_and_branches():
    sketch = positives(Sketch())
    (x,) = sketch.arrays.values()
    (result,) = KernelInterpreter().compile(sketch.segment()).run([x])
    assert result.tolist() == [*x[x > 0], *[-1] * 20][:20]


@pytest.mark.parametrize("target", sorted(RUNNABLE.keys() & {"host", "avx2", "plain"}))
@pytest.mark.parametrize("draw", [positives, sorted_and_multiplied])
def test_compiled_code_agrees_with_the_interpreter(draw, target):
    sketch = draw(Sketch())
    sketch.check(sketch.compiled(CpuBackend(RUNNABLE[target], threads=2)))


def test_it_compiles_for_arm():
    assert compile_for(FOREIGN["neon"], sorted_and_multiplied(Sketch()))


def test_control_flow_is_part_of_the_fingerprint():
    def digest(nested):
        sketch = Sketch()
        x = sketch.input((1,), "int32")
        with sequential(sketch) as code:
            result = code.filled([2], INT32)
            with code.when(x[0] > 0):
                code.set(result[0], 1)
                if nested:
                    code.set(result[1], 1)
            if not nested:
                code.set(result[1], 1)
        return fingerprint(sketch.returning(result).segment())[0]

    assert digest(True) == digest(True) != digest(False)


def test_work_counts_every_iteration_that_a_loop_may_make():
    short, long = (positives(Sketch(), limit).kernels[0].work for limit in (2, 40))
    assert long > 5 * short


def test_the_listing_shows_its_statements():
    assert format_segment(positives(Sketch()).segment()).startswith(LISTING)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x, at: variable("s9", INT32), "s9, which is not declared"),
        (lambda x, at: load(x.buffer, at + 1), "elements 1 to 4 of 4"),
        (lambda x, at: x[at].cast("int8"), "stores int8 into int32"),
    ],
)
def test_the_verifier_finds_a_broken_statement(value, message):
    sketch = Sketch()
    x = sketch.input((4,), "int32")
    with sequential(sketch) as code:
        result = code.filled([4], INT32)
        with code.loop(4) as at:
            code.set(result[at], value(x, at))
    with pytest.raises(InvalidIR, match=message):
        verify(sketch.returning(result).segment(), "lower")
