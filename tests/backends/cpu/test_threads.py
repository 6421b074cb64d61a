"""The pool: the same bits from any number of threads, and no hang whatever the process does."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.backends.cpu.sketches import inverted_residual, layer, sketched
from tflrun.backends.cpu import codegen
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.host import host_target
from tflrun.cores import usable_cores
from tflrun.ir.functions import sigmoid


def runner(threads):
    sketch, backend = sketched(inverted_residual), CpuBackend(host_target(), threads)
    program = sketch.compiled(backend)
    return lambda: program.run(list(sketch.arrays.values()))[0]


def test_many_threads_and_programs_at_once_give_the_same_bits():
    expected = runner(1)()

    def agrees(run):
        return all(np.array_equal(run(), expected) for _ in range(50))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(agrees, [runner(2), runner(2), runner(4 * os.cpu_count())]))


@pytest.mark.skipif(not host_target().is_x86, reason="only x86 is slow on subnormal numbers")
@pytest.mark.parametrize("threads", [1, 3])
def test_only_programs_with_float_products_flush_subnormals(threads):
    tiny, backend = np.full((8192, 64), 1e-40, "float32"), CpuBackend(host_target(), threads)
    product = sketched(lambda s: s.matmul(s.given(tiny), s.weights((64, 64)))).compiled(backend)
    total = sketched(lambda s: s.apply(lambda x: x + x, s.given(tiny))).compiled(backend)
    for _ in range(20):
        assert not product.run([tiny])[0].any()
        assert tiny.all()  # in the caller's own mode
        assert (total.run([tiny])[0].view("i4") == 2 * tiny.view("i4")).all()


def convolutions(sketch, side):
    x = sketch.input((1, side, side, 8))
    for _ in range(3):
        x = layer(sketch, x, 8, (3, 3))
    return x


def widths_of(layers, monkeypatch):
    """Return the width on 16 threads of each routine."""
    chosen, choose = {}, codegen.choose_widths
    monkeypatch.setattr(codegen, "choose_widths", lambda *a: chosen.update(choose(*a)) or chosen)
    sketch = sketched(layers)
    sketch.check(sketch.compiled(CpuBackend(host_target()._replace(cache_bytes=1 << 20), 16)))
    return list(chosen.values())


def test_tiny_layers_stay_on_one_thread(monkeypatch):
    assert set(widths_of(partial(convolutions, side=4), monkeypatch)) == {1}


def test_a_cheap_step_between_shared_layers_is_shared_alike(monkeypatch):
    assert set(widths_of(partial(convolutions, side=64), monkeypatch)[1:]) == {16}


def test_an_unrolled_recurrence_whose_weights_stay_cached_is_not_shared(monkeypatch):
    def steps(sketch):
        x, w = sketch.input((1, 128)), sketch.weights((128, 128))
        for _ in range(24):
            x = sketch.apply(sigmoid, sketch.matmul(x, w))
        return x

    assert set(widths_of(steps, monkeypatch)) == {1}


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads process times")
def test_sleeping_forking_interrupting_and_exiting():
    script = """
        import os, signal, threading, time, warnings
        from tests.backends.cpu.test_threads import runner

        run = runner(3)
        expected = run()
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.1, "idle threads must sleep"

        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            os._exit(int((run() != expected).any()))
        assert os.waitpid(child, 0)[1] == 0

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                run()
        except KeyboardInterrupt:
            assert (run() == expected).all()

        threading.Thread(target=lambda: [run() for _ in range(10**9)], daemon=True).start()
        time.sleep(0.02)
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")


TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({TOPOLOGY.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/box\n4:cpu,cpuacct:/box",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_the_default_count(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(str(tmp_path)) == expected
