"""`carry` feeds outputs to the next run's inputs, as a caller would by hand, but in place."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tflrun
from tests import processes
from tests.models import Net, tensor
from tflrun.backends.values import DeviceArray
from tflrun.compiler import pipeline
from tflrun.model import introspect
from tflrun.model_file import ModelFile
from tflrun.runtime.signatures import read_signatures

COMPILED = ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)]
CACHE = {"keys": "keys", "values": "values"}
TABLE = np.arange(10 * 16, dtype="float32").reshape(10, 16) % 7
TABLE[0] = -1


def accumulator(state=None, result=None):
    """Gives `x * total`, and `total + x` as `next`. The state is its first input."""
    net = Net()
    net.graph.inputs.append(total := state or tensor((2,), name="total"))
    x = net.input((2,), name="x")
    following = net.op("ADD", total, x, out=result or tensor((2,), name="next"))
    return net.model(following, net.op("MUL", x, total, out=tensor((2,), name="y")))


def step(tokens, positions=40, late=None):
    """A decoder's signature. `late` may compute something more from the attention's result."""
    net = Net()
    ids, at = net.input((tokens,), "int32"), net.input((), "int32")
    keys, values = net.input((positions, 16)), net.input((16, positions))
    rows = net.op("GATHER", TABLE, ids, out=tensor((tokens, 16)))
    columns = net.op("TRANSPOSE", net.op("MUL", rows, 2.0), [1, 0], out=(16, tokens))
    starts = [
        net.op("PACK", *start, out=tensor((2,), "int32"), values_count=2, axis=0)
        for start in ((at, 0), (0, at))
    ]
    new_keys = net.op("DYNAMIC_UPDATE_SLICE", keys, rows, starts[0])
    new_values = net.op("DYNAMIC_UPDATE_SLICE", values, columns, starts[1])
    scores = net.op("BATCH_MATMUL", rows, new_keys, out=(tokens, positions), adj_y=True)
    # An elementwise reader must not be fused into the kernel that writes the window.
    halved = net.op("MUL", new_values, 0.5)
    y = net.op("BATCH_MATMUL", scores, halved, out=(tokens, 16), adj_y=True)
    inputs = {"ids": ids, "at": at, "keys": keys, "values": values}
    outputs = {"keys": new_keys, "values": new_values, "y": late(net, y, at) if late else y}
    return net, net.signature(inputs, outputs)


def decoder(prefill_positions=40, late=None):
    net, decode = step(1, late=late)
    signatures = {"decode": decode, "prefill": step(4, prefill_positions)[1]}
    return net.model(*net.graph.outputs, signatures=signatures)


def by_hand(content, calls):
    """Returns `y` of each (signature, ids, position), with the cache passed along by the caller."""
    model, results = tflrun.load(content, "reference"), []
    cache = {"keys": np.zeros((40, 16), "float32"), "values": np.zeros((16, 40), "float32")}
    for name, ids, at in calls:
        outputs = model.signature(name).run(ids=ids, at=at, **cache)
        cache = {key: outputs[key] for key in cache}
        results.append(outputs["y"])
    return results


def call(model, name, ids, at):
    (y,) = model.signature(name).run(np.array(ids, "int32"), np.array(at, "int32"))
    return y


CALLS = [
    ("prefill", [1, 2, 3, 4], 0),
    *[("decode", [n], n) for n in range(4, 8)],
    ("prefill", [9, 8, 7, 6], 8),
    ("decode", [5], 12),
    ("prefill", [3, 3, 3, 3], 39),  # it overhangs, and is moved back
    ("decode", [2], 13),
]


def test_an_output_feeds_the_next_run_and_leaves_the_ports(backend):
    model = tflrun.load(accumulator(), backend, carry={"next": "total"})
    assert [[port.name for port in ports] for ports in (model.inputs, model.outputs)] == [
        ["x"],
        ["y"],
    ]
    for _ in range(2):
        results = [model.run(np.array([n, 1], "float32")) for n in range(1, 5)]
        assert [list(r["y"]) for r in results] == [[0, 0], [2, 1], [9, 2], [24, 3]]
        assert results[0].keys() == ["y"]
        model.reset()
    assert [r[0][0] for r in model.stream(np.ones((4, 2), "float32"))] == [0, 1, 2, 3]
    assert pickle.loads(pickle.dumps(model)).run([1, 1])[0].tolist() == [0, 0]


def test_a_given_value_replaces_the_carried_one_and_stays_the_callers(backend):
    model, total = tflrun.load(accumulator(), backend, carry={"next": "total"}), np.float32([5, 6])
    assert model.run([1, 1], total=total)[0].tolist() == [5, 6]
    assert model.run([1, 1])[0].tolist() == [6, 7]
    assert model.run(total, [2, 2])[0].tolist() == [10, 12]
    assert model.run(x=[1, 1])[0].tolist() == [7, 8]
    assert total.tolist() == [5, 6]
    with pytest.raises(tflrun.InputError, match=r"'total' must be float32\[2\], but has shape"):
        model.run([1, 1], total=[1, 2, 3])
    with pytest.raises(tflrun.InputError, match="takes 1 inputs, not 0: 'x'"):
        model.run(total=total)
    with pytest.raises(tflrun.InputError, match="takes 1 inputs"):
        model.run(total, total, total)
    assert model.run([1, 1])[0].tolist() == [8, 9]


def test_values_that_only_change_places_keep_their_order(backend):
    net = Net()
    x, first, second = (net.input((2,), name=name) for name in ("x", "first", "second"))
    content = net.model(net.op("ADD", x, first, out=tensor((2,), name="sum")), first, second)
    names = tflrun.load(content, "reference").run([0, 0], [0, 0], [0, 0]).keys()
    model = tflrun.load(content, backend, carry={names[0]: "first", names[1]: "second"})
    assert [model.run([1, 1])[0][0] for _ in range(6)] == [0, 0, 1, 2, 3, 4]


def test_a_quantized_input_starts_at_its_zero_point(backend):
    net, kind = Net(), {"scale": 0.5, "zero_point": -100}
    total, x = net.input((2,), "int8", name="total", **kind), net.input((2,), "int8", **kind)
    following = net.op("ADD", total, x, out=tensor((2,), "int8", name="next", **kind))
    content = net.model(following, net.op("DEQUANTIZE", following, out=tensor((2,))))
    model = tflrun.load(content, backend, carry={"next": "total"})
    assert [model.run([-98, -100])[0].tolist() for _ in range(3)] == [[1, 0], [2, 0], [3, 0]]


def test_signatures_share_a_cache(backend):
    model = tflrun.load(decoder(), backend, strict=True, carry=CACHE)
    for _ in range(2):
        assert_array_equal(
            np.concatenate([call(model, *each) for each in CALLS]),
            np.concatenate(by_hand(decoder(), CALLS)),
        )
        model.reset()


@pytest.mark.parametrize("backend", COMPILED)
def test_a_decoder_can_be_profiled(backend):
    model = tflrun.load(decoder(), backend, signature="decode", carry=CACHE)
    assert introspect(model).profile([np.int32([3]), np.array(0, "int32")])


@pytest.mark.parametrize("backend", COMPILED)
def test_each_signature_writes_only_its_window_of_the_same_buffers(backend):
    windows = []

    def observe(step, ir):
        if step.name == "update-in-place":
            windows.append({k.shape for k in ir.kernels if set(k.writes) & set(ir.inputs)})

    with pipeline.observing(observe):
        model, buffers = tflrun.load(decoder(), backend, signature="decode", carry=CACHE), []
        for each in CALLS:
            call(model, *each)
            buffers += introspect(model).state.values()
    assert windows[0] == {(1, 16), (16, 1)}
    assert windows[-1] == {(4, 16), (16, 4)}
    assert all(isinstance(buffer, DeviceArray) for buffer in buffers)
    assert len(set(map(id, buffers))) == 2


@pytest.mark.opencl
@pytest.mark.parametrize("replaced", CACHE)
def test_a_cache_shares_one_allocation_until_a_part_of_it_is_replaced(replaced):
    model, expected = tflrun.load(decoder(), "acl_cl", carry=CACHE), by_hand(decoder(), CALLS)

    def allocations():
        return len({value.arena for value in introspect(model).state.values()})

    call(model, *CALLS[0])
    assert allocations() == 1
    shape = (40, 16) if replaced == "keys" else (16, 40)
    (copy,) = (x.download() for x in introspect(model).state.values() if x.shape == shape)
    model.signature("decode").run(np.int32([4]), np.array(4, "int32"), **{replaced: copy})
    assert allocations() == 2
    for each, wanted in zip(CALLS[2:], expected[2:], strict=True):
        assert_array_equal(call(model, *each), wanted)


@pytest.mark.parametrize("moved", ["GATHER", "BATCH_MATMUL", "DYNAMIC_UPDATE_SLICE"])
def test_a_cache_survives_operators_on_the_host(moved):
    model = tflrun.load(decoder(), "cpu", {moved: "reference"}, carry=CACHE)
    for each, expected in zip(CALLS, by_hand(decoder(), CALLS), strict=True):
        assert_array_equal(call(model, *each), expected)


def test_a_bad_token_leaves_the_cache_as_it_was(backend):
    model, given = tflrun.load(decoder(), backend, carry=CACHE), np.ones((40, 16), "float32")
    for each, expected in zip(CALLS, by_hand(decoder(), CALLS), strict=True):
        with pytest.raises(tflrun.InputError, match="GATHER"):
            call(model, "decode", [10], 2)
        with pytest.raises(tflrun.InputError, match="GATHER"):
            model.signature("prefill").run([1, 1, -11, 1], 0, keys=given)
        assert_array_equal(call(model, *each), expected)


def test_after_a_late_failure_the_same_position_can_be_run_again():
    def failing_if_negative(net, y, at):  # as `y` is for the token 0
        negative = net.op("LESS", net.op("SUM", y, [0, 1], out=()), 0.0, out=tensor((), "bool"))
        index = net.op("CAST", negative, out=tensor((), "int32"))
        return net.op("ADD", y, net.op("GATHER", np.zeros(1, "float32"), index, out=()))

    model = tflrun.load(decoder(late=failing_if_negative), "cpu", carry=CACHE)
    for (name, ids, at), expected in zip(CALLS, by_hand(decoder(), CALLS), strict=True):
        if name == "decode":
            with pytest.raises(tflrun.InputError, match="GATHER"):
                call(model, name, [0], at)
        assert_array_equal(call(model, name, ids, at), expected)


@pytest.mark.opencl
def test_a_run_that_stalls_writes_no_window_and_is_repeated(caplog):
    import pyopencl as cl

    model, expected = tflrun.load(decoder(), "acl_cl", carry=CACHE), by_hand(decoder(), CALLS)
    for each in CALLS[:3]:
        call(model, *each)
    inspector = introspect(model.signature("decode"))
    program, queue = inspector.steps[0].program, inspector.backend("acl_cl").device.queue
    flag = np.ones(1, np.uint32)
    cl.enqueue_copy(queue, program._arena.buffers[0], flag, dst_offset=program._layout.stall_flag)
    # The first launches compute the position. Without them, it is still that of the last run.
    first = next(n for n, launch in enumerate(program.launches) if launch.donated)
    del program._order[1:first]
    for each, wanted in zip(CALLS[3:], expected[3:], strict=True):
        assert_array_equal(call(model, *each), wanted)
    assert "one by one" in caplog.text


def test_a_run_that_winograd_repeats_advances_the_state_once(rng):
    net, shape = Net(), (1, 24, 24, 32)
    x, state = net.input(shape), net.input(shape, name="state")
    weights = rng.normal(0, 0.05, (32, 3, 3, 32)).astype("float32")
    options = {"padding": "SAME", "stride_w": 1, "stride_h": 1}
    y = net.op("CONV_2D", x, weights, np.zeros(32, "float32"), **options)
    following = net.op("ADD", state, 1.0, out=tensor(shape, name="next"))
    content = net.model(following, net.op("ADD", y, following))
    model, samples = (
        tflrun.load(content, "cpu", carry={"next": "state"}),
        np.zeros((4, *shape), "f"),
    )
    samples[2, 0, 9, 9, 0] = np.inf
    assert_allclose([r[0][0, 0, 0, 0] for r in model.stream(samples)], [1, 2, 3, 4])
    assert introspect(model).steps[0].retries


@pytest.mark.parametrize("backend", COMPILED)
def test_a_warm_start_of_a_decoder_neither_parses_nor_compiles(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(decoder())
    script = f"""
        import sys, tflrun
        from tflrun.model_file import ModelFile
        from tflrun.runtime.signatures import read_signatures
        carry = {{p.name: p.name for p in read_signatures(ModelFile("m.tflite"))["decode"].outputs}}
        del carry["y"]
        model = tflrun.load("m.tflite", {backend!r}, signature="decode", carry=carry)
        model.signature("prefill").run([1, 2, 3, 4], 0)
        print(model.run([4], 4)[0].sum())
        heavy = ("tflrun.loader", "tflrun.ops", "tflrun.compiler", "tflrun.ir.expr", "llvmlite")
        print(any(name.startswith(heavy) for name in sys.modules))
    """
    expected = by_hand(decoder(), CALLS[:2])[1].sum()
    for imports in ("True", "False"):
        assert processes.run(script) == (0, f"{expected}\n{imports}\n", "")


def test_a_plan_stored_with_one_carry_serves_no_other():
    for carry, outputs in [
        ({"next": "total"}, ["y"]),
        (None, ["next", "y"]),
        ({"y": "x"}, ["next"]),
    ]:
        model = tflrun.load(accumulator(), "cpu", carry=carry)
        assert model.run(*[[1, 1]] * len(model.inputs)).keys() == outputs


def test_signatures_are_listed_with_all_their_ports():
    ports = read_signatures(ModelFile(decoder()))["prefill"]
    assert [f"{port.name} {port}" for port in ports.inputs[::2]] == [
        "ids int32[4]",
        "keys float32[40, 16]",
    ]


def quantized(name, scale):
    return tensor((2,), "int8", name=name, scale=scale)


@pytest.mark.parametrize(
    ("content", "carry", "message"),
    [
        (accumulator(), {"total": "next"}, r"no output 'total'; the outputs are: 'next' \(float"),
        (accumulator(), {"next": "sum"}, r"no input 'sum'; the inputs are: 'total' \(float"),
        (accumulator(), {"next": "total", "y": "total"}, "one is carried already"),
        (accumulator(), {0: 0}, "carry must map names"),
        (accumulator(), ["next"], "carry must map names"),
        (decoder(), {"keys": "values"}, r"float32\[40, 16\], but the input is float32\[16, 40\]"),
        (
            accumulator(tensor((2,), "int32", name="total")),
            {"y": "total"},
            r"float32\[2\], but the input is int32\[2\]",
        ),
        (
            accumulator(quantized("total", 0.5), quantized("next", 0.25)),
            {"next": "total"},
            "scale 0.25 and zero point 0, but the input is quantized with scale 0.5",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_wrong_pair_is_refused(content, carry, message):
    with pytest.raises(tflrun.InputError, match=message):
        tflrun.load(content, "reference", carry=carry)


def test_a_signature_with_another_cache_is_refused_only_when_it_is_opened():
    model = tflrun.load(decoder(prefill_positions=8), "reference", signature="prefill", carry=CACHE)
    assert model.run([1, 2, 3, 4], 0)[0].shape == (4, 16)
    with pytest.raises(tflrun.InputError, match=r"'decode'.*float32\[8, 16\].*float32\[40, 16\]"):
        model.signature("decode")


def test_a_value_may_grow_only_along_a_free_axis():
    def growing(free_axes):
        net = Net()
        past, x = net.input((1,), name="past", free_axes=free_axes), net.input((1,))
        joined = net.op("CONCATENATION", past, x, out=tensor((1,), name="all", free_axes=(0,)))
        content = net.model(joined, net.op("NEG", joined, out=tensor((1,), free_axes=(0,))))
        return tflrun.load(content, "cpu", carry={"all": "past"})

    assert [r[0].tolist() for r in growing((0,)).stream([[1], [2]])] == [[0, -1], [0, -1, -2]]
    with pytest.raises(tflrun.InputError, match=r"carried to it has shape \[2\]"):
        list(growing(()).stream([[1], [2]]))
