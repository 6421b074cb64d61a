"""Times each signature of some models beside LiteRT: `python -m tests.bench.signatures FILE...`.

Floats are random. Integers are ones, so that an attention mask hides nothing.
"""

import argparse
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tflrun
from tests.bench.timing import median_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1, help="for each peer and signature")
    arguments = parser.parse_args()
    print(f"{'':40} threads    cpu ms  litert ms  ratio")
    for path in arguments.models:
        for signature in tflrun.load(path, "cpu").signatures:
            for threads in arguments.threads:
                ours, peer = _milliseconds(path, signature, threads, arguments.seconds)
                title = f"{path.stem} {signature}"
                print(f"{title:40} {threads:7} {ours:9.2f} {peer:10.2f} {peer / ours:6.2f}")


def _milliseconds(path: Path, signature: str, threads: int, seconds: float) -> list[float]:
    model = tflrun.load(path, "cpu", signature=signature, threads=threads)
    runner = Interpreter(str(path), num_threads=threads).get_signature_runner(signature)
    rng, inputs = np.random.default_rng(0), {}
    for port in model.inputs:
        values = rng.uniform(-1, 1, port.shape) if port.dtype.kind == "f" else np.ones(port.shape)
        inputs[port.name] = values.astype(port.dtype)
    runs = [lambda _: model.run(**inputs), lambda _: runner(**inputs)]
    return [1e3 * time for time in median_seconds(runs, (), seconds)]


if __name__ == "__main__":
    main()
