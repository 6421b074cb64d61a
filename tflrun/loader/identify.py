"""Says what a file is when it is not a .tflite model, and what to do about it."""

import io
import re

from tflrun.errors import ModelError

_IDENTIFIER = b"TFL3"
_KERAS = "a Keras model. Convert it with tf.lite.TFLiteConverter.from_keras_model"
_PYTORCH = "a PyTorch model. Convert it with litert-torch"
_BY_FIRST_BYTES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the model itself with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)": (
        "an HTML or XML page. Download the raw file, not the page about it"
    ),
    rb'(?s).{4}\0{4}\{"': "a safetensors file. Convert its checkpoint with litert-torch",
    rb"\x89HDF\r\n": _KERAS,
    rb"\x08\x01\x12": "a TensorFlow SavedModel. Convert it with tf.lite.TFLiteConverter",
    rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model. Convert it with onnx2tf",
    rb"GGUF": "a GGUF model, for llama.cpp. Convert its original checkpoint with litert-torch",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    rb"\x93NUMPY": "a NumPy array. The model comes first, and arrays after --input",
}
_ZIP = rb"\0*PK\x03\x04"  # MediaPipe pads the start, to align the models inside


def check_identity(content: memoryview) -> None:
    if content[4:8] != _IDENTIFIER:
        raise ModelError(_diagnosis(content))


def _diagnosis(content: memoryview) -> str:
    start = bytes(content[:512])
    if not start:
        return "the file is empty"
    kind = next((kind for magic, kind in _BY_FIRST_BYTES.items() if re.match(magic, start)), None)
    if re.match(_ZIP, start):
        kind = _archive_kind(content)
    if kind:
        return f"not a .tflite file: it is {kind}"
    if len(start) < 8:
        return f"the file is truncated: it has only {len(start)} bytes"
    return f"not a .tflite file: it lacks the identifier {_IDENTIFIER.decode()}"


def _archive_kind(content: memoryview) -> str:
    import zipfile  # late, since only a failure needs it

    try:
        names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "a damaged ZIP archive"
    if "config.json" in names and any(name.startswith("model.weights") for name in names):
        return _KERAS
    if any(name.endswith("data.pkl") for name in names):
        return _PYTORCH
    return "a ZIP archive with no .tflite model in it"
