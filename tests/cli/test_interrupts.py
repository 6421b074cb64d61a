"""Ctrl-C ends the command quietly, whenever it comes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tflrun

CASES = Path(__file__).parents[2] / "test_models" / "cases"
ENTRIES = {
    "module": ["-m", "tflrun"],
    "script": ["-c", "import sys; from tflrun.cli import script; sys.exit(script())"],
}
RUN = "digits.tflite -i seven.png -b cpu"


@pytest.fixture
def interrupted(workspace):
    """Runs a command line after a start-up hook, which calls `press()` at the moment under test."""

    def run(hook, line=RUN, entry="script"):
        Path("sitecustomize.py").write_text(
            "import atexit, os, signal, sys, time\n"
            "def press(): os.killpg(0, signal.SIGINT); time.sleep(1)\n"
            "def on_import(name, action):\n"
            "    sys.addaudithook(lambda e, args: e == 'import' and args[0] == name and action())\n"
            + textwrap.dedent(hook)
        )
        path = os.pathsep.join([str(workspace), str(Path(tflrun.__file__).parents[1])])
        ended = subprocess.run(
            [sys.executable, *ENTRIES[entry], *line.split()],
            env=os.environ | {"PYTHONPATH": path, "TFLRUN_CACHE_DIR": str(workspace / "cache")},
            start_new_session=True,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return ended.returncode, ended.stderr

    return run


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("module", ["numpy", "datetime", "tflrun.ir", "llvmlite"])
def test_during_an_import(interrupted, module, entry):
    assert interrupted(f"on_import({module!r}, press)", entry=entry) == (130, "")


def test_while_help_loads(interrupted):
    assert interrupted("on_import('typer', press)", "--help") == (130, "")


def test_in_a_finalizer(interrupted):
    hook = """
    class Garbage:
        def __del__(self): press()
    sys.addaudithook(lambda e, args: e == "open" and "seven.png" in str(args[0]) and Garbage())
    """
    assert interrupted(hook) == (130, "")


def test_during_shutdown(interrupted):
    assert interrupted("atexit.register(press)", "--version") == (130, "")


def test_while_a_test_worker_imports(interrupted):
    # The parent is slow to react, so that the worker has time to print a traceback.
    hook = """
    if "--multiprocessing-fork" in sys.argv: on_import("numpy", press)
    else: sys.addaudithook(lambda e, args: e == "os.kill" and time.sleep(1))
    """
    assert interrupted(hook, f"test {CASES / 'abs'} -b reference -j 1") == (130, "")


def test_a_background_job_still_ignores_it(interrupted):
    hook = "signal.signal(signal.SIGINT, signal.SIG_IGN); on_import('numpy', press)"
    assert interrupted(hook, "--version") == (0, "")
