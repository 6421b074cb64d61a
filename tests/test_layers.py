"""Imports run one way, and each heavy library has one owner."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tflrun

PACKAGE = Path(tflrun.__file__).parent
LAYERS = """classes errors log limits cores atomic forking process_settings plugins ir cache records
    model_file ops loader bundles backends compiler runtime model compat compiled_model interpreter
    io postprocess processing streaming text devtools cli""".split()
OWNERS = {
    "pyopencl": "backends/acl_cl/",
    "llvmlite": "backends/cpu/",
    "logging": "log.py",
    "typer": "cli/",
    "rich": "cli/",
    "av": ("io/decode/videos.py", "io/write/videos.py"),
    "pycocotools": "devtools/evaluation/detection.py",
    "soundfile": "io/decode/sounds.py",
    "flatbuffers": "loader/",
    "tflite": "loader/",
    **dict.fromkeys(("google.protobuf", "jinja2", "sentencepiece", "tokenizers"), "text/"),
    "tflrun.backends.acl_cl": ("backends/acl_cl/", "compiler/", "runtime/", "devtools/", "cli/"),
    "tflrun.backends.cpu": (
        *("backends/cpu/", "compiler/", "runtime/", "devtools/", "cli/"),
        "backends/acl_cl/runtime/host_copies.py",  # it borrows the pool's threads
        "io/fit/resizing.py",
    ),
    "test_models": (),
    "tensorflow": (),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def edges():
    files = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    return [
        (path.relative_to(PACKAGE).as_posix(), name) for path in files for name in imports(path)
    ]


def test_imports_run_one_way(edges):
    def layer(name):  # the package itself sits on `interpreter`, and `__main__` on everything
        return LAYERS.index(
            {"__main__": "cli"}.get(name, name if name in LAYERS else "interpreter")
        )

    upward = [
        (file, name)
        for file, name in edges
        if name.split(".")[0] == "tflrun"
        and layer(f"{name}.".split(".")[1]) > layer(file.split("/")[0].removesuffix(".py"))
    ]
    assert upward == []


def test_decoders_know_nothing_of_models_and_fitting_never_calls_back(edges):
    def reached(folder):
        return {
            ".".join(n.split(".")[1:3]) for f, n in edges if f.startswith(folder) and "tflrun" in n
        }

    assert {
        name for name in reached("io/decode/") if name.startswith(("io.", "runtime", "model"))
    } == {"io.decode"}
    assert not reached("io/fit/") & {"io.inputs", "io.samples", "io.binding", "model.Model"}


def test_every_part_is_a_layer():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts - {"__init__", "__main__"} == set(LAYERS)


@pytest.mark.parametrize("library", OWNERS)
def test_only_its_owner_imports_a_library(edges, library):
    users = {file for file, name in edges if f"{name}.".startswith(f"{library}.")}
    assert [file for file in users if not file.startswith(OWNERS[library])] == []


def test_importing_the_package_loads_nothing_heavy():
    heavy = "pyopencl llvmlite typer rich PIL ai_edge_litert tflrun.interpreter".split()
    script = f"import sys, tflrun; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_only_the_runtime_and_the_model_reach_the_executor():
    reaching = [
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if "._executor" in path.read_text() or "._session" in path.read_text()
    ]
    assert [file for file in reaching if not file.startswith(("runtime/", "model.py"))] == []
