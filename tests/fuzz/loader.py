"""Fuzzes reading, checking and planning a model, with atheris.

    python -m tests.fuzz.loader CORPUS -max_total_time=1200

An empty CORPUS folder is first filled with the small models of test_models/cases. It then gains
each mutant that reaches new code. Further arguments are libFuzzer's.
"""

import contextlib
import random
from pathlib import Path

import atheris

from test_models.metadata import boxes, feature, picture, with_metadata
from tests import programs
from tests.fuzz import campaign
from tests.fuzz.damage import damaged, misled, structure

# The IR's algebra takes most of the time, and its branches say little about the file.
with atheris.instrument_imports(include=["tflrun"], exclude=["tflrun.ir"]):
    import tflrun
    from tflrun.loader import metadata
    from tflrun.loader.module import read_module

CASES = Path(__file__).parents[2] / "test_models" / "cases"
LARGEST_SEED = 4000  # bytes


def load(content):
    with contextlib.suppress(tflrun.Error):
        module = read_module(content)
        graph, described = module.graphs[0], module.metadata.get("TFLITE_METADATA")
        metadata.read_metadata(described, len(graph.inputs), len(graph.outputs))
        for name in metadata.attached_files(module.content):
            metadata.attached_file(module.content, name)
    with contextlib.suppress(tflrun.Error):
        tflrun.load(content, "cpu")


def mutate(content, most_bytes, seed):
    """libFuzzer's own changes seldom leave a file whole enough to be planned."""
    draw = random.Random(seed)
    with contextlib.suppress(Exception):  # the schema's reader trusts the file
        if draw.random() < 0.6 and read_module(content):
            if draw.random() < 0.5:
                return misled(content, draw)[:most_bytes]
            return damaged(content, structure(content), draw)
    return atheris.Mutate(content, most_bytes)


def first_files():
    small = [path for path in CASES.rglob("*.tflite") if path.stat().st_size < LARGEST_SEED]
    seeds = [programs.running_total(), programs.endless_loop(), *map(Path.read_bytes, small)]
    described = [picture("x", [1], [2])], [boxes("y", [1, 0, 3, 2]) | feature("y", "labels")]
    seeds.append(with_metadata(programs.recurrent_cell(), *described, {"labels": b"cat"}))
    return seeds


if __name__ == "__main__":
    tflrun.set_limits(tensor_bytes=1 << 24)
    campaign.fuzz(load, mutate, first_files, "-timeout=60", "-rss_limit_mb=4000")
