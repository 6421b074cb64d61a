"""The thread that starts the drivers, and the processes that build programs."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tflrun
from tests.backends.acl_cl.variants import backend_with
from tests.models import Net
from tflrun.backends.acl_cl import backend
from tflrun.backends.acl_cl.runtime import binaries, early_start, parallel_build, workers
from tflrun.cli.head_start import prepare_opencl
from tflrun.model import introspect

pytestmark = pytest.mark.opencl

SOURCES = [f"kernel void k{n}() {{}}" for n in range(4)]


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """A device that passes for a GPU, with an empty cache and room for two workers."""
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    monkeypatch.setattr(workers, "_DEVICE_BYTES_PER_WORKER", 1)
    device = backend_with(is_gpu=True).device
    yield device
    for worker in workers._idle.pop(device, ()):
        worker.process.kill()


@pytest.fixture
def built_here(monkeypatch):
    sources = []

    def from_source(device, source):
        sources.append(source)
        return binaries.from_source(device, source)

    monkeypatch.setattr(parallel_build, "from_source", from_source)
    return sources


def kernel_names(device, sources):
    return [program.kernel_names for program in binaries.build_programs(device, sources)]


def python(program):
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def test_workers_take_a_share_of_a_large_build(gpu, built_here, tmp_path):
    assert kernel_names(gpu, SOURCES) == ["k0", "k1", "k2", "k3"]
    assert not set(SOURCES[1:3]) & set(built_here)
    assert len(list((tmp_path / "cache/opencl").iterdir())) == 4


def test_a_small_build_starts_no_worker(gpu, built_here):
    assert kernel_names(gpu, SOURCES[:2]) == ["k0", "k1"]
    assert (len(built_here), workers._idle[gpu]) == (2, [])


@pytest.mark.parametrize("executable", ["/no/such/python", "/bin/false", "/bin/echo"])
def test_programs_are_built_here_if_workers_fail(executable, gpu, built_here, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    assert kernel_names(gpu, SOURCES) == ["k0", "k1", "k2", "k3"]
    assert sorted(built_here) == SOURCES


def test_a_source_that_a_worker_cannot_build_gets_the_compilers_message(gpu):
    workers.start_workers(gpu)
    with pytest.raises(tflrun.BackendError, match="no_such_name"):
        binaries.build_programs(gpu, [SOURCES[0], "kernel void k() { no_such_name; }"])


def test_a_worker_ends_when_it_is_idle_and_when_its_parent_is_gone(gpu):
    idle, orphan = workers.Worker(gpu), workers.Worker(gpu)
    orphan.process.stdin.close()
    assert idle.build(SOURCES[0])
    assert (orphan.process.wait(60), idle.process.wait(60)) == (0, 1)
    assert idle.build(SOURCES[1]) is None


def test_ctrl_c_ends_the_workers(gpu):
    with pytest.raises(KeyboardInterrupt), workers.borrowed_workers(gpu, 2) as borrowed:
        raise KeyboardInterrupt
    assert [worker.process.wait(60) for worker in borrowed] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize(("operators", "started"), [(3, 0), (40, 2)])
def test_workers_start_early_for_a_large_model_without_stored_plans(
    operators, started, gpu, monkeypatch
):
    monkeypatch.setattr(tflrun.backends.acl_cl, "open_backend", lambda _: backend.OpenCL(gpu))
    net = Net()
    x = net.input((8,))
    for _ in range(operators):
        x = net.op("ABS", x)
    content = net.model(x)
    model = tflrun.load(content, "acl_cl")
    assert len(workers._idle[gpu]) == started
    assert (model.run(np.full(8, -2, "float32"))[0] == 2).all()
    monkeypatch.setattr(workers, "start_workers", pytest.fail)
    tflrun.load(content, "acl_cl")


def test_workers_build_a_program_while_the_caller_does_something_else(gpu, built_here, monkeypatch):
    monkeypatch.setattr(tflrun.backends.acl_cl, "open_backend", lambda _: backend.OpenCL(gpu))
    net = Net()
    model = tflrun.load(net.model(net.op("NEG", net.input((11,)))), "acl_cl")
    workers.start_workers(gpu)
    introspect(model).compile(wait=False)
    assert [step.program for step in introspect(model).steps] == [None]
    assert (model.run(np.full(11, -2, "float32"))[0] == 2).all()
    assert (built_here, len(workers._idle[gpu])) == ([], 2)


def test_the_early_context_is_the_one_that_the_device_uses():
    program = """
