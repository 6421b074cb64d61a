"""An unsupported operator stops only the signatures that need it."""

import numpy as np
import pytest

import tflrun
from tests import programs
from tests.models import Net, constant, tensor

X = np.float32([1, -2])


def trainable(first, nested=False):
    """`infer` multiplies by a variable. `train` needs a Flex operator, in a loop if `nested`."""
    infer, train, start = Net(), Net(), programs.initializer(w=[2, 3])
    for net in (infer, train):
        net.op("CALL_ONCE", out=[], init_subgraph_index=start)
    x, target = infer.input((2,)), train.input((2,))
    y = infer.op("MUL", x, programs.read(infer, "w", (2,)))

    def step(net, _, value):
        return [net.op("FlexReluGrad", value, value)]

    if nested:
        (w,) = programs.counted_loop(train, constant(0), constant(2), [target], step)
    else:
        (w,) = step(train, None, target)
    programs.assign(train, "w", w)
    signatures = {
        "infer": infer.signature({"x": x}, {"y": y}),
        "train": train.signature({"x": target}, {"w": w}),
    }
    net, output = (infer, y) if first == "infer" else (train, w)
    return net.model(output, signatures=signatures)


@pytest.mark.parametrize("nested", [False, True])
def test_only_the_signature_that_needs_it_is_refused(backend, nested):
    content = trainable("infer", nested)
    model = tflrun.load(content, backend, strict=True)
    for ask in (model.signature, lambda name: tflrun.load(content, backend, signature=name)):
        with pytest.raises(tflrun.ModelError, match=r"(?s)FlexReluGrad.*can run: 'infer'"):
            ask("train")
    assert model.run(X)[0].tolist() == [2, -6]


def test_a_first_subgraph_that_cannot_run_names_the_signatures_that_can(backend):
    with pytest.raises(tflrun.ModelError, match=r"(?s)FlexReluGrad.*can run: 'infer'"):
        tflrun.load(trainable("train"), backend)
    model = tflrun.load(trainable("train"), backend, signature="infer")
    assert model.run(X)[0].tolist() == [2, -6]


@pytest.mark.parametrize("first", ["infer", "train"])
def test_the_interpreter_runs_the_other_signatures(first):
    interpreter = tflrun.Interpreter(model_content=trainable(first))
    assert list(interpreter.get_signature_list()) == ["infer", "train"]
    assert interpreter.get_signature_runner("infer")(x=X)["y"].tolist() == [2, -6]
    with pytest.raises(ValueError, match="FlexReluGrad"):
        interpreter.get_signature_runner("train")(x=X)
    if first == "train":
        with pytest.raises(RuntimeError, match="FlexReluGrad"):
            interpreter.allocate_tensors()


def test_an_unsupported_type_in_another_signature():
    good, bad = Net(), Net()
    x, items = good.input((2,)), bad.input((), "int32", storage="VARIANT")
    y, count = good.op("NEG", x), bad.op("RANK", items, out=tensor((), "int32"))
    signatures = {
        "good": good.signature({"x": x}, {"y": y}),
        "bad": bad.signature({"items": items}, {"count": count}),
    }
    model = tflrun.load(good.model(y, signatures=signatures))
    assert model.run(X)[0].tolist() == [-1, 2]
    with pytest.raises(tflrun.ModelError, match="VARIANT"):
        model.signature("bad")
