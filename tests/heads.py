"""Small detectors, which take a picture and return constants."""

import io
import json
import zipfile

import numpy as np

from tests.models import Net, constant

SIDE = 64
CELLS = 8 * 8 + 4 * 4 + 2 * 2


def returning(*outputs, **fields):
    net = Net()
    net.input((1, SIDE, SIDE, 3), name="image")
    return net.model(*(net.op("RESHAPE", constant(out, **fields), out.shape) for out in outputs))


def yolov8(boxes):
    """A head of two classes. A box is its centre, its size, its class and its score."""
    head = np.zeros((1, 6, CELLS), "float32")
    for column, (*box, index, score) in zip(head[0].T, boxes, strict=False):
        column[:4], column[4 + index] = box, score
    return head


def exported(model, task, names=("cat", "dog"), **fields):
    """Attach what Ultralytics does."""
    content, about = io.BytesIO(model), {"task": task, "names": dict(enumerate(names)), **fields}
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("metadata.json", json.dumps(about))
    return content.getvalue()