import sys
from tflrun.backends.acl_cl.runtime import c_api, early_start
c_api.GPUS = c_api.ALL_DEVICES
early_start.start_drivers(open_gpu=True)
early_start._starter.join()
handle = early_start._starter.context
print("numpy" in sys.modules)
import pyopencl
from tflrun.backends.acl_cl.runtime.devices import discover, open_device
index = discover().index(pyopencl.Context.from_int_ptr(handle).devices[0])
print(open_device(index).context.int_ptr == handle, early_start.take_context())"""
    assert python(program) == "False\nTrue None\n"


@pytest.mark.parametrize("opens", [True, False])
def test_a_command_plans_while_the_gpu_opens_and_still_reports_a_failure(opens, tmp_path):
    net = Net()
    (tmp_path / "m.tflite").write_bytes(net.model(net.op("NEG", net.input((8,)))))
    program = f"""
import sys, threading, pyopencl
from tflrun.backends.acl_cl.runtime import c_api, devices
from tflrun.backends.acl_cl.compilation import Compilation
from tflrun.cli import main
generated = threading.Event()
create_context, program, Context = c_api.CApi.create_context, Compilation.program, pyopencl.Context
def create_late(api, device):
    assert generated.wait(60)
    return create_context(api, device) if {opens} else None
Compilation.program = lambda self: generated.set() or program(self)
c_api.CApi.create_context, c_api.GPUS = create_late, c_api.ALL_DEVICES
if not {opens}:
    pyopencl.Context = lambda _: Context(dev_type=pyopencl.device_type.CUSTOM)
sys.exit(main())"""
    command = [sys.executable, "-c", program, tmp_path / "m.tflite", "-b", "acl_cl", "--random"]
    env = os.environ | {"TFLRUN_CACHE_DIR": str(tmp_path / "cache")}
    ended = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ended.returncode == (0 if opens else 4)
    assert ended.stderr == "" if opens else "OpenCL failed while opening" in ended.stderr


def test_a_child_that_is_forked_while_the_drivers_start_is_refused():
    program = """
import os, warnings, tflrun
from tflrun.backends.acl_cl import list_devices, start_drivers
warnings.simplefilter("ignore")
start_drivers(open_gpu=True)
if os.fork() == 0:
    start_drivers(open_gpu=True)
    try:
        list_devices()
    except tflrun.BackendError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
assert list_devices()"""
    assert "cannot be used after a fork" in python(program)


@pytest.mark.parametrize(
    ("line", "opens_gpu"),
    [
        ("m.tflite --backend acl_cl", [True]),
        ("run m --backend=gpu --random", [True]),
        ("m.tflite -b opencl --device 1", [False]),
        ("m.tflite", []),
        ("m.tflite -b acl_cl -b cpu", []),
        ("m.tflite -b acl_cl --plugin ops.py", []),
        ("test cases -b acl_cl", []),
        ("", []),
    ],
)
def test_only_a_run_that_names_opencl_starts_the_drivers_before_parsing(
    line, opens_gpu, monkeypatch
):
    calls = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(
        early_start, "start_drivers", lambda open_gpu, defer: calls.append(open_gpu)
    )
    prepare_opencl(line.split())
    assert calls == opens_gpu


@pytest.mark.parametrize(
    ("line", "before", "after"),
    [("m.tflite", None, "1"), ("m.tflite", "4", "4"), ("m.tflite --stream", None, None)],
)
def test_a_single_run_asks_for_one_hardware_queue(line, before, after, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_DEVICE_MAX_CONNECTIONS": before} if before else {})
    prepare_opencl(line.split())
    assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == after
