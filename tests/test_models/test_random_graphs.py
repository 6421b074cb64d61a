"""A quick set of the random graphs. docs/limits.md has the commands for a long run."""

import numpy as np
import pytest

from tests.test_models.commands import assert_cases_pass, run_module

# Graphs 107 (float) and 122 (uint8) have the few channels and heavy epilogue that test alignment.
FIRST, COUNT = 100, 24


def generate(out, first, count):
    options = ["--seed", 1, "--first", first, "--count", count, "--out", out]
    run_module("test_models.opcases.random_graphs", *options, check=True)
    return out


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("graphs"), FIRST, COUNT)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_graphs_match_litert(graphs, backend):
    assert_cases_pass(graphs, backend, COUNT, "--strict")


@pytest.mark.opencl
def test_one_graph_of_each_kind_matches_litert_on_opencl(graphs):
    """OpenCL drivers for the CPU compile too slowly for the whole set."""
    names = [f"{kind.name}/{min(kind.iterdir()).name}" for kind in graphs.iterdir()]
    assert_cases_pass(graphs, "acl_cl", 5, "--strict", "--only", ",".join(names))


def test_one_graph_can_be_written_again_by_its_number(graphs, tmp_path):
    case = "f32/seed1_0107"
    first, second = graphs / case, generate(tmp_path, 107, 1) / case
    assert (first / "model.tflite").read_bytes() == (second / "model.tflite").read_bytes()
    with np.load(first / "inputs.npz") as a, np.load(second / "inputs.npz") as b:
        np.testing.assert_array_equal(a["0"], b["0"])
