"""`tflrun compare MODEL OTHER`."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.models import Net, constant, tensor
from tflrun.cli import main

WEIGHTS = np.random.default_rng(1).normal(0, 0.25, (4, 16, 16)).astype("float32")


def chain(quantized=False, named=True, weights=WEIGHTS, scales=(0.03,) * 4):
    """Four FULLY_CONNECTED, with float input and output."""
    net = Net()
    x = net.input((32, 16))
    if quantized:
        x = net.op("QUANTIZE", x, out=tensor(x.shape, "int8", scale=1 / 127))
    for i, (w, scale) in enumerate(zip(weights, scales, strict=True)):
        name = f"dense{i}" if named else f"{'q' * quantized}{i}"
        out = tensor(x.shape, name=name)
        if quantized:
            w = constant(np.rint(w * 127).clip(-127, 127), "int8", scale=1 / 127)
            out = tensor(x.shape, "int8", scale=scale, name=name)
        x = net.op("FULLY_CONNECTED", x, w, None, out=out)
    return net.model(net.op("DEQUANTIZE", x, out=tensor(x.shape)) if quantized else x)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def compare(first, second, *arguments, as_json=True):
        Path("a.tflite").write_bytes(first)
        Path("b.tflite").write_bytes(second)
        status = main(["compare", "a.tflite", "b.tflite", *arguments, *["--json"] * as_json])
        out, err = capsys.readouterr()
        return status, json.loads(out) if as_json and out else out + err

    return compare


def pairs(report):
    return [(layer["first"]["index"], layer["second"]["index"]) for layer in report["layers"]]


@pytest.mark.parametrize(("named", "how"), [(True, "name"), (False, "structure")])
def test_matches_every_layer_of_a_quantized_model(compare, named, how):
    status, report = compare(chain(named=named), chain(quantized=True, named=named))
    assert (status, pairs(report)) == (0, [(0, 1), (1, 2), (2, 3), (3, 4)])
    assert {layer["matched_by"] for layer in report["layers"]} == {how}
    assert all(25 < layer["snr"] < 45 for layer in report["layers"])


@pytest.mark.parametrize("layer", range(4))
def test_points_at_the_layer_with_spoiled_weights(compare, layer):
    spoiled = WEIGHTS.copy()
    spoiled[layer, :2] *= -1
    _, report = compare(chain(), chain(quantized=True, weights=spoiled))
    assert report["largest_drop"]["first"]["index"] == layer


def test_shows_a_range_that_is_too_narrow(compare):
    narrow = chain(quantized=True, scales=(0.03, 0.003, 0.03, 0.03))
    _, report = compare(chain(), narrow)
    assert [layer["saturation"] > 0.2 for layer in report["layers"]] == [False, True, False, False]
    status, text = compare(chain(), narrow, "--min-snr", "20", as_json=False)
    (marked,) = (line for line in text.splitlines() if "<- largest drop" in line)
    assert (status, marked.split()[:2]) == (1, ["1", "FULLY_CONNECTED"])
    assert "The outputs differ by more than --min-snr 20 allows." in text


def test_the_verdict_names_each_limit(compare):
    _, report = compare(chain(), chain(quantized=True), "--min-snr", "20", "--atol", "1e-4")
    assert report["limits"] == {"--min-snr 20": True, "--atol 0.0001": False}


@pytest.mark.parametrize("factor", [1e-30, 1, 1e30])
def test_the_snr_is_that_of_all_steps_on_any_backend(compare, backend, rng, factor):
    def scaling(by):
        net = Net()
        return net.model(net.op("MUL", net.input((70_000,)), np.float32(by)))

    np.save("x.npy", rng.normal(0, factor, (3, 70_000)).astype("float32"))
    _, report = compare(scaling(1), scaling(1.01), "-i", "x.npy", "--stream", "-b", backend)
    assert report["layers"][0]["snr"] == pytest.approx(40, abs=0.01)


def export(swapped, factor=3.0):
    """2a - 3b, with no tensor name in common, and the inputs and the branches in either order."""
    net, order = Net(), "ba" if swapped else "ab"
    inputs = {key: net.input((8,), name=f"{order}{i}") for i, key in enumerate(order)}
    scaled = {key: net.op("MUL", inputs[key], {"a": 2.0, "b": factor}[key]) for key in order}
    y = net.op("SUB", scaled["a"], scaled["b"])
    for i, op in enumerate(net.graph.ops):
        op.outputs[0].name = f"{order}/{i}"
    return net.model(y, signatures={"serve": net.signature(inputs, {"y": y})})


def test_a_new_export_is_fed_by_signature_name(compare):
    status, report = compare(export(swapped=False), export(swapped=True))
    assert (status, pairs(report)) == (0, [(0, 1), (1, 0), (2, 2)])
    assert (report["output_snr"], report["largest_drop"]) == ({"y": "Infinity"}, None)


def test_a_new_export_that_differs_fails(compare):
    status, report = compare(export(swapped=False), export(swapped=True, factor=3.1))
    assert (status, report["largest_drop"]["first"]["index"]) == (1, 1)
    assert report["mismatches"][0]["output"] == "y"


def test_unrelated_models_are_refused(compare):
    status, text = compare(chain(), export(swapped=False))
    assert status == 2
    assert "inputs" in text
