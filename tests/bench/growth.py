"""How time and memory grow: `python -m tests.bench.growth size|repeats [--backend NAME]`.

`size` loads each model of tests/graphs.py and runs it once, in a new process with an empty cache.
`repeats` watches one process through many runs, loads and input shapes. Linux only.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tflrun
from tests import graphs, programs

X = np.ones((1, graphs.WIDTH), "float32")


def _cpu_seconds():
    """Not wall time, so that other work on the machine does not count. Drivers start linkers."""
    return sum(os.times()[:4])


def _megabytes(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1000


def _alone(function, *arguments):
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        os.environ.update(TFLRUN_CACHE_DIR=cache, POCL_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)
        return process.submit(function, *arguments).result()


def _first_run(content, backend):
    def run(content):
        tflrun.load(content, backend, graphs.ON_HOST, strict=True, threads=1).run(X)

    run(graphs.grown(graphs.ladder, 3))  # imports, and the driver's own start
    seconds, megabytes = _cpu_seconds(), _megabytes("VmRSS")
    run(content)
    return _cpu_seconds() - seconds, _megabytes("VmHWM") - megabytes


def size(backend, names, counts):
    for shape in graphs.SHAPES:
        if not names or shape.__name__ in names:
            costs = [_alone(_first_run, graphs.grown(shape, count), backend) for count in counts]
            cells = [f"{seconds:7.2f} s {megabytes:5.0f} MB" for seconds, megabytes in costs]
            ratio = costs[-1][0] / costs[0][0]
            print(f"{backend:10}{shape.__name__:12}", *cells, f"{ratio:5.1f}x the time", flush=True)


def _runs(backend):
    model = tflrun.load(graphs.grown(graphs.alternating, 4), backend, graphs.ON_HOST)
    return lambda iteration: model.run(X)


def _runs_with_state(backend):
    model = tflrun.load(programs.running_total(), backend)
    return lambda iteration: model.run(X[0, :2])


def _loads(backend):
    content = graphs.grown(graphs.ladder, 30)
    return lambda iteration: tflrun.load(content, backend).run(X)


def _shapes(backend):
    model = tflrun.load(graphs.with_free_batch(), backend)
    return lambda iteration: model.run(np.ones((iteration + 1, graphs.WIDTH), "float32"))


REPEATED = {
    "runs": (_runs, 100_000),
    "stateful": (_runs_with_state, 100_000),
    "loads": (_loads, 1000),
    "shapes": (_shapes, 300),
}


def _resident_over_time(name, backend):
    make, iterations = REPEATED[name]
    work, samples = make(backend), []
    for iteration in range(iterations):
        work(iteration)
        if (iteration + 1) % (iterations // 5) == 0:
            gc.collect()
            samples.append(_megabytes("VmRSS"))
    return samples


def repeats(backend, names):
    for name in names or REPEATED:
        cells = [f"{sample:7.1f}" for sample in _alone(_resident_over_time, name, backend)]
        print(f"{backend:10}{REPEATED[name][1]:7,} {name:9}", *cells, "MB, by fifths", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["size", "repeats"])
    parser.add_argument("names", nargs="*", help="only these rows")
    parser.add_argument("--backend", action="append")
    parser.add_argument("--operators", type=int, nargs="+", default=[1000, 10_000])
    arguments = parser.parse_args()
    for backend in arguments.backend or ["reference", "cpu", "acl_cl"]:
        if arguments.what == "size":
            size(backend, arguments.names, arguments.operators)
        else:
            repeats(backend, arguments.names)


if __name__ == "__main__":
    main()
