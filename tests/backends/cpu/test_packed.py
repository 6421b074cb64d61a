"""Products that read packed weights in place, on each instruction set."""

import numpy as np
import pytest

from tests.backends.cpu import targets
from tests.decoder_layers import product
from tests.segments import Sketch
from tflrun.ir.packed import PackedProduct
from tflrun.ir.types import INT32
from tflrun.ir.view import View

# Bits, blocks and depth. Rows of 80, 144 and 48 bytes leave a part of a vector on every target.
FORMATS = [(8, 0, 80), (4, 0, 288), (2, 0, 192), (4, 9, 288), (2, 6, 192), (8, 2, 256)]
FORMATS += [(4, 21, 672), (2, 5, 1280), (4, 2, 2048)]  # long enough to merge vectors


def products(rows):
    sketch = Sketch()
    return sketch.returning(*(product(sketch, rows, *form) for form in FORMATS))


@pytest.mark.parametrize(("rows", "routine"), [(2, "streamed"), (11, "staged")])
def test_every_format(run, rows, routine):
    assert sum(routine in label for label in run(products(rows), threads=2)) == len(FORMATS)


@pytest.mark.parametrize("rows", [1, 4])
def test_the_largest_products_do_not_saturate(run, rows):
    sketch = Sketch()
    x = sketch.given(np.full((rows, 512), -128, "int8"))
    w = View.of(np.repeat(np.int8([0x77, -0x78] * 8), 256).reshape(16, 256))  # all 7, or all -8
    scales = View.of(np.ones((16, 16), "float16"))
    totals = [sketch.packed_product(PackedProduct(x, w, 4, each)) for each in (None, scales)]
    run(sketch.returning(*totals))


def test_bytes_are_read_in_place_by_few_rows(run):
    sketch = Sketch()
    x = sketch.input((512, 2), "int8").transpose((1, 0))
    sketch.returning(sketch.matmul(x, sketch.weights((520, 512), "int8"), INT32))
    assert "int8 streamed" in run(sketch)


@pytest.mark.parametrize("name", ["avx2-vnni", "amx", "neon"])
def test_it_compiles_for_other_processors(name):
    sketch = Sketch()
    sketch.returning(product(sketch, 1, 4, 21, 672), product(sketch, 5, 8, 0, 80))
    assert targets.compile_for(targets.FOREIGN[name], sketch)


def test_weights_too_large_for_the_cache_are_streamed_with_prefetches(run):
    sketch = Sketch()
    sketch.returning(*(product(sketch, 1, *form) for form in FORMATS))
    x = sketch.input((1, 2048), "int8")
    sketch.returning(sketch.matmul(x, sketch.weights((1040, 2048), "int8"), INT32))
    assert sum("streamed" in label for label in run(sketch)) == len(FORMATS) + 1
