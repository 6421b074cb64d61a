"""The ways that a layer may be rearranged for speed. Small caches bring them on at small sizes."""

from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

import numpy as np
import pytest

from tests.backends.cpu.sketches import inverted_residual, layer, requantized, sketched
from tests.backends.cpu.targets import RUNNABLE, compile_for
from tests.segments import Sketch, sliding_over, softmax
from tflrun.backends.cpu import bands, cascades, codegen
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.cost_model import choose_tile
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.schedule import Call
from tflrun.backends.cpu.target import Target
from tflrun.ir.kernel import Window
from tflrun.ir.reduction import reduce
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View, lookup

SMALL_CACHE = 1 << 16


@pytest.mark.parametrize(("stride", "batch", "threads"), [(1, 1, 1), (2, 2, 3)])
def test_cascaded_layers(run, stride, batch, threads, monkeypatch):
    monkeypatch.setattr(cascades.Cascade, "cycles", lambda cascade, *_: cascade.band)
    sketch = sketched(lambda s: inverted_residual(s, stride=stride, batch=batch))
    assert "+ window +" in "".join(run(sketch, threads, SMALL_CACHE // 4))


@pytest.mark.parametrize(("stride", "size"), [(1, 3), (2, 3), (1, 5)])
def test_a_stolen_task_recomputes_what_the_one_before_would_have_left(
    run, stride, size, monkeypatch
):
    monkeypatch.setattr(cascades.Cascade, "cycles", lambda cascade, *_: cascade.band)
    monkeypatch.setattr(bands, "_LEAST_HALVED_CYCLES", 0)
    preludes = []

    def stolen_from_the_back(phase, target):
        preludes.extend(filter(None, phase.preludes))
        tasks = list(zip_longest(phase.preludes, phase.tasks, fillvalue=()))[::-1]
        return replace(phase, tasks=[list(chain(*chain(*tasks)))], preludes=())

    def layers(sketch):
        x = sketch.input((1, 61, 24, 16))
        for step in (1, stride):
            x = layer(sketch, x, 32)
            sliding = sliding_over(x, size, step)
            x = sketch.window(Window(x, sketch.weights((size, size, 32)), sliding, FLOAT32))
        return x

    monkeypatch.setattr(codegen, "with_lookahead", stolen_from_the_back)
    (label,) = run(sketched(layers), threads=2, cache_bytes=SMALL_CACHE)
    assert label.count("window") == 2 and len(preludes) >= 3


@pytest.fixture
def phases(monkeypatch):
    """Collects the phases that are compiled."""
    recorded, with_lookahead = [], codegen.with_lookahead

    def record(*arguments):
        recorded.append(with_lookahead(*arguments))
        return recorded[-1]

    monkeypatch.setattr(codegen, "with_lookahead", record)
    return recorded


def test_a_cascade_prefetches_each_band_before_it_reads_it(phases, target, monkeypatch):
    monkeypatch.setattr(cascades.Cascade, "cycles", lambda cascade, *_: cascade.band)
    sketch = sketched(lambda s: layer(s, layer(s, s.input((1, 40, 24, 32)), size=(3, 3)), 32))
    sketch.check(sketch.compiled(CpuBackend(target._replace(cache_bytes=SMALL_CACHE), 1)))
    ((task,),) = (phase.tasks for phase in phases)
    window = task[0].routine
    x, line = window.kernel.core.x.buffer, 24 * 32 * 4
    lines = window.row_axes[-1].tile
    fetched = (task[0].rows[1] * lines + 1) * line  # what the first band reads
    for call in (call for call in task if isinstance(call, Call)):
        if call.routine is window:
            assert fetched >= min(call.rows[1] * lines + 1, 40) * line
        for _, start, step in (stream for stream in call.streams if stream.buffer is x):
            assert start <= fetched
            fetched = start + step * (call.rows[1] - call.rows[0]) * call.routine.columns
    assert x.nbytes <= fetched < x.nbytes + line


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize(("pixels", "outputs"), [(3000, 40), (50, 2000), (700, 300)])
def test_each_threads_last_task_is_short(phases, threads, pixels, outputs):
    sketch = sketched(lambda s: layer(s, s.input((1, 1, pixels, 256)), outputs))
    sketch.check(sketch.compiled(CpuBackend(RUNNABLE["host"], threads)))
    (phase,) = phases
    visits = np.zeros((phase.routines[0].rows, phase.routines[0].columns), int)
    sizes = []
    for task in phase.tasks:
        blocks = [visits[slice(*call.rows), slice(*call.columns)] for call in task]
        sizes.append(sum(block.size for block in blocks))
        for block in blocks:
            block += 1
    assert (visits == 1).all()
    shares = np.reshape(sizes, (threads, -1))
    assert (shares[:, -1] <= shares.sum(axis=1) / 5).all()


@pytest.mark.parametrize("size", [(3, 3), (1, 7), (5, 5)])
def test_winograd_with_ragged_tiles_and_a_residual(run, size):
    sketch = Sketch()
    x = sketch.input((2, 17, 14, 48))
    sketch.returning(sketch.apply(lambda a, b: a + b, layer(sketch, x, 48, size), x))
    assert "winograd" in "".join(run(sketch, threads=2, cache_bytes=4 * SMALL_CACHE))


def test_integer_winograd_is_exact_at_the_extremes(run, target):
    sketch = Sketch()
    x, w = (
        sketch.rng.choice(np.uint8([0, 255]), shape) for shape in [(1, 15, 17, 96), (64, 3, 3, 96)]
    )
    x[:, :4], w[:2] = 255, 255
    sliding = Sliding((15, 17), (3, 3), padding=(1, 1))
    sketch.returning(sketch.contract(sketch.given(x), View.of(w), sliding, INT32, 1, 2))
    assert ("sum windows" if target.byte_dot else "winograd") in "".join(run(sketch))


def test_repeated_layers_share_a_routine_but_not_their_weights(run, target):
    def repeated(sketch, count):
        x = sketch.input((1, 3, 5, 20))
        for _ in range(count):
            x = layer(sketch, x, 20)
        return x

    few, many = (sketched(partial(repeated, count=count)) for count in (2, 5))
    run(many)
    assert len(compile_for(target, many)) == len(compile_for(target, few))


def test_a_deep_product_goes_in_passes(run):
    sketch = sketched(lambda s: layer(s, s.input((1, 1, 40, 2000), "int8"), 20))
    assert "".join(run(sketch, cache_bytes=SMALL_CACHE)).count("contract") > 1


@pytest.mark.parametrize(("dtype", "outputs", "stride"), [("float32", 1, 1), ("int8", 2, 2)])
def test_few_outputs_share_a_vector_with_their_neighbours(run, dtype, outputs, stride):
    sketch = sketched(lambda s: layer(s, s.input((2, 5, 37, 3), dtype), outputs, (3, 11), stride))
    assert "pixels" in "".join(run(sketch))


@pytest.fixture
def adders(monkeypatch):
    monkeypatch.setattr(Target, "has_adders", property(lambda target: target.is_avx))
    choose_tile.cache_clear()
    yield
    choose_tile.cache_clear()


@pytest.mark.parametrize(
    ("dtype", "vectors", "rest", "size"),
    [("float32", 1, 1 / 2, 1), ("float32", 2, 1 / 8, 3), ("int8", 1, 3 / 8, 1)],
)
def test_two_pixels_share_a_half_empty_vector(run, target, adders, dtype, vectors, rest, size):
    outputs = int((vectors + rest) * max(target.vector_bytes // 4, 8))
    sketch = sketched(lambda s: layer(s, s.input((1, 7, 31, 70), dtype), outputs, (size, size), 2))
    labels = "".join(run(sketch))
    assert "halved" in labels or target.family != "avx512" or "amx" in labels


def test_small_groups_share_a_vector_too(run):
    sketch = Sketch()
    x = sketch.input((1, 4, 13, 3, 2)).transpose((3, 0, 1, 2, 4))
    total = sketch.contract(x, sketch.weights((3, 1, 7, 7, 2)), sliding_over(x, 7))
    assert "pixels" in "".join(run(sketch.returning(total.transpose((1, 2, 3, 0, 4)))))


def test_weights_that_change_are_not_packed_for_one_row(run):
    sketch = Sketch()
    q, k = sketch.input((3, 1, 40)), sketch.input((3, 70, 40))
    mixed = sketch.matmul(sketch.matmul(q, k), k.transpose((0, 2, 1)))
    assert run(sketch.returning(mixed)) == ["dot", "dot"]


def test_a_softmax_takes_each_power_once(run):
    assert "keep" in "".join(run(sketched(lambda s: softmax(s, 40, 131))))


def test_attention_goes_head_by_head(run, monkeypatch):
    monkeypatch.setattr(cascades.Cascade, "cycles", lambda cascade, *_: cascade.band)
    sketch = Sketch()
    q, k, v = (sketch.input((70, 3, 8)).transpose((1, 0, 2)) for _ in range(3))
    scores = sketch.matmul(q, k)
    mixed = sketch.matmul(scores, sketch.apply(abs, v).transpose((0, 2, 1)))
    labels = run(sketch.returning(mixed), threads=2, cache_bytes=SMALL_CACHE)
    assert max(label.count("contract") for label in labels) == 2


@pytest.mark.parametrize(("outputs", "label"), [(48, "winograd"), (1, "pixels")])
@pytest.mark.parametrize("odd", [np.inf, np.nan, 3e38])
def test_what_is_not_finite_stays_within_its_windows(run, odd, outputs, label):
    sketch = Sketch()
    x = sketch.values((1, 16, 16, 48))
    x[0, 6, 9, 7] = odd
    assert label in "".join(run(sketch.returning(layer(sketch, sketch.given(x), outputs, (3, 3)))))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("groups", "width"), [(8, 4), (3, 10), (5, 1), (3, 1)])
def test_narrow_columns_are_reduced_in_two_stages(run, dtype, groups, width):
    sketch = Sketch()
    x, steps = sketch.input((2, 2760, groups, width), dtype), 2760 * width

    def spread(at):
        def term(step):
            return x[at[0], step // width, at[1], step % width].cast(FLOAT32)

        top = reduce("max", steps, term)
        return reduce("add", steps, lambda step: top - term(step))

    labels = run(sketch.returning(sketch.map((2, groups), FLOAT32, spread)))
    assert " ".join(labels).count("columns") == 2


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        pytest.param((20011, 1), lambda x, r, c: x[r, c], id="prime"),
        pytest.param((1200, 40), lambda x, r, c: x[r, c], id="channels"),
        pytest.param((9000, 3), lambda x, r, c: x[(c * 9000 + r) // 3, r % 3], id="planes"),
        pytest.param((23200, 1), lambda x, r, c: x[r // 58 * 57 + r % 58, c], id="runs"),
    ],
)
def test_a_long_reduction_of_few_rows_is_shared_among_threads(run, shape, read):
    sketch = Sketch()
    x, (steps, channels) = sketch.input(shape), shape

    def normalized(at):
        def over(combine, term):
            return reduce(combine, steps, lambda step: term(read(x, step, at[1])))

        mean = over("add", lambda v: v) * (1 / steps)
        spread = over("max", lambda v: v) - over("min", lambda v: v)
        return (x[at] - mean) * spread * over("add", lambda v: (v - mean) * (v - mean))

    sketch.returning(sketch.map((steps, channels), FLOAT32, normalized))
    assert " ".join(run(sketch, threads=3)).count("totals") == 2
    programs = [sketch.compiled(CpuBackend(host_target(), threads)) for threads in (1, 16)]
    np.testing.assert_array_equal(*(p.run(list(sketch.arrays.values()))[0] for p in programs))


def test_a_long_chain_of_operations_takes_several_vectors_at_once(run):
    sketch = Sketch()
    x, table = sketch.input((1100,), "int8"), sketch.values((256,), "int8")
    for _ in range(4):
        x = sketch.apply(lambda code: lookup(table, code, -128), x)
        x = requantized(sketch, sketch.apply(lambda code: code.cast(INT32) * 700, x))
    run(sketch.returning(x))


WINDOWS = {  # the image, and the filter's size, stride and dilation
    "two rows of results": ((9, 11), (3, 3), 1, 1),
    "strided": ((9, 11), (3, 3), 2, 1),
    "dilated": ((9, 11), (3, 2), 1, 2),
    "strided and dilated": ((9, 11), (3, 3), 2, 2),
    "two groups of rows": ((9, 11), (5, 5), 1, 1),
    "one column": ((20, 1), (2, 1), 1, 1),
}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", WINDOWS)
def test_depthwise_bytes_are_exact(run, name, dtype):
    sketch, (image, size, stride, dilation) = Sketch(), WINDOWS[name]
    x, w = sketch.input((2, *image, 40), dtype), sketch.weights((*size, 40), "int8")
    output, padding = tuple(-(-n // stride) for n in image), (1, size[1] // 2)
    sliding = Sliding(output, size, (stride,) * 2, (dilation,) * 2, padding)
    run(sketch.returning(sketch.window(Window(x, w, sliding, INT32, fill=7))))
