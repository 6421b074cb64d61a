"""The routine that packs the weights of every plain layer."""

from functools import partial

import pytest

from tests.backends.cpu.sketches import layer, sketched
from tests.segments import convolution
from tflrun.backends.cpu.microkernels import selection


def layers(sketch, dtype):
    # Neither the outputs nor the steps fill their last block, so both must step back.
    x = layer(sketch, sketch.input((1, 5, 6, 20), dtype), 44)
    return layer(sketch, layer(sketch, x, 36, (3, 3), stride=2), 150)


BUILDS = {
    "float32": [partial(layers, dtype="float32")],
    "int8": [partial(layers, dtype="int8")],
    "zero points": [
        partial(convolution, dtype="uint8", outputs=outputs, size=1, zeros=(9, zero))
        for outputs, zero in ((20, 1), (33, 131), (40, 255))
    ],
}


@pytest.mark.parametrize("name", BUILDS)
def test_layers_of_any_size_share_one_routine(run, name, monkeypatch):
    routines, write = [], selection.write_packing

    def recorded(kernel, target, label):
        routines.append((target, write(kernel, target, label)))
        return routines[-1][1]

    monkeypatch.setattr(selection, "write_packing", recorded)
    run(sketched(*BUILDS[name]), threads=2)
    bodies = [routine.body for target, routine in routines if target == routines[-1][0]]
    assert len(bodies) == 3
    assert len(set(bodies)) == 1
