"""Models inside .litertlm and .task files."""

import contextlib
import pickle
import random
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tflrun
from tests.bundling import MODEL, SENTENCEPIECE, TRANSFORMERS, WEIGHTS, litertlm, task
from tests.editing import pack, unpack
from tests.models import Net
from tflrun.bundles import open_model, open_source
from tflrun.compiler import pipeline
from tflrun.model import introspect


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def times(factor):
    net = Net()
    return net.model(net.op("MUL", net.input((2,)), np.full(2, factor, "float32")))


def factor_of(source):
    return tflrun.load(source, "reference").run(np.ones(2, "float32"))[0][0]


def saved(name, content):
    Path(name).write_bytes(content)
    return name


LANGUAGE = litertlm(
    (SENTENCEPIECE, b"words"),
    (MODEL, times(2), "embedder"),
    (MODEL, times(3), "prefill_decode"),
    (42, b"from a later version"),
    alignment=64,
)
HANDS = task({"hand_detector.tflite": times(4), "marks.tflite": times(5)}, padding=2)
GESTURES = {"hands.task": HANDS, "marks.tflite": times(6), "__MACOSX/._marks.tflite": b"?"}


def test_a_path_alone_means_the_decoder_or_the_only_model():
    assert factor_of(saved("m.litertlm", LANGUAGE)) == factor_of(LANGUAGE) == 3
    members = {"TF_LITE_EMBEDDER": times(2), "TF_LITE_PREFILL_DECODE": times(3)}
    assert factor_of(task(members, padding=4)) == 3
    assert factor_of(task({"labels.txt": b"cat", "a.tflite": times(7)})) == 7


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_by_name(compression):
    saved("12:00.task", task(GESTURES, compression))
    names = ["hands.task/hand_detector.tflite", "hand_detector", "hands.task/marks", "marks.tflite"]
    assert [factor_of(f"12:00.task:{name}") for name in names] == [4, 4, 5, 6]


def test_members_by_role():
    saved("m.litertlm", LANGUAGE)
    saved("m.task", task({"TF_LITE_EMBEDDER": times(2), "TF_LITE_PREFILL_DECODE": times(3)}))
    for name in ("m.litertlm:embedder", "m.litertlm:tf_lite_embedder", Path("m.task:embedder")):
        assert factor_of(name) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("g.task", "several models: 'hands.task/hand_detector.tflite', .* Name one: g.task:hands"),
        ("g.task:marks", "could mean any of: 'hands.task/marks.tflite', 'marks.tflite'"),
        ("g.task:feet", "no model 'feet'; it has: 'hands.task/"),
        ("g.task:", "no model ''"),
        ("m.tflite:a", "m.tflite is not a bundle"),
        ("absent.task:a", "cannot read absent.task:a"),
    ],
)
def test_a_wrong_name(name, message):
    saved("g.task", task(GESTURES))
    saved("m.tflite", times(1))
    with pytest.raises(tflrun.InputError, match=message):
        tflrun.load(name)


def test_a_member_pickles(monkeypatch):
    model = tflrun.load(saved("m.litertlm", LANGUAGE) + ":embedder", "reference")
    monkeypatch.chdir("/")
    assert pickle.loads(pickle.dumps(model)).run(np.ones(2, "float32"))[0][0] == 2


def overlapping():
    content = litertlm((MODEL, bytes(100)), (MODEL, bytes(100)), alignment=1024)
    return content.replace((2048).to_bytes(8, "little"), (1100).to_bytes(8, "little"))


