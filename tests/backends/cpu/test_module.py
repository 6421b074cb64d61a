"""Compiling on background threads: the same code, and nothing left behind."""

import gc
import re
import sys
import threading
from pathlib import Path

import pytest

from tflrun.backends.cpu.executable import routine_name
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.llvm import jit, module
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.runtime.library import Library
from tflrun.errors import BackendError

BODIES = [f"store i64 {number}, ptr %pointers\nret void" for number in range(40)]


@pytest.fixture(autouse=True)
def small_batches_and_no_traces(monkeypatch):
    def process_state():
        return gc.isenabled(), sys.getswitchinterval(), threading.active_count()

    monkeypatch.setattr(module, "_BATCH_CHARACTERS", 100)
    before = process_state()
    yield
    assert process_state() == before


def build(bodies, threads):
    with ModuleBuilder(host_target(), threads) as builder:
        return [builder.add(body, []) for body in bodies], builder.finish()


def test_the_code_does_not_depend_on_the_threads():
    numbers, code = build([*BODIES, BODIES[3]], 4)
    assert numbers == [*range(40), 3]
    assert code == build(BODIES, 1)[1]
    library = Library(code)
    assert len({library.address(routine_name(number)) for number in range(40)}) == 40


def test_a_system_that_starts_no_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    expected = build(BODIES, 1)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert build(BODIES, 4) == expected


@pytest.mark.parametrize("threads", [1, 4])
def test_an_error_in_any_batch_reaches_the_caller(threads):
    with pytest.raises(BackendError, match="LLVM could not compile"):
        build(["nonsense " * 20, *BODIES], threads)


def test_an_interrupt_ends_the_threads():
    def interrupted():
        yield from BODIES
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(interrupted(), 4)


@pytest.mark.skipif(sys.platform != "linux", reason="Linux only")
def test_llvm_leaves_memory_and_still_compiles_the_same_code():
    def resident_file_kb():
        return int(re.search(r"RssFile:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    source = "define i32 @f(i32 %x) { %y = mul i32 %x, 7 ret i32 %y }"
    code, before = jit.assemble(source, host_target()), resident_file_kb()
    jit.release_pages()
    assert resident_file_kb() < before - 10_000
    assert jit.assemble(source, host_target()) == code
