"""Describes tflrun's public interface, using only that interface.

`python tests/released/surface.py` prints the description of whichever tflrun Python imports.
"""

import contextlib
import enum
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import tflrun
import tflrun.interpreter
from tflrun.cli import main

HERE = Path(__file__).parent
TEST_MODELS = HERE.parents[1] / "test_models"
FILES = {
    "digits.tflite": TEST_MODELS / "demo/digits.tflite",
    "seven.npy": TEST_MODELS / "demo/seven.npy",
    "seven.png": TEST_MODELS / "demo/seven.png",
    "conv.tflite": HERE / "cases/conv/model.tflite",
    "detector.tflite": HERE / "cases/detector/model.tflite",
    "detector.npz": HERE / "cases/detector/inputs.npz",
    "baseline.json": HERE / "baseline.json",
    "list.txt": HERE / "list.txt",
}
LINES = [
    "digits.tflite -i seven.png --top 2 -b reference",
    "conv.tflite --random --expect wrong.npz -b reference",
    "detector.tflite -i detector.npz --threshold 0 -b reference",
    "digits.tflite -i seven.npy --stream -b reference",
    "digits.tflite -i seven.npy --stream -o y.npy -b reference",
    "inspect digits.tflite -b cpu",
    "inspect detector.tflite -b cpu",
    "bench conv.tflite --runs 3 --profile --baseline baseline.json -b cpu --threads 1",
    "compare conv.tflite -b cpu",
    "compare digits.tflite digits.tflite -i seven.npy",
    "record conv.tflite --to new",
    "test cases --list list.txt -b cpu -j 1 --only detector",
    "test wrong -b reference -j 1",
    "tune conv.tflite --rounds 2",
    "devices",
    "ops",
]
# Their keys are names from the model or the machine.
OPEN_MAPS = {"devices", "input_shapes", "differences", "signatures"}
PROTOCOLS = {"__getitem__", "__iter__", "__len__", "__call__"}


def python_names():
    """Map each public name to its parameters, or to None if it is not called."""
    model = tflrun.load(FILES["digits.tflite"], "reference")
    objects = {
        "Model": model,
        "Outputs": model.run(np.load(FILES["seven.npy"])),
        "Port": model.inputs[0],
        "Placement": model.placement[0],
        "Quantization": tflrun.load(FILES["conv.tflite"], "reference").inputs[0].quantization,
        "Interpreter": (interpreter := tflrun.Interpreter(str(FILES["digits.tflite"]))),
        "SignatureRunner": interpreter.get_signature_runner(),
        "OpResolverType": tflrun.interpreter.OpResolverType,
        "Error": tflrun.Error,
    }
    names = {"tflrun.__version__": parameters(tflrun.__version__)}
    for module in (tflrun, tflrun.interpreter):
        names |= {f"{module.__name__}.{n}": parameters(getattr(module, n)) for n in module.__all__}
    for owner, value in objects.items():
        members = [name for name in dir(value) if not name.startswith("_") or name in PROTOCOLS]
        inherited = {*dir(Exception), *dir(enum.EnumMeta)} if isinstance(value, type) else ()
        for name in (name for name in members if name not in inherited):
            names[f"{owner}.{name}"] = None if "__" in name else parameters(getattr(value, name))
    return names


def parameters(value):
    """List each parameter as "name kind default". Classes that only tflrun creates have none."""
    if not (inspect.isroutine(value) or value is tflrun.Interpreter):
        return None
    return [
        f"{p.name} {p.kind.name.lower()}" + ("" if p.default is p.empty else f" {p.default!r}")
        for p in inspect.signature(value).parameters.values()
    ]


def command_line(*words):
    """Return the exit status and both streams."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, words)))
    return status, out.getvalue(), err.getvalue()


def flags(command):
    """List the flags in a command's help. Those that take a value end in "="."""
    text = command_line(*command.split(), "--help")[1]
    rows = re.findall(r"^  (-[-\w]+(?:, -[-\w]+)*)( \S)?", text, re.MULTILINE)
    return [flag + "=" * bool(value) for names, value in rows for flag in names.split(", ")]


def prepare(folder):
    """Fill a folder with the files that LINES name."""
    for name, source in FILES.items():
        shutil.copy(source, folder / name)
    shutil.copytree(HERE / "cases", folder / "cases")
    shutil.copytree(HERE / "cases/conv", folder / "wrong")
    wrong = {"0": ~np.load(HERE / "cases/conv/expected.npz")["0"]}
    np.savez(folder / "wrong.npz", **wrong)
    np.savez(folder / "wrong/expected.npz", **wrong)


def json_keys(line):
    """List the path of every key that a command line prints with --json."""

    def paths(value, above):
        if isinstance(value, list):
            for item in value:
                yield from paths(item, f"{above}[]")
        elif isinstance(value, dict) and above.rpartition(".")[2] not in OPEN_MAPS:
            for key, item in value.items():
                yield f"{above}.{key}"
                yield from paths(item, f"{above}.{key}")

    _, out, err = command_line(*line.split(), "--json")
    assert out, err
    return sorted(set(paths(json.loads(out), "")))


if __name__ == "__main__":
    commands = re.findall(r"^  ([a-z]+)  ", command_line("--help")[1], re.MULTILINE)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        prepare(Path(scratch))
        surface = {
            "python": python_names(),
            "flags": {command: flags(command) for command in ["", *commands]},
            "json": {line: json_keys(line) for line in LINES},
        }
    json.dump(surface, sys.stdout, indent=1)
    print()
