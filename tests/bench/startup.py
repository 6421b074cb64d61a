"""Times whole processes that run a model once: `python -m tests.bench.startup MODEL`.

It prints the median wall time and the peak memory of a minimal LiteRT script, and of the command
`tflrun` with a warm cache and with an empty one. Linux and macOS only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SAVE_INPUT = """
import pathlib, sys, numpy
from tests.bench.peers import sample_inputs
numpy.save(sys.argv[2], sample_inputs(pathlib.Path(sys.argv[1]))[0])
"""
_LITERT = """
import sys, numpy
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], numpy.load(sys.argv[2]))
interpreter.invoke()
print(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax())
"""


def _measure(command: list[str], cache: Path) -> tuple[float, float]:
    """Seconds and megabytes."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env={**os.environ, "TFLRUN_CACHE_DIR": str(cache)}, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        raise SystemExit(f"this failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        x = str(Path(folder, "x.npy"))
        # Elsewhere, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", _SAVE_INPUT, arguments.model, x], check=True)
        ours = [sys.executable, "-m", "tflrun", arguments.model, "--input", x]
        commands = {
            "litert": [sys.executable, "-c", _LITERT, arguments.model, x],
            "tflrun, empty cache": ours,
            "tflrun, warm cache": ours,
        }
        rounds = [
            [_measure(command, Path(folder, str(repeat))) for command in commands.values()]
            for repeat in range(arguments.repeats)
        ]
    medians = [
        [statistics.median(m) for m in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    for name, (seconds, size) in zip(commands, medians, strict=True):
        ratios = seconds / medians[0][0], size / medians[0][1]
        print(f"{name:20} {seconds:6.2f} s {ratios[0]:5.1f}x {size:8.0f} MB {ratios[1]:5.2f}x")


if __name__ == "__main__":
    main()
