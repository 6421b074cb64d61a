"""What only a real process shows: terminals, pipes, signals and imports."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

import tflrun
from tests.models import Net
from tflrun.cli import terminal, waiting


@pytest.fixture
def start(workspace):
    def start(line, python=(), **options):
        root = str(Path(tflrun.__file__).parents[1])
        variables = {"BACKENDS": "reference", "PYTHONPATH": root, **options.pop("env", {})}
        command = [sys.executable, *python, "-m", "tflrun", *line.split()]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        return subprocess.Popen(command, env=os.environ | variables, **streams | options)

    return start


@pytest.fixture
def on_terminal(monkeypatch):
    """Makes both streams one terminal, and gives it."""

    def attach(columns=100):
        screen = io.StringIO()
        screen.isatty = lambda: True
        for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys, "stdout", screen)
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    return attach


def test_an_array_from_a_pipe_runs_with_no_heavy_import(start):
    process = start("digits.tflite --input - --top 1", python=["-X", "importtime"])
    out, err = process.communicate(Path("seven.npy").read_bytes())
    assert out.split()[-1] == b"seven"
    imported = {line.split("|")[-1].strip() for line in err.decode().splitlines()}
    assert not imported & {"typer", "rich", "PIL", "distributed", "pyopencl", "tflrun.cli.stream"}


PLUGIN = "log = open('log.txt', 'w'); log.write('kept'); import sys; sys.log = log"


@pytest.mark.parametrize(
    ("before", "options", "quick"),
    [
        ("", "", True),
        ("", "--plugin plugin.py", False),
        ("threading.Thread(target=threading.main_thread().join).start()", "", False),
    ],
)
def test_the_executable_skips_teardown_only_where_nothing_is_lost(
    before, options, quick, workspace
):
    Path("plugin.py").write_text(PLUGIN)
    np.save("wrong.npy", np.zeros((1, 10), "float32"))
    program = f"""import atexit, sys, threading
from tflrun.cli import script
atexit.register(print, "exit handler")
{before}
status = script()
print("returned")
sys.exit(status)"""
    line = f"digits.tflite -i seven.npy -b reference -o y.npy --expect wrong.npy {options}"
    variables = {"PYTHONPATH": str(Path(tflrun.__file__).parents[1]), "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", program, *line.split()]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, "")
    assert ended.stdout.endswith("exit handler\n")
    assert ("returned" not in ended.stdout) == quick
    assert np.load("y.npy").argmax() == 7
    assert not options or Path("log.txt").read_text() == "kept"


def test_a_live_pipe_gets_each_answer_at_once_and_ctrl_c_ends_it(start, backend):
    with start(f"digits.tflite -i - --stream -o - -b {backend}") as process:
        for number in range(3):
            process.stdin.write(np.load("seven.npy").tobytes())
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["sample"] == number
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert process.stderr.read() == b""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_busy_stream_that_is_stopped_leaves_a_whole_file(ending, start, opencl):
    net = Net()
    Path("m.tflite").write_bytes(net.model(net.op("NEG", net.input((1 << 12,)))))
    samples = np.arange(1 << 22, dtype="float32").reshape(-1, 1 << 12)
    np.save("y.npy", -samples[:1])
    before = sorted(os.listdir())
    with start("m.tflite -i - --stream -o y.npy -b acl_cl") as process:
        process.stdin.write(samples.tobytes())  # which returns once nearly all is read
        process.send_signal(ending)
        assert process.wait(30) == (130 if ending == signal.SIGINT else -ending)
    kept = np.load("y.npy")
    assert len(kept) > 900 if ending == signal.SIGINT else len(kept) == 1
    assert (kept == -samples[: len(kept)]).all()
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("line", ["ops", "digits.tflite -i seven.npy --stream"])
def test_a_closed_pipe_ends_it_quietly(line, start):
    with start(line) as process:
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("insp", "inspect"), ("digits.tflite --lay", "--layout"), ("bench m --backend ac", "acl_cl")],
)
def test_completion(typed, offered, shell, monkeypatch):
    monkeypatch.setenv("_TFLRUN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"tflrun {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert shell("").rows == [offered]


def test_colour_is_for_terminals_without_no_color(shell, on_terminal, monkeypatch):
    line = "digits.tflite -i seven.png"
    assert "\x1b" not in shell(line).out
    screen = on_terminal()
    shell(line)
    assert "\x1b[1mscores" in screen.getvalue()
    screen = on_terminal()
    monkeypatch.setenv("NO_COLOR", "1")
    shell(line)
    assert "seven" in screen.getvalue()
    assert "\x1b" not in screen.getvalue()


@pytest.mark.parametrize("columns", [30, 60])
def test_a_table_fits_a_narrow_terminal_and_loses_nothing(columns, on_terminal):
    screen = on_terminal(columns)
    row = ("12345.678", "FULLY_CONNECTED", "[1, 112, 112, 32]", "many words " * 9)
    terminal.table([row], right=[0])
    lines = screen.getvalue().splitlines()
    assert max(map(len, lines)) <= columns
    assert sorted("".join("".join(lines).split())) == sorted("".join("".join(row).split()))
    assert "12345.678" in lines[0]


def test_slow_work_shows_a_spinner_that_reads_no_markup(on_terminal, monkeypatch):
    screen = on_terminal()
    with waiting.working("quick"):
        pass
    assert screen.getvalue() == ""
    monkeypatch.setattr(waiting, "_DELAY", 0)
    with waiting.working("Loading [bold]m"):
        while "Loading" not in screen.getvalue():
            os.sched_yield()
    assert "Loading [bold]m" in screen.getvalue()


def test_a_stream_to_a_file_shows_a_bar(shell, on_terminal):
    screen = on_terminal()
    shell("digits.tflite -i seven.npy --stream -o y.npy")
    assert "1/1" in screen.getvalue()
