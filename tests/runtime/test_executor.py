"""Loops, fallbacks and faults, on a device that is strict about how long its results hold."""

import _thread
import threading

import numpy as np
import pytest

import tflrun
from tests import programs
from tests.models import Net, constant, tensor
from tests.programs import counted_loop
from tflrun.backends.base import Program
from tflrun.backends.reference import KernelInterpreter
from tflrun.backends.values import DeviceArray

X = np.array([1, -2], "float32")


class Perishable(DeviceArray):
    def __init__(self, array, program):
        self.shape, self.dtype = array.shape, array.dtype
        self.array, self.program, self.made_in = array, program, program.runs

    def read(self):
        assert self.made_in == self.program.runs, "its program has run again"
        return self.array.copy()

    def download(self):
        self.program.device.downloads += 1
        return self.read()


class DeviceProgram(Program):
    def __init__(self, device, segment):
        self.device, self.segment, self.runs = device, segment, 0
        self.inner = KernelInterpreter().compile(segment)

    def run(self, inputs):
        if self.device.fails == "run":
            raise tflrun.BackendError("the device is full")
        results = self.inner.run([x.read() if isinstance(x, Perishable) else x for x in inputs])
        self.runs += 1
        kept = [view.buffer in self.segment.resident for view in self.segment.outputs]
        return [Perishable(x, self) if stays else x for x, stays in zip(results, kept, strict=True)]

    def profile(self, inputs):
        return self.run(inputs), []


class Device(KernelInterpreter):
    address_space = "device"
    runs_jumps = False

    def __init__(self, name):
        self.name, self.downloads, self.compiled, self.fails = name, 0, 0, None

    def compile(self, segment, *unused):
        if self.fails == "build":
            raise tflrun.BackendError("the kernel does not build")
        self.compiled += 1
        return DeviceProgram(self, segment)


@pytest.fixture
def gpu(monkeypatch):
    """Replaces both acl_cl and cpu with such devices."""
    devices = {name: Device(name) for name in ("acl_cl", "cpu")}
    for name, device in devices.items():
        monkeypatch.setattr(f"tflrun.backends.{name}.open_backend", lambda _, made=device: made)
    return devices["acl_cl"]


def loop_over_two(iteration):
    net = Net()
    stop, values = net.input((), "int32"), [net.input((2,)), net.input((2,))]
    return net.model(*counted_loop(net, constant(0), stop, values, iteration))


def accumulate(body, i, x, y):
    return body.op("ADD", x, y), y


def swap(body, i, x, y):
    return body.op("SUB", y, x), x


def read_late(body, i, x, y):
    """SIN goes to the host, so x is read after the step that made it has run again."""
    new = body.op("ADD", x, y)
    return new, body.op("SUB", body.op("SIN", body.op("MUL", y, 0.0)), x)


def nest(body, i, x, y):
    doubled = body.op("ADD", x, x)
    return counted_loop(body, constant(1), i, [doubled, x], accumulate)


@pytest.mark.parametrize("iteration", [accumulate, swap, read_late, nest])
def test_no_loop_value_is_read_after_it_perishes(gpu, iteration):
    content, inputs = loop_over_two(iteration), (np.array(4, "int32"), X, X * 3)
    model = tflrun.load(content, "acl_cl", {"SIN": "reference"}, strict=True)
    expected = list(tflrun.load(content, "reference").run(*inputs))
    for _ in range(2):
        np.testing.assert_array_equal(list(model.run(*inputs)), expected)


def test_loop_values_stay_on_the_device_and_counters_on_the_host(gpu):
    model = tflrun.load(loop_over_two(accumulate), "acl_cl", strict=True)
    assert model.run(50, X, [1, 1])[0].tolist() == [51, 48]
    assert (gpu.downloads, gpu.compiled) == (1, 1)
    homes = [(p.op, p.backend) for p in model.placement]
    assert homes == [("WHILE", "acl_cl"), ("LESS", "cpu"), ("ADD", "acl_cl"), ("ADD", "cpu")]


def test_a_loop_cannot_change_a_type(gpu):
    content = loop_over_two(lambda body, i, x, y: (x, i))
    with pytest.raises(tflrun.ModelError, match="other types"):
        tflrun.load(content, "acl_cl").run(2, X, X)


def test_state_stays_on_the_device(gpu):
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=programs.initializer(new=[0, 0], old=[0, 0]))
    oldest = programs.read(net, "old", (2,))
    programs.assign(net, "old", programs.read(net, "new", (2,)))
    programs.assign(net, "new", net.input((2,)))
    model = tflrun.load(net.model(oldest), "acl_cl", strict=True)
    assert [model.run([n, n])[0][0] for n in range(1, 6)] == [0, 0, 1, 2, 3]
    assert (gpu.downloads, gpu.compiled) == (0, 1)


def test_a_failed_run_leaves_the_state_as_it_was(gpu):
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=programs.initializer(v=[0, 0]))
    programs.assign(net, "v", net.op("ADD", before := programs.read(net, "v", (2,)), 1.0))
    model = tflrun.load(net.model(net.op("GATHER", before, net.input((), "int32"))), "acl_cl")
    assert model.run(0)[0] == 0
    with pytest.raises(tflrun.InputError):
        model.run(2)
    assert model.run(0)[0] == 1


def first_elements():
    net = Net()
    x, count = net.input((40,)), net.input((1,), "int32")
    return net.model(net.op("NEG", net.op("SLICE", x, [0], count, out=tensor((1,), dynamic=True))))


def test_shapes_that_keep_changing_stop_being_compiled(gpu, caplog):
    model = tflrun.load(first_elements(), "acl_cl")
    for count in range(1, 40):
        assert model.run(np.ones(40, "float32"), [count])[0].tolist() == [-1] * count
    assert gpu.compiled == 4
    assert "keep changing" in caplog.text


def test_a_strict_run_compiles_for_every_shape(gpu):
    model = tflrun.load(first_elements(), "acl_cl", strict=True)
    assert [model.run(np.ones(40, "float32"), [n])[0].size for n in range(1, 9)] == [*range(1, 9)]
    assert gpu.compiled == 8


@pytest.mark.parametrize("fails", ["build", "run"])
def test_a_failing_backend_is_left_with_one_note(gpu, caplog, fails):
    model, gpu.fails = tflrun.load(programs.running_total(), "acl_cl"), fails
    assert [model.run(X)[0].tolist() for _ in range(2)] == [[11, 18], [12, 16]]
    assert {placement.backend for placement in model.placement} == {"cpu", None}
    (note,) = caplog.messages
    assert "fell back to cpu (acl_cl: the " in note
    with pytest.raises(tflrun.BackendError):
        tflrun.load(programs.running_total(), "acl_cl", strict=True).run(X)


def test_a_model_still_runs_after_ctrl_c(backend, request):
    """The loop must outlast a late timer, so no limit and no cycle may end it."""
    tflrun.set_limits(loop_turns=10**12, work_per_byte=10**15)
    request.addfinalizer(lambda: tflrun.set_limits(loop_turns=None, work_per_byte=None))
    net = Net()
    bounds, x = [net.input((), "int32") for _ in range(2)], net.input(())
    counted = programs.counted_loop(net, *bounds, [x], lambda body, i, v: [body.op("ADD", v, 1.0)])
    model = tflrun.load(net.model(*counted), backend)
    assert model.run(0, 2, 1.0)[0] == 3
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        model.run(0, 2**31 - 1, 1.0)
    assert model.run(0, 5, 1.0)[0] == 6
