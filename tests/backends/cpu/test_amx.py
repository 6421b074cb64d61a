"""Each shape that AMX's tiles and steps can take. Without the real one, amx.ll stands in."""

import pytest

from tests.backends.cpu import targets
from tests.backends.cpu.sketches import layer, sketched
from tests.decoder_layers import product
from tests.segments import Sketch

WITH_AMX = [name for name, target in targets.RUNNABLE.items() if target.amx]


@pytest.mark.parametrize("target", WITH_AMX, indirect=True)
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "threads"),
    [
        pytest.param((2, 7, 7, 128), 96, (3, 3), 1, 3, id="two lines to a tile"),
        pytest.param((1, 20, 75, 21), 10, (3, 3), 2, 2, id="few outputs and a stride"),
        pytest.param((1, 1, 13, 1100), 64, (1, 1), 1, 1, id="one deep strip"),
    ],
)
def test_layers(run, shape, outputs, size, stride, threads):
    sketch = sketched(lambda s: layer(s, s.input(shape, "int8"), outputs, size, stride))
    assert "amx" in "".join(run(sketch, threads))


@pytest.mark.parametrize("target", WITH_AMX, indirect=True)
def test_a_small_product_is_left_to_the_vector_units(run):
    sketch = sketched(lambda s: layer(s, s.input((1, 1, 1, 64), "int8"), 32))
    assert "amx" not in "".join(run(sketch))


def packed_products():
    sketch = Sketch()
    formats = [(8, 0, 128), (8, 0, 80, 16), (4, 0, 288, 70), (2, 0, 192)]
    return sketch.returning(*(product(sketch, 45, *form) for form in formats))


@pytest.mark.parametrize("target", WITH_AMX, indirect=True)
def test_packed_products(run):
    assert sum("staged amx" in label for label in run(packed_products(), threads=2)) == 4


def test_packed_products_compile_to_the_real_instructions():
    assert targets.compile_for(targets.FOREIGN["amx"], packed_products())
