"""Compares the code that two versions of tflrun generate, to prove that a refactoring changes none.

    python -m tests.codegen_diff HEAD~3 test_models/cases            # against the working tree
    python -m tests.codegen_diff v1..v2 CASES MODEL.tflite --backend acl_cl --keep /tmp/code

Each model runs once with an empty cache. Its source is caught where tflrun hands it to llvmlite or
pyopencl, so any two commits can be compared. Functions count as equal whatever their order and
numbering. The status is 1 if any model's code differs.
"""

import argparse
import difflib
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commits", help="OLD, or OLD..NEW")
    parser.add_argument("paths", type=Path, nargs="+", help="models, or folders that hold some")
    parser.add_argument("--backend", default="cpu", choices=["cpu", "acl_cl"])
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the code")
    args = parser.parse_args()
    models = [m.resolve() for path in args.paths for m in sorted(path.rglob("*.tflite")) or [path]]
    with tempfile.TemporaryDirectory() as scratch:
        out = (args.keep or Path(scratch)).resolve()
        old, _, new = args.commits.partition("..")
        workers = [
            start_recording(commit, Path(scratch, side), out / f"{side}-code", args.backend, models)
            for side, commit in (("old", old), ("new", new))
        ]
        if sum(worker.wait() != 0 for worker in workers):
            sys.exit("a recording failed")
        changed = sum(report(model, out, number) for number, model in enumerate(models))
    print(f"{changed} of {len(models)} models have other code on {args.backend}")
    return bool(changed)


def start_recording(commit, scratch, out, backend, models):
    scratch.mkdir()
    out.mkdir(parents=True, exist_ok=True)
    if commit:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
    tree = scratch if commit else ROOT
    command = [sys.executable, __file__, "--record", backend, out, scratch, *models]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)})


def report(model, out, number):
    old, new = ((out / f"{side}-code/{number}.txt").read_text() for side in ("old", "new"))
    if old != new:
        lines = difflib.unified_diff(old.splitlines(), new.splitlines(), "old", "new", lineterm="")
        print(model, *(line[:160] for _, line in zip(range(12), lines, strict=False)), sep="\n  ")
    return old != new


def record(backend, out, scratch, *models):
    """Runs in the version under test, and uses only its public API."""
    import logging

    import numpy as np

    import tflrun

    logging.disable()
    functions = catch_sources(backend)
    for number, path in enumerate(models):
        os.environ["TFLRUN_CACHE_DIR"] = f"{scratch}/cache/{number}"
        functions.clear()
        try:
            model = tflrun.load(path, backend, threads=1)
            inputs = [np.ones(port.shape, port.dtype) for port in model.inputs]
            if (given := Path(path).with_name("inputs.npz")).exists():
                with np.load(given) as archive:
                    stepped = '"steps"' in given.with_name("case.json").read_text()
                    inputs = [archive[str(i)] for i in range(len(inputs))]
                    inputs = [x[0, ...] if stepped else x for x in inputs]
            model.run(*inputs)
        except tflrun.Error as error:
            functions.add(type(error).__name__)
        Path(out, f"{number}.txt").write_text("\n".join(sorted(functions)))


def catch_sources(backend):
    """Returns the set to which the functions of every later compilation are added."""
    found = set()
    if backend == "cpu":
        try:
            owner = importlib.import_module("tflrun.backends.cpu.llvm.c_api").Compiler
            name, place = "compile", 1
        except ImportError:  # a version that compiles through llvmlite's public API
            owner, name, place = importlib.import_module("llvmlite.binding"), "parse_assembly", 0
        compile_source = getattr(owner, name)

        def caught_compile(*args):
            found.update(llvm_bodies(args[place]))
            return compile_source(*args)

        setattr(owner, name, caught_compile)
    else:
        import pyopencl

        build = pyopencl.Program.build

        def caught_build(program, *args):
            source = program.get_info(pyopencl.program_info.SOURCE)
            found.add(re.sub(r"\s*(//.*|/\*(?s:.*?)\*/)", "", source))
            return build(program, *args)

        pyopencl.Program.build = caught_build
    return found


def llvm_bodies(module):
    if "@serve(" in module:  # the thread pool, which is compiled once in a process
        return []
    return re.findall(r"^define [^\n]*\n(.*?)^}", module, re.MULTILINE | re.DOTALL)


if __name__ == "__main__":
    sys.exit(record(*sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main())
