import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests import programs
from tests.models import Net, constant, tensor
from tflrun.runtime.plan_cache import PlanCache


@pytest.fixture(autouse=True)
def nothing_compiles(monkeypatch):
    monkeypatch.setattr(PlanCache, "prepare", lambda *_: pytest.fail("it compiled"))


def test_it_shows_what_the_model_holds(shell):
    rows = shell("inspect digits.tflite").rows
    assert "0 image float32[?, 8, 8, 1] mean 0, std 255" in rows
    assert "serving_default(image) -> scores subgraph 0" in rows
    assert "2 CONV_2D float32 4.8 k 304 k" in rows
    assert (
        "1 CONV_2D float32 ?x8x8x16 ?x8x8x32 4.64 k 295 k"
        in shell("inspect digits.tflite --long").rows
    )


def test_the_summary_of_a_large_model_fits_a_screen(shell, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    net = Net()
    x = net.input((4,), name="a_long_name_" * 5)
    for layer in range(100):
        x = net.op("ADD", net.op("TANH", x), net.input((4,), name=f"cache_{layer}"))
    lines = shell("inspect m.tflite", net.model(x)).out.splitlines()
    assert (len(lines) < 45, max(map(len, lines)) <= 80) == (True, True)
    assert "  and 89 more, which --long lists" in lines
    assert "100 cache_99 float32[4]" in shell("inspect m.tflite --long").rows


def test_operators_are_totalled_by_their_types(shell):
    net = Net()
    weights = constant(np.ones((8, 8)), "int8", scale=0.5)
    x = net.op("FULLY_CONNECTED", net.input((2, 8)), weights, None)
    x = net.op("QUANTIZE", x, out=tensor((2, 8), "int8", scale=1))
    x = net.op("FULLY_CONNECTED", net.op("FULLY_CONNECTED", x, weights, None), weights, None)
    rows = shell("inspect m.tflite", net.model(x)).rows
    assert "2 FULLY_CONNECTED int8 256" in rows
    assert "1 FULLY_CONNECTED float32 * int8 64 128" in rows
    assert "1 QUANTIZE float32 -> int8" in rows
    report = shell("inspect m.tflite --json").json
    assert (report["weight_bytes"], report["macs"]) == (64, 384)
    assert report["operator_types"] == ["FULLY_CONNECTED", "QUANTIZE"]


def test_the_gate_on_activations(shell):
    peak = 4 * 64 * (16 + 32)
    assert shell(f"inspect digits.tflite --max-activation-bytes {peak}").status == 0
    over = shell(f"inspect digits.tflite --json --max-activation-bytes {peak - 1}")
    assert (over.status, json.loads(over.out)["activation_bytes"]) == (1, peak)
    assert "12,288 bytes, over the limit of 12,287; they peak at CONV_2D 1" in over.err
    assert (
        shell("inspect digits.tflite --json --shape 3,8,8,1").json["activation_bytes"] == 3 * peak
    )


def test_parameters_and_flops_are_the_same_on_every_backend(shell, backend):
    operators = shell(f"inspect digits.tflite --json -b {backend}").json["operators"]
    assert {operator["backend"] for operator in operators} == {backend}
    assert [operator["parameters"] for operator in operators] == [160, 4640, 0, 5130, 0]
    flops = [2 * 64 * 16 * 9, 2 * 64 * 32 * 144, 4 * 16 * 32, 2 * 512 * 10]
    assert [operator["flops"] for operator in operators[:4]] == flops


@pytest.mark.opencl
def test_transfers_appear_only_where_the_backend_changes(shell):
    plan = shell("inspect digits.tflite --json -b gpu --op-backend 2=reference").json["plan"]
    kinds = "upload contract contract download reference upload contract reduce download"
    assert [step["kind"] for step in plan] == kinds.split()
    assert [step["tensor"] for step in plan if step["tensor"]] == [
        "image",
        "second",
        "pooled",
        "scores",
    ]


def test_permutes_and_reasons_are_shown(shell):
    net = Net()
    turned = net.op("TRANSPOSE", net.input((2, 3)), [1, 0], out=(3, 2))
    model = net.model(turned, net.op("CAST", net.input((2,), "complex64"), out=tensor((2,))))
    rows = shell("inspect m.tflite -b cpu --long", model).rows
    assert "cpu permute 3x2 TRANSPOSE 0" in rows
    assert any(row.startswith("1 CAST reference (1)") for row in rows)
    assert any(row.startswith("(1) fell back: ") for row in rows)


def test_subgraphs_are_listed_and_drawn(shell):
    ending = shell("inspect m.tflite --long --dot g.dot", programs.endless_loop())
    assert any(row.startswith("2:0 ADD") for row in ending.rows)
    assert Path("g.dot").read_text().count("subgraph cluster_") == 3


def test_dot_has_an_edge_for_each_use(shell):
    dot = shell("inspect digits.tflite --dot -").out
    nodes = ["g0_end0", *(f"g0_op{index}" for index in range(5)), "g0_end1"]
    assert re.findall(r"(\w+) -> (\w+)", dot) == list(pairwise(nodes))


def test_a_name_cannot_escape_into_dot(shell):
    net = Net()
    name = '\\"]; evil [image="x"\n&lt;\\N\\'
    dot = shell(
        "inspect m.tflite --dot -", net.model(net.op("NEG", net.input((1,), name=name)))
    ).out
    assert '"\\\\\\"]; evil [image=\\"x\\" &amp;lt;\\\\N\\\\"' in dot
    assert "evil" not in re.sub(r'"(\\.|[^"\\])*"', "", dot)
