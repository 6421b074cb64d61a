"""The pipeline can be listed and printed, and the verifier names a pass that breaks the IR."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import tflrun
from tests import programs
from tflrun.cli import main
from tflrun.compiler import pipeline
from tflrun.ir.index import coordinate
from tflrun.ir.types import FLOAT64
from tflrun.ir.verifier import InvalidIR

DIGITS = str(Path(__file__).parents[2] / "test_models/demo/digits.tflite")
COMPILED = ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)]


@pytest.fixture
def inspect(capsys):
    def run(*words, status=0):
        assert main(["inspect", *words]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.mark.parametrize("backend", COMPILED)
def test_every_pass_can_be_printed_and_the_last_is_the_default(backend, inspect):
    names = inspect(DIGITS, "-b", backend, "--ir", "list").splitlines()
    own = [step.name for step in pipeline.BACKEND_PASSES[backend]()]
    assert names[-len(own) :] == own
    listings = {name: inspect(DIGITS, "-b", backend, "--ir", name) for name in names}
    assert all("CONV_2D" in listing for listing in listings.values())
    assert listings["inline-and-fold"].startswith("subgraph 0 (%0: float32[?,8,8,1]):")
    assert listings["fuse"].count("  contract for") == 3
    assert listings["fuse"].count("\n") < listings["lower"].count("\n")
    for words in ([DIGITS, "-b", backend, "--ir"], ["--ir", DIGITS, "-b", backend]):
        assert inspect(*words) == listings[names[-1]]
    report = json.loads(inspect(DIGITS, "--ir", "--json", "-b", backend))
    assert report == {"pass": names[-1], "ir": listings[names[-1]].removesuffix("\n")}


def test_an_unknown_pass_is_answered_with_the_known_ones(inspect):
    assert "inline-and-fold" in inspect(DIGITS, "--ir", "fusion", status=2)
    assert "no pass 'fuse'" in inspect(DIGITS, "-b", "reference", "--ir", "fuse", status=2)


def test_host_operators_appear_between_segments(inspect):
    listing = inspect(
        DIGITS, "-b", "cpu", "--op-backend", "2=reference", "--ir", "--shape", "5,8,8,1"
    )
    titles = [line.partition(" (")[0] for line in listing.splitlines() if line[:1] not in " "]
    assert titles == ["segment 0 on cpu", "# on the host: MAX_POOL_2D 2", "segment 1 on cpu"]
    assert "float32[5,10]" in listing


@pytest.mark.parametrize("backend", COMPILED)
def test_the_source_is_what_the_backend_builds(backend, inspect, tmp_path):
    inspect(DIGITS, "-b", backend, "--source", str(tmp_path / "code"))
    files = sorted((tmp_path / "code").iterdir())
    assert {path.suffix for path in files} == {".ll" if backend == "cpu" else ".cl"}
    if backend == "cpu":
        from llvmlite import binding

        binding.parse_assembly(files[0].read_text()).verify()
    else:
        from tflrun.backends.acl_cl.runtime import binaries, devices

        (program,) = binaries.build_programs(devices.open_device(None), [files[0].read_text()])
        assert "launch_" in program.kernel_names


def with_store(change):
    def broken(segment, context):
        first, *others = segment.kernels
        first = replace(first, stores=(change(first.stores[0]), *first.stores[1:]))
        return replace(segment, kernels=[first, *others])

    return broken


BROKEN = {
    "nothing has written": lambda segment, _: replace(segment, kernels=segment.kernels[::-1]),
    "never written": lambda segment, _: replace(segment, kernels=segment.kernels[:-1]),
    "elements 1 to 1024 of 1024": with_store(lambda s: replace(s, address=s.address + 1)),
    "float64 into float32": with_store(lambda s: replace(s, value=s.value.cast(FLOAT64))),
    "unbound": with_store(lambda s: replace(s, mask=coordinate("i9", 4) < 2)),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_kernel_pass_is_named(problem, monkeypatch, inspect):
    passes = list(pipeline.KERNEL_PASSES)
    passes.insert(3, pipeline.Pass("sabotage", BROKEN[problem]))
    monkeypatch.setattr(pipeline, "KERNEL_PASSES", passes)
    with pytest.raises(InvalidIR, match=f"the pass 'sabotage' left invalid IR: .*{problem}"):
        tflrun.load(DIGITS, "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "_observers", [])  # `inspect --ir` verifies by itself
        assert "'sabotage'" in inspect(DIGITS, "-b", "cpu", "--ir", status=4)


def test_a_broken_graph_pass_is_named(monkeypatch):
    reverse = pipeline.Pass("reverse", lambda module: module.graphs[0].nodes.reverse())
    monkeypatch.setattr(pipeline, "GRAPH_PASSES", (*pipeline.GRAPH_PASSES, reverse))
    with pytest.raises(InvalidIR, match=r"'reverse' .* before it is assigned"):
        tflrun.load(programs.running_total(), "reference")
