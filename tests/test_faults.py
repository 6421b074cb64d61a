"""Faults of the machine, each caused for real."""

import ctypes
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tflrun
from tests import processes, programs
from tests.models import Net, constant, tensor
from tests.processes import DISK_FULL, KILLED_AT_BYTE, UNPRIVILEGED
from tflrun.backends.acl_cl import compilation, list_devices
from tflrun.backends.acl_cl.runtime import binaries
from tflrun.backends.acl_cl.tuning_store import TuningStore
from tflrun.backends.cpu.llvm import jit
from tflrun.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the causes are Linux's")

X = np.arange(8, dtype="float32")
NEGATE = """
import numpy, tflrun
x = numpy.arange(8, dtype="float32")
assert (tflrun.load("m.tflite", "cpu", strict=True).run(x)[0] == -x).all()
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The current folder has an empty cache, and m.tflite, which negates."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))
    net = Net()
    Path("m.tflite").write_bytes(net.model(net.op("NEG", net.input((8,)))))
    np.save("x.npy", X)
    np.savez("y.npz", -X)
    return tmp_path / "cache"


@pytest.fixture
def pocl(opencl, unavailable):
    """The option that picks it. Its variables can make it fail."""
    if not any("Portable" in device.platform for device in list_devices()):
        unavailable("PoCL is not installed")
    return "--device=portable"


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def note_of_fallback(*options, before="", **variables):
    """The command must give the right result with one note, and status 4 if it is strict."""
    script = f"""
        from tflrun.cli import main
        words = ["m.tflite", "--input=x.npy", "--expect=y.npz", *{options}]
        print(main(words), main([*words, "--strict"]))
    """
    status, out, err = processes.run(before, script, **variables)
    assert (status, out.split()[-2:]) == (0, ["0", "4"]), err
    (note,) = [line for line in err.splitlines() if line.startswith("warning")]
    return note


def write_two_products(side):
    """A model that holds two squares of this side at once."""
    net, column = Net(), np.ones((side, 1), "float32")
    x = net.input((side, 1))
    squares = [net.op("FULLY_CONNECTED", x, column * n, None, out=(side, side)) for n in (1, 2)]
    sums = [net.op("FULLY_CONNECTED", square, column.T, None, out=(side, 1)) for square in squares]
    Path("m.tflite").write_bytes(net.model(net.op("ADD", *sums)))
    np.save("x.npy", column)
    np.savez("y.npz", 3 * side * column)


def test_a_failed_kernel_build(pocl):
    note = note_of_fallback(pocl, POCL_EXTRA_BUILD_FLAGS="-Dkernel=@")
    assert "fell back to cpu (acl_cl: OpenCL failed while building kernels" in note


def test_a_full_device(pocl):
    write_two_products(6000)  # 144 MB each, where an allocation may have a quarter of the limit
    overstated = """
        import pyopencl
        pyopencl.Device.max_mem_alloc_size = 1 << 40
    """
    note = note_of_fallback(pocl, before=overstated, POCL_MEMORY_LIMIT=1)
    assert "fell back to cpu (acl_cl: OpenCL failed while allocating" in note


@pytest.mark.parametrize(
    ("library", "complaint"),
    [("libgone.so", "cannot be loaded: libgone.so"), ("libm.so.6", "offers no device: libm.so.6")],
)
def test_a_broken_driver(library, complaint):
    write_two_products(4000)  # large enough for a GPU
    Path("gpu.icd").write_text(f"{library}\n")
    note = note_of_fallback(OCL_ICD_VENDORS=Path.cwd())
    assert f"fell back to cpu (acl_cl: an OpenCL driver {complaint}" in note


def test_a_system_that_forbids_generated_code():
    deny = "import ctypes; assert not ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)"  # PR_SET_MDWE
    if ctypes.CDLL(None).prctl(66, 0, 0, 0, 0) < 0:  # PR_GET_MDWE
        pytest.skip("it takes Linux 6.3")
    assert "fell back to reference (cpu: this system" in note_of_fallback(before=deny)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)])
def test_a_corrupt_cache_is_rebuilt(backend, cache):
    tflrun.load("m.tflite", backend, strict=True).run(X)
    damaged = {path: content[:-40] + b"\xcc" * 40 for path, content in files(cache).items()}
    for path, content in damaged.items():
        path.write_bytes(content)
    binaries._recent.cache_clear()  # as in a new process
    assert (tflrun.load("m.tflite", backend, strict=True).run(X)[0] == -X).all()
    assert files(cache).keys() == damaged.keys()
    assert files(cache) != damaged


@pytest.mark.parametrize(
    ("before", "mode", "reason"),
    [(UNPRIVILEGED, 0o500, "Permission denied"), (DISK_FULL, 0o700, "File too large")],
    ids=["read-only", "full"],
)
def test_a_cache_that_cannot_be_written(before, mode, reason, cache):
    cache.mkdir(mode)
    status, _, err = processes.run(before, NEGATE)
    assert (status, files(cache)) == (0, {}), err
    (note,) = err.splitlines()
    assert f"cannot write the cache {cache} ({reason})" in note


def test_many_processes_fill_one_cache():
    for process in [processes.start(NEGATE) for _ in range(4)]:
        assert processes.finish(process) == (0, "", "")
    warm = "import sys; assert 'tflrun.backends.cpu.codegen' not in sys.modules"
    assert processes.run(NEGATE, warm) == (0, "", "")


def test_processes_that_replace_and_trim_entries_never_read_a_wrong_one(cache):
    script = """
        from tflrun.cache import DiskCache
        cache, hits = DiskCache("kind"), 0
        for n in range(400):
            content = bytes([n % 16]) * 10_000
            cache.put(str(n % 16), content)
            hits += (found := cache.get(str(n % 16))) is not None
            assert found in (None, content)
        assert hits
    """
    for process in [processes.start(script, TFLRUN_MAX_CACHE_BYTES=100_000) for _ in range(3)]:
        assert processes.finish(process) == (0, "", "")
    assert sum(map(len, files(cache).values())) <= 100_000


def command(line):
    return f"from tflrun.cli import main; main({line.split()})"


KILLED_WRITERS = {
    "cache": (NEGATE, 100),
    "tuning": (
        "from tflrun.backends.acl_cl.tuning_store import TuningStore as S; S('gpu').save({})",
        10,
    ),
    "output": (command("m.tflite --input x.npy --output y.npz --backend reference"), 100),
    "trace": (command("bench m.tflite --runs 1 --trace old --backend reference"), 100),
    "report": (command("test case --junit old --backend reference"), 100),
    # Its inputs and its model are within the limit, but not its outputs.
    "case": (command("record wide.tflite --to case --force --backend reference"), 2000),
}


@pytest.mark.parametrize("kind", KILLED_WRITERS)
def test_a_kill_mid_write_leaves_every_file_as_it_was(kind):
    net = Net()
    Path("wide.tflite").write_bytes(net.model(net.op("TILE", net.input((2,)), [999], out=(1998,))))
    Path("old").write_text("old")
    TuningStore("gpu").save({"layer": {"TEAM": 2}})
    assert main(["record", "m.tflite", "--to", "case", "--backend", "reference"]) == 0
    before, (script, byte) = files("."), KILLED_WRITERS[kind]
    status, _, err = processes.run(KILLED_AT_BYTE.format(byte), script)
    assert status == -signal.SIGXFSZ, err
    assert files(".") == before


def test_a_baseline_that_was_cut_short_is_refused(capsys):
    """It is standard output, so it is the shell that writes it."""
    words = ["bench", "m.tflite", "--runs", "1", "--backend", "reference"]
    assert main([*words, "--json"]) == 0
    Path("half.json").write_text(capsys.readouterr().out.rstrip()[:-1])
    assert main([*words, "--baseline", "half.json"]) == 2


def test_threads_share_a_model_from_the_start_of_a_process(backend):
    """They race to open the device and to plan for each shape."""
    net = Net()
    x = net.input((1,), free_axes=(0,))
    Path("m.tflite").write_bytes(net.model(net.op("NEG", x, out=tensor((1,), free_axes=(0,)))))
    script = f"""
        import sys, numpy, tflrun
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-4)

        def agrees(n):
            x = numpy.full(1 + n % 2, n, "float32")
            return numpy.array_equal(models[n // 100].run(x)[0], -x)

        with ThreadPoolExecutor(4) as pool:
            load = lambda _: tflrun.load("m.tflite", {backend!r}, strict=True)
            models = list(pool.map(load, range(3)))
            assert all(pool.map(agrees, range(300)))
    """
    assert processes.run(script) == (0, "", "")


def test_ctrl_c_stops_an_endless_loop(backend):
    Path("m.tflite").write_bytes(programs.endless_loop())
    np.save("x.npy", np.float32(1))
    script = f"""
        import signal, sys, threading, time
        from tflrun.cli import main

        def turning(frame):
            return frame and (frame.f_code.co_name == "loop" and frame.f_locals.get("count", 0) > 1
                              or frame.f_code.co_name == "_run_with_pauses"
                              or turning(frame.f_back))

        def announce():
            while not turning(sys._current_frames()[threading.main_thread().ident]):
                time.sleep(0.02)
            print("turning", flush=True)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=announce, daemon=True).start()
        sys.exit(main(["m.tflite", "--input=x.npy", "--backend={backend}", "--strict"]))
    """
    process = processes.start(script, TFLRUN_MAX_LOOP_TURNS=1e15, TFLRUN_MAX_WORK_PER_BYTE=1e15)
    assert process.stdout.readline() == "turning\n"
    process.send_signal(signal.SIGINT)
    assert processes.finish(process) == (130, "", "")


HOSTILE = '*/ "); ]]></failure><evil a="&x;"/>\n#error evil\x1b[2J\x01'


@pytest.mark.parametrize("backend", ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)])
def test_names_do_not_reach_generated_source(backend, monkeypatch):
    sources, assemble, build = [], jit.assemble, compilation.build_programs
    monkeypatch.setattr(jit, "assemble", lambda s, t: sources.append(s) or assemble(s, t))
    monkeypatch.setattr(
        compilation, "build_programs", lambda d, s: sources.extend(s) or build(d, s)
    )
    net, weights = Net(), constant(np.eye(8, dtype="float32"), name=HOSTILE)
    x = net.input((1, 8), name=HOSTILE)
    y = net.op("FULLY_CONNECTED", x, weights, None, out=tensor((1, 8), name=HOSTILE))
    content = net.model(y, signatures={HOSTILE: net.signature({HOSTILE: x}, {HOSTILE: y})})
    assert (tflrun.load(content, backend, strict=True).run(X[None])[0] == X).all()
    assert sources
    assert "evil" not in "".join(sources)


def test_names_are_only_text_in_an_xml_report():
    net = Net()
    y = net.op("NEG", net.input((8,)), out=tensor((8,), name=HOSTILE))
    Path("m.tflite").write_bytes(net.model(y))
    assert main(["record", "m.tflite", "--to", "case", "--backend", "reference"]) == 0
    np.savez("case/expected.npz", **{"0": X + 100})
    assert main(["test", "case", "--junit", "report.xml", "--backend", "reference"]) == 1
    elements = list(ElementTree.parse("report.xml").iter())
    assert [each.tag for each in elements] == ["testsuites", "testsuite", "testcase", "failure"]
    assert "<evil" in elements[-1].text
