"""A plain run with a warm cache imports only what it uses. Imports are most of its time."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import tflrun
from tests.models import Net

UNUSED = """typer rich PIL yaml av soundfile soxr distributed pyopencl llvmlite
    csv glob logging pathlib shlex shutil statistics tempfile traceback unicodedata zipfile
    numpy.random flatbuffers tflrun.ops tflrun.compiler tflrun.loader
    tflrun.devtools tflrun.plugins tflrun.streaming
    tflrun.cli.parser tflrun.cli.progress tflrun.cli.stream
    tflrun.io.blocks tflrun.io.random tflrun.io.write.streams tflrun.io.fit.raw
    tflrun.io.decode.pictures tflrun.io.decode.sounds
    tflrun.postprocess.attachments tflrun.postprocess.labels
    tflrun.postprocess.heads tflrun.io.yolo tflrun.postprocess.masks""".split()
BASIC_IR = {"tflrun.ir"} | {
    f"tflrun.ir.{name}" for name in ("types", "quantization", "strings", "size_formulas")
}
# Whatever NumPy imports costs tflrun nothing.
PROGRAM = """import sys, numpy
before = set(sys.modules)
from tflrun.cli import main
assert main() == 0
print(*sys.modules.keys() - before, file=sys.stderr)"""


def imported_when_warm(line):
    root = Path(tflrun.__file__).parents[1]
    variables = {"PYTHONPATH": str(root), "TFLRUN_CACHE_DIR": os.path.abspath("cache")}
    for _ in ("cold", "warm"):
        command = [sys.executable, "-c", PROGRAM, *line.split(), "-b", "cpu", "--output", "y.npy"]
        ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
    return ended.stderr.splitlines()[-1].split()


def within(packages, modules):
    prefixes = tuple(f"{package}." for package in packages)
    return {name for name in modules if f"{name}.".startswith(prefixes)}


def test_it_imports_nothing_that_it_does_not_use(workspace):
    net = Net()
    Path("m.tflite").write_bytes(net.model(net.op("SOFTMAX", net.input((1, 10)), beta=1.0)))
    np.save("x.npy", np.arange(10, dtype="float32"))
    imported = imported_when_warm("m.tflite --input x.npy")
    assert np.load("y.npy").argmax() == 9
    assert "tflrun.postprocess.classes" in imported
    assert within(UNUSED, imported) == set()
    assert within(["tflrun.ir"], imported) <= BASIC_IR


def test_a_stream_does_not_parse_the_model(workspace):
    imported = imported_when_warm("digits.tflite --input seven.npy --stream --batch 2")
    assert np.load("y.npy").argmax() == 7
    assert within(["tflrun.loader.module", "tflrun.ops", "tflrun.compiler"], imported) == set()


def test_metadata_is_read_without_the_rest_of_the_loader(workspace):
    imported = imported_when_warm("digits.tflite --input seven.npy")
    assert np.load("y.npy").argmax() == 7
    readers = {f"tflrun.loader{name}" for name in ("", ".flatbuffer", ".metadata", ".memory_file")}
    assert within(["tflrun.loader", "tflrun.ops", "tflrun.compiler"], imported) == readers
    assert within(["tflrun.ir"], imported) <= BASIC_IR
