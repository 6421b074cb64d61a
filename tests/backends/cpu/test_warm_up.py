"""The work that a first load does in the background, and that it leaves nothing behind."""

import gc
import mmap
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests import graphs
from tflrun.backends import weights
from tflrun.backends.pages import Prefaulted
from tflrun.model_file import ModelFile
from tflrun.process_settings import collector_paused

MEGABYTE = 1 << 20
needs_huge_pages = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="Linux only")

LOAD = """
import gc, sys, threading, tflrun

def state():
    return gc.isenabled(), sys.getswitchinterval(), threading.active_count()

before = state()
try:
    tflrun.load(sys.argv[1], "cpu")
except tflrun.ModelError:
    print("refused")
assert state() == before
"""


@pytest.mark.parametrize("damaged", [False, True])
def test_a_first_load_restores_the_process(tmp_path, monkeypatch, damaged):
    content = graphs.with_free_batch()
    path = tmp_path / "model.tflite"
    path.write_bytes(content[:40] if damaged else content)
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))
    output = subprocess.check_output([sys.executable, "-c", LOAD, path], text=True)
    assert output.strip() == "refused" * damaged


@needs_huge_pages
@pytest.mark.parametrize("size", [64, 3 * MEGABYTE + 64, 50 * MEGABYTE, 64 * MEGABYTE, 1 << 27])
def test_prefaulted_memory_serves_any_size(size):
    threads = threading.active_count()
    block = Prefaulted.start(40 * MEGABYTE, 64 * MEGABYTE).allocate(size)
    assert threading.active_count() == threads  # so nothing else can still write to it
    assert (block.size, block.ctypes.data % 64, block.any()) == (size, 0, False)


def test_prefaulting_is_skipped_without_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Prefaulted.start(8 * MEGABYTE, 8 * MEGABYTE) is None


@needs_huge_pages
def test_only_the_first_large_block_takes_the_prefaulted_memory():
    file = ModelFile(np.random.default_rng().bytes(4 * MEGABYTE))
    weights.prefault_main_block(file)
    cache = weights.WeightCache(file, "host")
    cache.block(weights.BlockLayout.of({"small": 64}), lambda _: None)
    assert file in weights._prefaulted
    blocks = [
        cache.block(weights.BlockLayout.of({str(n): 3 * MEGABYTE}), lambda b, n=n: b.fill(n))
        for n in (1, 2)
    ]
    assert [set(np.unique(block.storage)) for block in blocks] == [{1}, {2}]
    assert file not in weights._prefaulted


def test_the_collector_resumes_after_the_last_pause_unless_it_was_off():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