DAMAGED = {
    "truncated: it has 20 bytes, and needs 32": LANGUAGE[:20],
    "truncated: it has 100 bytes": LANGUAGE[:100],
    f"truncated: .* needs {len(LANGUAGE):,}": LANGUAGE[:-1],
    "list of sections cannot be read": LANGUAGE[:32] + b"\xff" * 4 + LANGUAGE[36:],
    "version 2.0.0": litertlm((MODEL, times(1)), version=(2, 0, 0)),
    "sections overlap": overlapping(),
    "no model, only: 'tokenizer'": litertlm((SENTENCEPIECE, b"words")),
    "lacks the identifier": litertlm((MODEL, bytes(64))),
    "truncated or damaged ZIP": HANDS[:-30],
    "does not match its checksum": task({"a.tflite": times(3)}).replace(b"\0\0@@", b"\0\0A@"),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(message):
    with pytest.raises(tflrun.ModelError, match=message):
        tflrun.load(DAMAGED[message])


def test_unpacking_is_limited():
    tflrun.set_limits(input_bytes=1000)
    try:
        with pytest.raises(tflrun.ModelError, match="unpacks to 2,000 bytes"):
            tflrun.load(task({"a.tflite": bytes(2000)}, zipfile.ZIP_DEFLATED))
    finally:
        tflrun.set_limits(input_bytes=None)


@pytest.mark.parametrize("content", [LANGUAGE, task(GESTURES)], ids=["litertlm", "task"])
def test_changed_bytes_give_members_or_an_error(content):
    draw, opened = random.Random(0), 0
    for _ in range(500):
        mutant = bytearray(content)
        for _ in range(3):
            mutant[draw.randrange(-400, 400)] = draw.choice([0, 1, 255, draw.randrange(256)])
        with contextlib.suppress(tflrun.Error):
            bundle = open_source(mutant)[1]
            for model in bundle.models if bundle else ():
                assert len(bundle.open(model).flatbuffer) == len(model.span)
                opened += 1
    assert opened > 100


def layer_and_weights(weights, external):
    """A product whose weights come after the FlatBuffer, or are in another file."""
    net = Net()
    x = net.input((1, weights.shape[1]))
    model = unpack(
        net.model(net.op("FULLY_CONNECTED", x, weights[:1], None, out=(1, len(weights))))
    )
    tensor = model.subgraphs[0].tensors[model.subgraphs[0].operators[0].inputs[1]]
    tensor.shape, buffer = weights.shape, model.buffers[tensor.buffer]
    buffer.data = None
    if not external:
        buffer.offset, buffer.size = 4096, weights.nbytes
        return [(MODEL, pack(model).ljust(4096, b"\0") + weights.tobytes(), "prefill_decode")]
    tensor.buffer, tensor.externalBuffer = 0, 1
    model.externalBufferGroups = [schema.ExternalBufferGroupT("tflite_weights")]
    model.externalBuffers = [schema.ExternalBufferT(id=1, offset=0, length=weights.nbytes)]
    return [(MODEL, pack(model), "prefill_decode"), (WEIGHTS, weights.tobytes(), "prefill_decode")]


@pytest.mark.parametrize("order", ["after the flatbuffer", "later section", "earlier section"])
def test_a_large_bundle_is_mapped_and_starts_warm(rng, order):
    weights = rng.integers(-8, 8, (1024, 1024)).astype("float32")
    sections = layer_and_weights(weights, external="section" in order)
    sections = sections[::-1] if order == "earlier section" else sections
    saved("m.litertlm", litertlm((MODEL, times(2), "embedder"), *sections))
    time.sleep(0.06)  # so that the file is known by its inode, as both of its models then are
    x, passes = rng.integers(-8, 8, (1, 1024)).astype("float32"), []
    for _ in ("cold", "warm"):
        passes.clear()
        with pipeline.observing(lambda step, ir: passes.append(step.name)):
            model = tflrun.load("m.litertlm", "cpu")
            np.testing.assert_array_equal(model.run(x)[0], x @ weights.T)
    assert passes == []
    inspector = introspect(model)
    assert inspector.file.offset_of(inspector.graph.nodes[0].input(1).data) is not None
    assert tflrun.load("m.litertlm:embedder", "cpu").run(np.ones(2, "float32"))[0][0] == 2


def test_weights_that_the_bundle_lacks():
    model, _ = layer_and_weights(np.ones((2, 2), "float32"), external=True)
    saved("tflite_weights", bytes(16))
    with pytest.raises(tflrun.ModelError, match="a bundle with those weights"):
        tflrun.load(saved("m.litertlm", litertlm(model)))


def test_the_exporters_own_bundle():
    path = TRANSFORMERS / "bundles/llama_int8.litertlm"
    members = [(member.name, member.span.start) for member in open_source(path)[1].members]
    names = ["metadata", "executor_metadata", "tokenizer", "prefill_decode"]
    assert members == list(zip(names, range(16384, 65537, 16384), strict=True))
    assert open_model(path).content == path.read_bytes()[65536:]
