import pytest

import tflrun
from test_models import metadata
from tests.models import Net
from tflrun.loader.metadata import TensorMetadata, attached_file, attached_files, read_metadata
from tflrun.loader.module import read_module


def described(inputs, outputs, **fields):
    net = Net()
    content = net.model(net.input((1, 4, 4, 3)), net.input((8,)))
    return read_module(metadata.with_metadata(content, inputs, outputs, **fields))


def parsed(module):
    return read_metadata(module.metadata["TFLITE_METADATA"], 2, 2)


def test_what_it_says_of_each_tensor():
    module = described(
        [metadata.picture("image", [1, 2, 3], [4]), metadata.sound("clip", 8000, 2)],
        [metadata.boxes("location", [1, 0, 3, 2]), metadata.feature("category", "l.txt")],
        files={"l.txt": b"cat"},
        name="both",
    )
    found = parsed(module)
    assert found.name == "both"
    assert [*found.inputs, *found.outputs] == [
        TensorMetadata("image", picture=True, mean=(1, 2, 3), std=(4,)),
        TensorMetadata("clip", sample_rate=8000, channels=2),
        TensorMetadata("location", box_edges=(1, 0, 3, 2)),
        TensorMetadata("category", label_file="l.txt"),
    ]
    assert attached_files(module.content) == ["l.txt"]
    assert attached_file(module.content, "l.txt") == b"cat"


@pytest.mark.parametrize(
    "inputs", [[metadata.feature("one")], [metadata.picture("x", [0], [0])] * 2]
)
def test_metadata_that_makes_no_sense_is_ignored_with_a_warning(inputs, caplog):
    assert parsed(described(inputs, [])).inputs == (TensorMetadata(),) * 2
    assert "ignoring the model's metadata" in caplog.text


def test_cut_metadata_is_ignored_with_a_warning(caplog):
    module = described([metadata.feature("a")] * 2, [])
    module.metadata = {"TFLITE_METADATA": module.metadata["TFLITE_METADATA"][:40]}
    assert parsed(module).inputs == (TensorMetadata(),) * 2
    assert "damaged" in caplog.text


def test_an_attachment_that_is_missing_or_over_the_limit():
    module = described([], [], files={"l.txt": bytes(100)})
    with pytest.raises(tflrun.ModelError, match="other"):
        attached_file(module.content, "other")
    tflrun.set_limits(attachment_bytes=99)
    try:
        with pytest.raises(tflrun.ModelError, match="TFLRUN_MAX_ATTACHMENT_BYTES"):
            attached_file(module.content, "l.txt")
    finally:
        tflrun.set_limits(attachment_bytes=None)
