"""Starting up: the cache, the weights' memory, and a machine without llvmlite."""

import logging
import mmap
import sys

import numpy as np
import pytest

import tflrun
from tests import segments
from tests.backends.cpu.sketches import requantized
from tests.models import Net
from tests.segments import Sketch
from tflrun.backends import pages
from tflrun.backends.cpu import codegen as compiler
from tflrun.backends.cpu import host
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.fingerprint import fingerprint
from tflrun.backends.cpu.host import host_target


def check(sketch):
    backend = CpuBackend(host_target(), 1)
    sketch.check(sketch.compiled(backend))


def test_other_weights_share_the_cached_code(monkeypatch):
    first, second = (s.returning(segments.convolution(s)) for s in (Sketch(1), Sketch(2)))
    check(first)
    monkeypatch.delattr(compiler, "generate")
    check(second)


def test_the_fingerprint_sees_all_that_code_depends_on():
    def digest(seed=0, dtype="int32", swapped=False, **how):
        sketch = Sketch(seed)
        a, b = sketch.input((3, 20), dtype), sketch.input((3, 20), dtype)
        difference = sketch.apply(
            lambda a, b: (a - b).cast("int32"), *(b, a) if swapped else (a, b)
        )
        return fingerprint(sketch.returning(requantized(sketch, difference, **how)).segment())[0]

    variants = [{}, {"seed": 1}, {"dtype": "int16"}, {"swapped": True}, {"zero_point": 3}]
    assert len({digest(**variant) for variant in variants}) == len(variants)
    assert digest() == digest()


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY])
def test_releasing_pages_loses_nothing(access, tmp_path):
    (tmp_path / "weights").write_bytes(bytes([7]) * 50_000)
    with open(tmp_path / "weights", "rb") as file:
        mapped = np.frombuffer(memoryview(mmap.mmap(file.fileno(), 0, access=access)), np.uint8)
    if mapped.flags.writeable:
        mapped[:] = 9
    expected = mapped.copy()
    pages.release(mapped[5000:45000].reshape(-1, 4))
    np.testing.assert_array_equal(mapped, expected)


def test_without_llvmlite_the_reference_runs_with_one_note(monkeypatch, caplog):
    monkeypatch.setattr(host, "host_target", host_target.__wrapped__)
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.delitem(sys.modules, "tflrun.backends.cpu.llvm.jit", raising=False)
    monkeypatch.delattr("tflrun.backends.cpu.llvm.jit", raising=False)
    net = Net()
    model = tflrun.load(net.model(net.op("NEG", net.op("ABS", net.input((2,))))), backend="cpu")
    with caplog.at_level(logging.WARNING, "tflrun"):
        assert model.run(np.float32([-1, 2]))[0].tolist() == [-1, -2]
    assert len(caplog.messages) == 1
    assert "llvmlite" in caplog.messages[0]


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="Linux only")
def test_a_cache_takes_memory_only_where_it_is_written():
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE

    cache, before = pages.allocate(256 << 20, huge_pages=False), resident_bytes()
    cache[:: 1 << 21] = 1
    assert resident_bytes() - before < 32 << 20
