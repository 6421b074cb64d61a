"""Each script runs on LiteRT's Interpreter and on ours, and must see the same."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import tflrun
from tests import programs
from tests.models import Net, constant, tensor
from tflrun.interpreter import InterpreterWithCustomOps, load_delegate

X = np.array([[1, -2]], "float32")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours == theirs


def attempt(call, interpreter):
    try:
        return call(interpreter)
    except (ValueError, RuntimeError) as error:
        assert isinstance(error, tflrun.Error) == isinstance(interpreter, tflrun.Interpreter)
        return ValueError if isinstance(error, ValueError) else RuntimeError


def compare(model, *calls, **options):
    options["experimental_op_resolver_type"] = litert.OpResolverType.BUILTIN_REF
    theirs = litert.Interpreter(model_content=model, **options)
    ours = tflrun.Interpreter(model_content=model, **options)
    for call in calls:
        assert_same(attempt(call, ours), attempt(call, theirs))


def doubling(free_axes=(0,)):
    """Tensors: 0 is the input, 1 a constant, 2 the product and 3 the output."""
    net = Net()
    x = net.input((1, 2), name="x", free_axes=free_axes)
    product = net.op("MUL", x, 2.0, out=tensor((1, 2), free_axes=free_axes))
    return net.model(net.op("NEG", product, out=tensor((1, 2), free_axes=free_axes)))


def allocate(interpreter):
    return interpreter.allocate_tensors()


def invoke(interpreter):
    return interpreter.invoke()


def ports(interpreter):
    return interpreter.get_input_details(), interpreter.get_output_details()


def output(interpreter):
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def test_the_usual_script():
    compare(
        doubling(),
        ports,
        allocate,
        lambda it: it.set_tensor(0, X),
        invoke,
        output,
        lambda it: it.get_tensor(0),
        lambda it: it.get_tensor(1),
        lambda it: it.get_tensor_details(),
        lambda it: it.get_signature_list(),
        lambda it: it.num_subgraphs(),
    )


def test_misuse_raises_what_litert_raises():
    compare(
        doubling(),
        invoke,
        lambda it: it.set_tensor(0, X),
        lambda it: it.tensor(0)(),
        allocate,
        lambda it: it.set_tensor(0, X.astype("float64")),
        lambda it: it.set_tensor(0, X[0]),
        lambda it: it.set_tensor(0, np.ones((2, 2), "float32")),
        lambda it: it.set_tensor(9, X),
        lambda it: it.get_tensor(9),
        lambda it: it.get_tensor_details(1),
        lambda it: it.get_signature_runner(),
        lambda it: it.get_signature_runner("absent"),
        lambda it: it.resize_tensor_input(0, [1, 3], strict=True),
        lambda it: it.resize_tensor_input(0, [2], strict=True),
    )


@pytest.mark.parametrize("free_axes", [(0,), ()])
def test_resizing(free_axes):
    compare(
        doubling(free_axes),
        allocate,
        lambda it: it.resize_tensor_input(0, [3, 2]),
        ports,
        invoke,
        allocate,
        ports,
        lambda it: it.set_tensor(0, X.repeat(3, axis=0)),
        invoke,
        output,
    )


def test_a_size_that_the_model_cannot_take_fails_at_allocation():
    net = Net()
    model = net.model(net.op("RESHAPE", net.input((1, 2)), [2], out=(2,)))
    compare(model, lambda it: it.resize_tensor_input(0, [3, 2]), allocate, invoke)


def test_tensor_gives_the_input_itself():
    compare(
        doubling(),
        allocate,
        lambda it: it.tensor(0)().fill(3),
        invoke,
        lambda it: it.tensor(3)().copy(),
        lambda it: it.get_tensor(0).fill(9),
        invoke,
        output,
    )


def test_preserved_tensors():
    calls = [allocate, lambda it: it.set_tensor(0, X), invoke, lambda it: it.get_tensor(2)]
    compare(doubling(), *calls, experimental_preserve_all_tensors=True)


def chain(length=12):
    """Tensor n is the input negated n times."""
    net = Net()
    x = net.input((1, 2), free_axes=(0,))
    for _ in range(length):
        x = net.op("NEG", x, out=tensor((1, 2), free_axes=(0,)))
    return net.model(x)


def test_a_preserved_tensor_is_of_the_last_run_though_the_input_has_changed():
    def set_input(value):
        return lambda it: it.set_tensor(0, value)

    calls = [allocate, set_input(X), invoke, set_input(3 * X), lambda it: it.get_tensor(1)]
    calls += [invoke, set_input(5 * X), lambda it: it.get_tensor(4), lambda it: it.get_tensor(1)]
    compare(chain(), *calls, experimental_preserve_all_tensors=True)


def test_preserved_tensors_have_their_shapes_after_a_resize():
    calls = [lambda it: it.resize_tensor_input(0, [3, 2]), allocate]
    calls += [lambda it: [detail["shape"] for detail in it.get_tensor_details()]]
    compare(chain(), *calls, experimental_preserve_all_tensors=True)


def test_a_run_stores_only_the_preserved_tensors_that_were_read():
    ours = tflrun.Interpreter(model_content=chain(), experimental_preserve_all_tensors=True)
    ours.allocate_tensors()
    ours.set_tensor(0, X)

    def stored_by_a_run_then_read(*indices):
        ours.invoke()
        (step,) = ours._main.inspector.steps
        for index in indices:
            np.testing.assert_array_equal(ours.get_tensor(index), X * (-1) ** index)
        return len(step.call.results) - 1

    reads = [(3,), (3, 4), (3, 4), (5,), (5,), (6,)]
    assert [stored_by_a_run_then_read(*indices) for indices in reads] == [0, 1, 2, 2, 11, 11]


def test_reading_a_preserved_tensor_does_not_advance_the_state():
    def every_tensor(it):
        return [it.get_tensor(d["index"]) for d in it.get_tensor_details() if d["dtype"] == "f"]

    net = Net()
    x, state = net.input((1, 2)), tensor((1, 2), variable=True)
    eye = np.eye(2, dtype="float32")
    total = net.op("RNN", x, eye, eye, np.zeros(2, "float32"), state)
    calls = [allocate, lambda it: it.set_tensor(0, X), *[invoke, every_tensor] * 3]
    compare(net.model(net.op("NEG", total)), *calls, experimental_preserve_all_tensors=True)


def test_quantization_details():
    net = Net()
    x = net.input((1, 2), "int8", scale=0.1, zero_point=-3)
    weights = constant([[1, 2], [3, 4]], "int8", scale=[0.5, 0.25])
    model = net.model(net.op("FULLY_CONNECTED", x, weights, None))
    compare(model, ports, lambda it: it.get_tensor_details()[:3])


def test_strings():
    net = Net()
    model = net.model(net.op("GATHER", net.input((2,), "S"), [1, 1, 0], out=(3,)))
    compare(
        model, allocate, lambda it: it.set_tensor(0, np.array(["a", "bc"])), invoke, output, ports
    )


def test_variable_tensors_are_kept_set_and_reset():
    compare(
        programs.recurrent_cell(),
        allocate,
        lambda it: it.set_tensor(0, X),
        *[invoke, output] * 2,
        lambda it: it.get_tensor(4),
        lambda it: it.set_tensor(4, X),
        invoke,
        output,
        lambda it: it.reset_all_variables(),
        invoke,
        output,
    )


def test_signature_runners_share_state():
    compare(
        programs.running_total(),
        lambda it: it.get_signature_list(),
        lambda it: it.get_signature_runner(),
        lambda it: it.get_signature_runner("add")(x=X[0]),
        lambda it: it.get_signature_runner("scaled")(x=X[0]),
        lambda it: it.reset_all_variables(),
        lambda it: it.get_signature_runner("add")(x=X[0]),
        lambda it: it.get_signature_runner("add")(y=X[0]),
        lambda it: it.get_signature_runner("add")(),
        lambda it: it.get_signature_runner("add")(x=np.ones(2)),
        lambda it: it.get_signature_runner("scaled").get_input_details(),
        lambda it: it.get_signature_runner("scaled").get_output_details(),
    )


def test_a_runner_resizes_its_inputs():
    net = Net()
    b, a = net.input((1,), free_axes=(0,)), net.input((1,), free_axes=(0,))
    y = net.op("SUB", a, b)
    model = net.model(y, signatures={"f": net.signature({"b": b, "a": a}, {"y": y})})
    compare(model, lambda it: it.get_signature_runner()(a=X[0], b=X[0, ::-1].copy()), ports)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"model_path": "absent.tflite"},
        {"model_content": b"junk" * 9},
        {"num_threads": 0},
        {"model_content": doubling(), "experimental_op_resolver_type": "fast"},
    ],
)
def test_a_failure_to_load_is_a_value_error(arguments):
    with pytest.raises(ValueError) as raised:
        tflrun.Interpreter(**arguments)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), tflrun.Error)


def test_a_path_and_a_backend(tmp_path, backend):
    (tmp_path / "m.tflite").write_bytes(doubling())
    interpreter = tflrun.Interpreter(tmp_path / "m.tflite", num_threads=1, backend=backend)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, X)
    interpreter.invoke()
    assert output(interpreter).tolist() == [[-2, 4]]


def test_a_delegate_fails_as_a_missing_one_does():
    with pytest.raises(ValueError, match="no delegates"):
        load_delegate("libedgetpu.so.1")


@pytest.mark.parametrize("rows", [1, 3])
def test_an_input_starts_as_its_buffer(rows):
    net = Net()
    x, stored = net.input((1, 2), free_axes=(0,)), constant([3.0, 4.0])
    net.graph.inputs.append(stored)
    compare(
        net.model(net.op("FLOOR_DIV", x, stored)),
        lambda it: it.get_tensor(1),
        lambda it: it.resize_tensor_input(0, [rows, 2]),
        allocate,
        lambda it: it.set_tensor(0, np.repeat(10 * X, rows, axis=0)),
        invoke,
        output,
    )


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_every_tensor_of_a_network_is_preserved_on_its_backend(backend):
    demo = Path(__file__).parents[1] / "test_models/demo"
    options = {"model_path": str(demo / "digits.tflite"), "experimental_preserve_all_tensors": True}
    ours = tflrun.Interpreter(**options, backend=backend, strict=True)
    theirs = litert.Interpreter(**options)
    for each in (ours, theirs):
        each.allocate_tensors()
        for image in (np.zeros((1, 8, 8, 1), "float32"), np.load(demo / "seven.npy")):
            each.set_tensor(0, image)
            each.invoke()
    assert len(ours.get_output_details()) == 1
    for detail in ours.get_tensor_details():
        actual, expected = (each.get_tensor(detail["index"]) for each in (ours, theirs))
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    assert {placement.backend for placement in ours._main.inspector.placements} == {backend}


def test_the_private_methods_that_scripts_call():
    net = Net()
    weights = net.op("NEG", np.eye(2, dtype="float32"))  # tflrun folds this, but still lists it
    x = net.input((1, 2))
    y = net.op("FULLY_CONNECTED", x, weights, None)
    compare(
        net.model(y, signatures={"f": net.signature({"x": x}, {"y": y})}),
        lambda it: it._get_ops_details(),
        lambda it: it._get_op_details(1),
        lambda it: it._get_op_details(2),
        lambda it: it._get_tensor_details(1, 0),
        lambda it: it._get_tensor_details(9, 0),
        lambda it: it._get_full_signature_list(),
    )


def test_shapes_that_the_file_omits_are_known_after_allocation():
    """The trial run that finds them leaves no trace in the state."""
    net = Net()
    state, identity = tensor((1, 2), variable=True), np.eye(2, dtype="float32")
    y = net.op("RNN", net.input((1, 2)), identity, identity, X[0], state, out=())
    steps = [lambda it: it.set_tensor(ports(it)[0][0]["index"], X), invoke, output] * 2
    compare(net.model(y), allocate, ports, *steps)


@pytest.mark.parametrize("index", [0, 3])
def test_a_held_view_stops_the_model(index):
    held = []
    compare(
        doubling(),
        allocate,
        lambda it: held.append(it.tensor(index)()[0][:1]),
        lambda it: it._safe_to_run(),
        invoke,
        allocate,
        lambda it: it.resize_tensor_input(0, [3, 2]),
        lambda it: it.set_tensor(0, X),
        lambda it: held.clear(),
        lambda it: it._safe_to_run(),
        invoke,
        output,
    )


def test_registerers_of_native_kernels(caplog):
    def interpreter(*registerers):
        return InterpreterWithCustomOps(custom_op_registerers=registerers, model_content=doubling())

    assert (
        len(interpreter(pytest.fail, "pywrap_genai_ops.GenAIOpsRegisterer")._get_ops_details()) == 2
    )
    assert "custom_op_registerers are ignored" in caplog.text
    with pytest.raises(ValueError, match="cannot look up 'MyOps'"):
        interpreter("MyOps")
