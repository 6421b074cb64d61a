"""A file that is not a model is named for what it is."""

import gzip
import io
import zipfile

import pytest

import tflrun
from tests import programs


def archive(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        for name in names:
            file.writestr(name, b"content")
    return content.getvalue()


FILES = {
    "is empty": b"",
    "only 5 bytes": programs.running_total()[:5],
    "truncated or damaged": programs.running_total()[:300],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML": b"\n\n<!DOCTYPE html>\n<html>",
    "ONNX": b"\x08\x07\x12\x07pytorch\x1a\x032.1",
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "safetensors": b'\x08\x07\x12\0\0\0\0\0{"__metadata__":',
    "Keras model": b"\x89HDF\r\n\x1a\n\0\0",
    "from_keras_model": archive("metadata.json", "config.json", "model.weights.h5"),
    "PyTorch": archive("net/data.pkl"),
    "no .tflite model": archive("notes.txt"),
    "damaged ZIP": archive("a.tflite")[:20],
    "gzip": gzip.compress(programs.running_total()),
    "lacks the identifier": bytes(64),
}


@pytest.mark.parametrize("message", FILES)
def test_each_kind_is_told_apart(tmp_path, message):
    (tmp_path / "m.tflite").write_bytes(FILES[message])
    with pytest.raises(tflrun.ModelError, match=message):
        tflrun.load(tmp_path / "m.tflite")


@pytest.mark.parametrize("name", ["absent.tflite", ".", "a\0b"])
def test_an_unreadable_path_is_the_callers_fault(tmp_path, name):
    with pytest.raises(tflrun.InputError, match="cannot read"):
        tflrun.load(tmp_path / name)


def test_a_small_file_may_be_rewritten_while_its_model_lives(tmp_path):
    (tmp_path / "m.tflite").write_bytes(programs.running_total())
    model = tflrun.load(tmp_path / "m.tflite", backend="reference")
    (tmp_path / "m.tflite").write_bytes(b"")
    assert model.run([1, 1])[0].tolist() == [11, 21]
