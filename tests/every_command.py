"""Runs every command as a user would, with files and with pipes: `python -m tests.every_command`.

It needs neither pytest nor LiteRT, so that it runs on any system that tflrun itself does. Words
after it select the checks whose names contain them.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
from PIL import Image

from tests.clips import read_clip, write_clip
from tflrun.cli.command import command_names

MODELS = Path(__file__).parents[1] / "test_models"
DEMO = MODELS / "demo"
TFLRUN = [sys.executable, "-m", "tflrun"]
SAMPLES = np.random.default_rng(0).random((3000, 8, 8, 1), "float32")
used = set()


def tflrun(line, given=b"", status=0):
    """Return what a command prints to a pipe. `given` is piped to it, or is its open input file."""
    words = line.split()
    used.add(words[0] if words[0] in command_names() else "run")
    source = {"input": given} if isinstance(given, bytes) else {"stdin": given}
    ended = subprocess.run([*TFLRUN, *words], capture_output=True, **source)
    assert ended.returncode == status, (line, ended.returncode, ended.stderr.decode())
    return ended.stdout.decode()


def report(line, given=b""):
    return json.loads(tflrun(f"{line} --json", given))


def check_run_with_files():
    assert "seven" in tflrun("m.tflite --input séven.png --top 1 --output y.npz")
    tflrun("m.tflite --input séven.png --backend reference --expect y.npz")


def check_run_with_pipes():
    for name in ("séven.png", "x.npy", "x.npz", "x.bin"):
        expected = report(f"m.tflite --input {name}")["outputs"]
        assert report("m.tflite --input -", Path(name).read_bytes())["outputs"] == expected, name


def check_stream_from_a_pipe():
    tflrun("m.tflite --stream --input many.npy --output file.npy")
    for content in (Path("many.npy").read_bytes(), SAMPLES.tobytes()):
        tflrun("m.tflite --stream --input - --output pipe.npy", content)
        np.testing.assert_allclose(np.load("pipe.npy"), np.load("file.npy"), atol=1e-6)


def check_stream_over_its_own_input():
    shutil.copy("many.npy", "same.npy")
    tflrun("m.tflite --stream --input same.npy --output same.npy")
    assert np.load("same.npy").size == len(SAMPLES) * 10


def check_stream_into_a_closed_pipe():
    words = [*TFLRUN, *"m.tflite --stream --input many.npy --output -".split()]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(words, **pipes) as process:
        assert json.loads(process.stdout.readline())["sample"] == 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def check_stream_from_a_folder():
    os.mkdir("数字")
    for number in range(40):
        shutil.copy("séven.png", f"数字/{number}.png")
    lines = tflrun("m.tflite --stream --input 数字 --top 1").splitlines()
    assert [("数字" in line, "seven" in line) for line in lines] == [(True, True)] * 40
    tflrun("m.tflite --stream --input 数字/*.png --top 1 --output classes.csv")
    assert Path("classes.csv").read_text("utf-8").count("seven") == 40


def check_stream_from_a_video():
    with Image.open("séven.png") as picture:
        write_clip("in.mp4", [np.array(picture.convert("RGB").resize((64, 64)))] * 5)
    lines = tflrun("m.tflite --stream --input - --top 1", Path("in.mp4").read_bytes())
    assert lines.count("seven") == 5
    # Any output that has a picture's shape is drawn as a mask.
    shutil.copy(MODELS / "faults/depthwise_rgb_gelu_f32/model.tflite", "mask.tflite")
    tflrun("mask.tflite --stream --input in.mp4 --std 255 --draw out.mp4")
    assert len(read_clip("out.mp4")[0]) == 5


def check_generate():
    for name in ("gemma_float", "llama_int8"):  # with a Jinja template, and with role templates
        shutil.copy(MODELS / f"transformers/bundles/{name}.litertlm", "m.litertlm")
        line = "generate m.litertlm --max-tokens 4 --temperature 0"
        typed = report(f"{line} --prompt é日本")
        piped = report(f"{line} --prompt -", "é日本\r\n".encode())
        (turn,) = report(line, "é日本\r\n".encode())["turns"]
        assert typed["prompt_tokens"] == piped["prompt_tokens"] == turn["prompt_tokens"]
        assert typed["tokens"] == report(f"{line} --prompt é日本 --backend reference")["tokens"]


def check_help():
    assert "--stream" in tflrun("run --help")
    tflrun("run --no-such-option", status=2)
    tflrun("run", status=2)


def check_inspect():
    assert "CONV_2D" in tflrun("inspect m.tflite")
    assert tflrun("inspect m.tflite --dot -").startswith("digraph")
    tflrun("inspect m.tflite --backend cpu --source source")
    assert os.listdir("source")


def check_bench():
    assert report("bench m.tflite --runs 3 --trace trace.json")["runs"] == 3
    assert json.loads(Path("trace.json").read_text())


def check_compare():
    tflrun("compare m.tflite --backend cpu --input -", Path("x.npy").read_bytes())
    tflrun("compare m.tflite m.tflite --input x.npy")


def check_eval():
    os.makedirs("données/seven")
    shutil.copy("séven.png", "données/seven")
    tflrun("eval m.tflite --data données --min-accuracy 1 --output predictions.csv")
    assert "séven.png" in Path("predictions.csv").read_text("utf-8")


def check_record_and_test():
    tflrun("record m.tflite --input - --to cases/seven", Path("séven.png").read_bytes())
    assert report("test cases --backend cpu --junit report.xml")["passed"] == 1
    assert "seven" in Path("report.xml").read_text()


def check_listings_and_tune():
    assert "CONV_2D" in tflrun("ops")
    devices = report("devices")
    assert devices["cpu"]
    tflrun("tune m.tflite --rounds 2", status=0 if devices["acl_cl"] else 4)


def main(wanted):
    shutil.copy(DEMO / "digits.tflite", "m.tflite")
    shutil.copy(DEMO / "seven.png", "séven.png")
    np.save("x.npy", SAMPLES[:1])
    np.savez("x.npz", SAMPLES[:1])
    SAMPLES[:1].tofile("x.bin")
    np.save("many.npy", SAMPLES)
    failed = False
    for name, check in list(globals().items()):
        if name.startswith("check_") and all(word in name for word in wanted):
            try:
                check()
                print("passed", name, flush=True)
            except Exception:
                failed = True
                print("FAILED", name, traceback.format_exc(), flush=True)
    if not wanted and (missed := set(command_names()) - used):
        sys.exit(f"no check runs {', '.join(sorted(missed))}")
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        start = os.getcwd()
        os.chdir(folder)
        try:
            sys.exit(main(sys.argv[1:]))
        finally:
            os.chdir(start)  # Windows cannot remove the current folder
