"""A plain run with a warm cache imports only what it uses. Imports are most of its time."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import tflrun
from tests.models import Net

UNUSED = """typer rich PIL yaml distributed pyopencl llvmlite
    csv glob logging pathlib shlex shutil statistics tempfile traceback unicodedata zipfile
    numpy.random flatbuffers tflrun.ops tflrun.compiler tflrun.loader
    tflrun.devtools tflrun.plugins tflrun.streaming
    tflrun.cli.parser tflrun.cli.progress tflrun.cli.stream
    tflrun.io.samples tflrun.io.random tflrun.io.write.streams tflrun.io.fit.raw
    tflrun.io.decode.pictures tflrun.io.decode.sounds
    tflrun.postprocess.attachments tflrun.postprocess.labels
    tflrun.postprocess.detections tflrun.postprocess.masks""".split()
# Whatever NumPy imports costs tflrun nothing.
PROGRAM = """import sys, numpy
before = set(sys.modules)
from tflrun.cli import main
assert main() == 0
print(*sys.modules.keys() - before, file=sys.stderr)"""


def test_it_imports_nothing_that_it_does_not_use(workspace):
    net = Net()
    Path("m.tflite").write_bytes(net.model(net.op("SOFTMAX", net.input((1, 10)), beta=1.0)))
    np.save("x.npy", np.arange(10, dtype="float32"))
    line = "m.tflite --backend cpu --input x.npy --output y.npy"
    root = Path(tflrun.__file__).parents[1]
    variables = {"PYTHONPATH": str(root), "TFLRUN_CACHE_DIR": str(workspace / "cache")}
    for _ in ("cold", "warm"):
        command = [sys.executable, "-c", PROGRAM, *line.split()]
        ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
    assert np.load("y.npy").argmax() == 9
    imported = ended.stderr.splitlines()[-1].split()
    assert "tflrun.postprocess.classes" in imported
    unused = tuple(f"{name}." for name in UNUSED)
    assert sorted(name for name in imported if f"{name}.".startswith(unused)) == []
    from_ir = {name.removeprefix("tflrun.ir.") for name in imported if "tflrun.ir." in name}
    assert from_ir <= {"types", "quantization", "strings"}
