import numpy as np
import pytest

import tflrun
from tests.models import Net, tensor
from tflrun.backends import acl_cl
from tflrun.backends.cpu import host
from tflrun.backends.cpu.target import Target
from tflrun.model import introspect
from tflrun.runtime.workload import Workload

pytestmark = pytest.mark.opencl


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(acl_cl, "has_gpu", lambda: True)


def product_then_negation(rows):
    net = Net()
    x = net.input((rows, 256))
    y = net.op("FULLY_CONNECTED", x, np.ones((256, 256), "float32"), None)
    return net.model(net.op("NEG", net.op("ABS", y)))


def homes(model):
    return [(entry.backend, entry.reason) for entry in model.placement]


def test_only_a_large_model_goes_to_the_gpu():
    assert homes(tflrun.load(product_then_negation(4))) == [("cpu", None)] * 3
    assert homes(tflrun.load(product_then_negation(512))) == [("acl_cl", None)] * 3


@pytest.mark.parametrize(("operators", "home"), [(1, "acl_cl"), (400, "cpu")])
def test_a_model_of_middling_size_goes_to_the_gpu_if_it_has_few_operators(operators, home):
    net = Net()
    weights = np.ones((25, 32768), "float32")
    x = net.op("FULLY_CONNECTED", net.input((8, 32768)), weights, None, out=(8, 25))
    for _ in range(operators):
        x = net.op("NEG", x)
    assert set(homes(tflrun.load(net.model(x), threads=1))) == {(home, None)}


@pytest.mark.parametrize(("amx", "home"), [(True, "cpu"), (False, "acl_cl")])
def test_a_processor_that_is_quick_with_bytes_keeps_a_larger_int8_model(amx, home, monkeypatch):
    target = Target("x86_64", "", (), "avx512", byte_dot=True, amx=amx)
    monkeypatch.setattr(host, "host_target", lambda: target)
    workload = Workload(multiply_adds=0, byte_products=12_000_000, results=0, layers=5, operators=5)
    assert workload.suits_gpu(threads=1) == (home == "acl_cl")


@pytest.mark.parametrize(("operators", "home"), [(2, "cpu"), (8, "acl_cl")])
def test_work_without_weights_goes_to_the_gpu_if_it_outweighs_the_transfers(operators, home):
    net = Net()
    x = net.input((512, 1024))
    for _ in range(operators):
        x = net.op("LOGISTIC", x)
    assert set(homes(tflrun.load(net.model(x), threads=16))) == {(home, None)}


def test_a_constant_that_is_added_or_batched_is_not_a_large_layer():
    net, table = Net(), np.ones((64, 64, 16), "float32")
    x = net.op("ADD", net.input((64, 64, 16)), table)
    y = net.op("BATCH_MATMUL", table, net.input((64, 16, 2)), out=(64, 64, 2))
    assert set(homes(tflrun.load(net.model(x, y), threads=1))) == {("cpu", None)}


def test_a_large_table_does_not_make_a_lookup_large():
    net = Net()
    table = np.ones((10_000, 16), "float32")
    rows = net.op("GATHER", table, net.input((256,), "int32"), out=(256, 16))
    assert homes(tflrun.load(net.model(rows))) == [("cpu", None)]


@pytest.mark.parametrize(("backend", "last"), [("auto", "cpu"), ("acl_cl", "acl_cl")])
def test_a_small_island_leaves_the_gpu_unless_that_was_asked_for(backend, last):
    model = tflrun.load(product_then_negation(512), backend, {"ABS": "reference"}, strict=True)
    assert (model.run(np.ones((512, 256), "float32"))[0] == -256).all()
    assert homes(model) == [("acl_cl", None), ("reference", None), (last, None)]


def test_what_a_fallback_reads_comes_back_with_the_gpus_results():
    net = Net()
    x = net.op("NEG", net.input((4, 8)))
    spectrum = net.op("RFFT2D", x, np.array([4, 8], "int32"), out=tensor((4, 5), "complex64"))
    model = tflrun.load(net.model(spectrum), "acl_cl")
    assert model.run(np.ones((4, 8), "float32"))[0][0, 0] == -32
    calls = [(step.call.backend, step.call.resident) for step in introspect(model).steps]
    assert calls == [("acl_cl", ()), ("cpu", ())]


def test_threads_keep_a_small_model_on_the_cpu_but_not_a_large_one():
    small, large = (Workload(millions * 10**6, 0, 0, 10, 10) for millions in (5, 50))
    assert [small.suits_gpu(threads) for threads in (1, 16)] == [True, False]
    assert [large.suits_gpu(threads) for threads in (1, 16)] == [True, True]
