import json
from pathlib import Path

import numpy as np
import pytest

from tests import programs
from tests.models import Net


def test_the_report_and_the_profile_cover_every_operator(shell, backend):
    line = f"bench digits.tflite -b {backend} --runs 7 --warmup 1 --profile --trace t.json --json"
    report = shell(line).json
    assert (report["runs"], list(report["devices"])) == (7, [backend])
    *percentiles, mean = report["latency_ms"].values()
    assert percentiles == sorted(percentiles)
    assert report["runs_per_second"] == pytest.approx(1000 / mean)
    steps = report["profile"]
    names = {name for step in steps for name in step["operators"]}
    assert names == {"CONV_2D 0", "CONV_2D 1", "MAX_POOL_2D 2", "FULLY_CONNECTED 3", "SOFTMAX 4"}
    transfers = [step["label"] for step in steps if step["transfer"]]
    assert transfers == (["upload", "download"] if backend == "acl_cl" else [])
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == 7 * len(steps)
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in slices)


def test_rates_follow_from_the_work_and_the_time(shell):
    steps = shell("bench digits.tflite -b cpu --runs 3 --warmup 0 --profile --json").json["profile"]
    for operator, flops in [("CONV_2D 1", 2 * 64 * 32 * 144), ("FULLY_CONNECTED 3", 2 * 512 * 10)]:
        parts = [step for step in steps if operator in step["operators"]]
        (rate,) = filter(None, (step["gflops_per_second"] for step in parts))
        assert rate * sum(step["ms"] for step in parts) * 1e6 == pytest.approx(flops)


def test_the_iterations_of_a_loop_share_a_row(shell):
    net = Net()
    start, stop = net.input((), "int32"), net.input((), "int32")
    np.savez("bounds.npz", np.int32(0), np.int32(6))
    iteration = lambda body, i, x: [body.op("NEG", x)]  # noqa: E731
    model = net.model(*programs.counted_loop(net, start, stop, [net.input((2,))], iteration))
    steps = shell(
        "bench m.tflite -i bounds.npz --random --runs 2 --warmup 0 --profile --json", model
    ).json["profile"]
    assert [step["calls"] for step in steps if step["operators"][0].startswith("NEG")] == [6]


def test_fused_steps_count_towards_their_heaviest_operator(shell):
    net = Net()
    x = net.op("NEG", net.input((16, 64)))
    for _ in range(3):
        x = net.op("ABS", net.op("FULLY_CONNECTED", x, np.eye(64, dtype="f4"), None))
    report = shell("bench m.tflite -b cpu --runs 3 --warmup 0 --profile --json", net.model(x)).json
    totals = {total["op"]: total for total in report["profile_by_type"]}
    assert totals.keys() <= {"FULLY_CONNECTED", "NEG", "FULLY_CONNECTED + NEG"}
    assert sum(t["ms"] for t in totals.values()) == pytest.approx(
        sum(s["ms"] for s in report["profile"])
    )
    flops = sum(t["gflops_per_second"] * t["ms"] * 1e6 for t in totals.values())
    assert flops == pytest.approx(3 * 2 * 16 * 64 * 64, rel=0.01)


def test_the_text(shell, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    rows = shell("bench digits.tflite -i seven.png --seconds 0 --long").rows
    assert rows[0] == "time share GFLOP/s steps operator"
    assert rows[7] == "time share GFLOP/s GB/s step shape operators"
    assert rows[-6] == "digits.tflite on reference (NumPy)"
    assert [row.split()[0] for row in rows[-5:]] == [
        "load",
        "first",
        "latency",
        "throughput",
        "memory",
    ]
