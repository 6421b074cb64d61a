"""Each script runs on LiteRT's CompiledModel and on ours, and must see the same."""

import numpy as np
import pytest
from ai_edge_litert import compiled_model as litert

import tflrun
from tests.models import Net, tensor
from tflrun import compiled_model as ours
from tflrun.compiled_model import CompiledModel, HardwareAccelerator, TensorBuffer

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[10, 20], [50, 60]])


def difference(named=True):
    """Its signature lists the inputs and the outputs in another order than its subgraph does."""
    net = Net()
    a, b = (net.input((1, 2), name=name, free_axes=(0,)) for name in ("first", "second"))
    minus = net.op("SUB", a, b, out=tensor((1, 2), name="minus", free_axes=(0,)))
    times = net.op("MUL", a, b, out=tensor((1, 2), name="times", free_axes=(0,)))
    signature = net.signature({"b": b, "a": a}, {"t": times, "m": minus})
    return net.model(minus, times, signatures={"f": signature} if named else None)


def describe(model):
    key = model.get_signature_by_index(0)["key"]
    buffers = model.create_input_buffers(0) + model.create_output_buffers(0)
    return [
        model.get_num_signatures(),
        model.get_signature_list(),
        model.get_signature_by_index(0),
        [model.get_signature_index(name) for name in (key, "absent")],
        model.get_input_tensor_details(key),
        model.get_output_tensor_details(key),
        model.get_input_buffer_requirements(1),
        model.get_output_buffer_requirements(0),
        [buffer.get_tensor_details() for buffer in buffers],
    ]


def by_index(model):
    for position in range(2):
        model.resize_input_tensor(position, [2, 2])
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(A)
    inputs[1].write(B)
    model.run_by_index(0, inputs, outputs)
    values = [buffer.read(4, np.float32).tolist() for buffer in outputs]
    return values, outputs[0].read(16, np.uint8).tolist(), outputs[0].get_tensor_details()


def by_name(model):
    key, names = next(iter(model.get_signature_list().items()))
    inputs = {name: model.create_input_buffer_by_name(key, name) for name in names["inputs"]}
    outputs = {name: model.create_output_buffer_by_name(key, name) for name in names["outputs"]}
    for name, array in zip(sorted(inputs), (A, B), strict=True):
        inputs[name].write(array[0])
    model.run_by_name(key, inputs, outputs)
    return {name: buffer.read(2, np.float32).tolist() for name, buffer in outputs.items()}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("script", [describe, by_index, by_name])
def test_a_script_sees_the_same(script, named):
    content = difference(named)
    actual = script(CompiledModel.from_buffer(content, backend="reference"))
    assert actual == script(litert.CompiledModel.from_buffer(content))


@pytest.mark.parametrize(
    ("misuse", "kind"),
    [
        (lambda m, given: given[0].write(np.ones(3, "float32")), RuntimeError),
        (lambda m, given: given[0].read(3, np.float32), RuntimeError),
        (lambda m, given: given[0].write(np.ones(2)), ValueError),
        (lambda m, given: given[0].write([1.0, 2.0]), ValueError),
        (lambda m, given: m.run_by_index(0, given[:1], m.create_output_buffers(0)), RuntimeError),
        (lambda m, given: m.resize_input_tensor(0, [1, 3]), RuntimeError),
        (lambda m, given: m.resize_input_tensor_by_name("f", "c", [2, 2]), ValueError),
        (lambda m, given: m.from_buffer(b"junk" * 9), RuntimeError),
    ],
)
def test_misuse_raises_what_litert_raises(misuse, kind):
    for module in (litert, ours):
        model = module.CompiledModel.from_buffer(difference())
        with pytest.raises(kind) as raised:
            misuse(model, model.create_input_buffers(0))
    assert isinstance(raised.value, tflrun.Error)


def test_host_memory_is_read_and_written_in_place():
    arrays = [np.zeros(2, "float32"), B[0].copy(), *np.zeros((2, 2), "float32")]
    buffers = list(map(TensorBuffer.create_from_host_memory, arrays))
    arrays[0][:] = A[0]
    with CompiledModel.from_buffer(difference(), backend="reference") as model:
        model.run_by_index(0, buffers[:2], buffers[2:])
    assert [array.tolist() for array in arrays[2:]] == [[-9, -18], [10, 40]]
    with pytest.raises(RuntimeError, match="closed"):
        model.create_input_buffers(0)


@pytest.mark.parametrize("module", [ours, litert])
def test_options_choose_the_backend(module):
    def backend(**options):
        return CompiledModel.from_buffer(difference(), **options)._open.main.inspector

    options = module.Options.create()
    options.cpu_options.num_threads = 1
    assert backend(options=options).settings.threads == 1
    assert backend(hardware_accel=module.HardwareAccelerator.CPU).preferred_backend == "cpu"
    options.cpu_options.kernel_mode = module.CpuKernelMode.REFERENCE
    assert backend(options=options).preferred_backend == "reference"
    with pytest.raises(RuntimeError, match="no NPU"):
        backend(hardware_accel=HardwareAccelerator.NPU)
