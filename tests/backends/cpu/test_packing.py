"""The routine that packs the weights of every plain layer."""

import pytest

from tests.backends.cpu.sketches import layer, sketched
from tflrun.backends.cpu.microkernels import selection


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_layers_of_any_size_share_one_routine(run, dtype, monkeypatch):
    def layers(sketch):
        # Neither the outputs nor the steps fill their last block, so both must step back.
        x = layer(sketch, sketch.input((1, 5, 6, 20), dtype), 44)
        return layer(sketch, layer(sketch, x, 36, (3, 3), stride=2), 150)

    routines, write = [], selection.write_packing

    def recorded(kernel, target, label):
        routines.append((target, write(kernel, target, label)))
        return routines[-1][1]

    monkeypatch.setattr(selection, "write_packing", recorded)
    run(sketched(layers), threads=2)
    bodies = [routine.body for target, routine in routines if target == routines[-1][0]]
    assert len(bodies) == 3
    assert len(set(bodies)) == 1
