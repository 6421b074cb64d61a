"""The routines for attention, on each instruction set, against the kernels that they replace."""

import numpy as np
import pytest

from tests.decoder_layers import SWAP, attend, operands, window
from tests.segments import Sketch
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.reference import KernelInterpreter
from tflrun.ir.functions import tanh


@pytest.mark.parametrize(("rows", "label"), [(3, "attention of few rows"), (21, "attention")])
def test_layouts_masks_and_ragged_sizes(run, rows, label):
    sketch, awkward = Sketch(), window(rows, 163, 18, 161 - rows)
    awkward[0], awkward[1, 5], awkward[2] = -1e38, np.nan, -np.inf  # an average, NaN and NaN
    sketch.returning(
        attend(sketch, *operands(sketch, rows, 163, 16, 32, "v"), window(rows, 163, 7, 142)),
        attend(sketch, *operands(sketch, rows, 163, 24, 40), awkward, lambda s: tanh(s) * 3),
    )
    assert run(sketch, threads=2).count(label) == 2


def test_any_strides_and_a_mask_that_rows_share(run):
    sketch = Sketch()
    sketch.returning(attend(sketch, *operands(sketch, 5, 7, 6, 5, "qk"), window(1, 7, 1, 5)))
    assert "attention" in run(sketch)


@pytest.mark.parametrize(("rows", "transposed"), [(3, ""), (3, "v"), (9, "v")])
def test_stale_keys_and_values_have_no_effect(target, rows, transposed):
    sketch, bias = Sketch(), window(rows, 50, 5, 20)
    q, k, v = operands(sketch, rows, 50, 16, 16, transposed)
    sketch.returning(attend(sketch, q, k, v, bias))
    arrays = list(sketch.arrays.values())
    (clean,) = KernelInterpreter().compile(sketch.segment()).run(arrays)
    for view, stale in ((k, np.inf), (v, np.nan)):
        array = sketch.arrays[view.buffer]
        (array if view.layout.is_dense else array.transpose(SWAP))[:, (bias < 0).all(0)] = stale
    interpreter = KernelInterpreter()
    for program in (sketch.compiled(CpuBackend(target, 1)), sketch.compiled(interpreter)):
        np.testing.assert_allclose(program.run(arrays)[0], clean, atol=1e-6)
