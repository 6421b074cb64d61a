"""Times `--stream` over a folder of JPEGs: `python -m tests.bench.pictures MODEL`.

Each round is a new process. It prints the median pictures a second by the stream's own clock, which
includes starting the decoders and the first run, and by the whole process's.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def jpeg(seed: int, size: tuple[int, int]) -> bytes:
    """Noise at every scale, which at 500 by 375 takes about as many bytes as an ImageNet photo."""
    rng, total = np.random.default_rng(seed), np.float32(0)
    for step in (1, 2, 4, 8, 16, 32, 64):
        noise = rng.integers(0, 256, (size[1] // step + 1, size[0] // step + 1, 3), np.uint8)
        total = total + np.asarray(Image.fromarray(noise).resize(size), np.float32)
    pixels = (128 + (total - total.mean()) / 3).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to tflrun.")
    parser.add_argument("model")
    parser.add_argument("--pictures", type=int, default=10000)
    parser.add_argument("--size", type=int, nargs=2, default=(500, 375))
    parser.add_argument("--rounds", type=int, default=3)
    given, others = parser.parse_known_args()
    contents = [jpeg(seed, tuple(given.size)) for seed in range(16)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").mkdir()
        for number in range(given.pictures):
            Path(folder, "in", f"{number}.jpg").write_bytes(contents[number % len(contents)])
        command = [sys.executable, "-m", "tflrun", given.model, "--mean", "127.5", "--std", "127.5"]
        command += ["--output", f"{folder}/y.npy", "--json", "--stream", *others, "--input"]
        subprocess.check_output([*command, f"{folder}/in/?.jpg"])  # builds the model
        rounds = []
        for _ in range(given.rounds):
            start = time.perf_counter()
            report = json.loads(subprocess.check_output([*command, f"{folder}/in"]))
            rounds.append((report["seconds"], time.perf_counter() - start))
    stream, process = (given.pictures / statistics.median(s) for s in zip(*rounds, strict=True))
    kilobytes = statistics.mean(map(len, contents)) / 1000
    print(f"{kilobytes:.0f} kB each: {stream:.0f} a second in the stream, {process:.0f} in all")


if __name__ == "__main__":
    main()
