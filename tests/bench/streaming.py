"""Times `--stream` against `bench`: `python -m tests.bench.streaming MODEL`.

It prints the median microseconds for a sample, over 15 rounds in one process, of `Model.run` on
the same array again and again, of `Model.stream`, and of `--stream` from an .npy to an .npy.
Ratios are taken within each round, since a host's speed drifts.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import tflrun
from tflrun import cli
from tflrun.devtools.benchmark import time_runs
from tflrun.io.random import random_inputs


def _round(model: tflrun.Model, path: str, samples: np.ndarray, folder: Path) -> list[float]:
    """The seconds of each of the three."""
    bench = sum(time_runs(model, [samples[0]], 0, len(samples))) / 1000
    start = time.perf_counter()
    for _ in model.stream(samples):
        pass
    stream = time.perf_counter() - start
    (folder / "y.npy").unlink(missing_ok=True)
    words = [path, "-i", str(folder / "x.npy"), "--stream", "-o", str(folder / "y.npy"), "--json"]
    # The command gets the model that is already built, since bench does not count building either.
    with (
        mock.patch("tflrun.load", return_value=model),
        contextlib.redirect_stdout(io.StringIO()) as report,
    ):
        if status := cli.main(words):
            raise SystemExit(status)
    return [bench, stream, json.loads(report.getvalue())["seconds"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one with a single input and a single output")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--samples", type=int, default=600)
    given = parser.parse_args()
    model = tflrun.load(given.model, given.backend, threads=given.threads)
    samples = np.stack(random_inputs(model.inputs) * given.samples)
    model.run(samples[0])
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), samples)
        rounds = [_round(model, given.model, samples, Path(folder)) for _ in range(15)]
    columns = list(zip(*rounds, strict=True))
    for name, seconds in zip(("bench", "Model.stream", "--stream"), columns, strict=True):
        each = statistics.median(seconds) / given.samples * 1e6
        ratio = statistics.median(np.divide(columns[0], seconds))
        print(f"{name:12}  {each:9.1f} us  {ratio:4.0%} of bench's throughput")


if __name__ == "__main__":
    main()
