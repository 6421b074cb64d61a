import json
import logging
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tflrun
from tests import segments
from tests.backends.acl_cl.variants import backend_with, gated_layer, with_drivers_of
from tests.models import Net
from tflrun.backends.acl_cl import compilation, list_devices, tuner
from tflrun.backends.acl_cl.codegen import sources
from tflrun.backends.acl_cl.codegen.selection import Selector
from tflrun.backends.acl_cl.grouping import group_into_launches
from tflrun.backends.acl_cl.runtime import binaries, devices, host_copies
from tflrun.backends.acl_cl.schedule import schedule
from tflrun.backends.acl_cl.traits import Traits
from tflrun.backends.acl_cl.tuning_store import TuningStore
from tflrun.cli import main
from tflrun.ir.kernel import Window
from tflrun.ir.types import FLOAT32

pytestmark = pytest.mark.opencl


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def negation(size=8):
    net = Net()
    return net.model(net.op("NEG", net.input((size,))))


def layers(count, rows=4):
    sketch = segments.Sketch()
    x = sketch.input((rows, 16))
    for _ in range(count):
        x = sketch.matmul(x, sketch.weights((16, 16)))
    return sketch.returning(x)


def test_a_program_is_built_once_in_a_process_and_then_comes_from_the_cache(cache):
    device, texts = backend_with().device, ["kernel void k() {}"]
    (first,) = binaries.build_programs(device, texts)
    assert binaries.build_programs(device, texts)[0] is first
    (entry,) = (cache / "opencl").iterdir()
    written = entry.stat().st_ino
    binaries._recent.cache_clear()
    assert binaries.build_programs(device, texts)[0].kernel_names == "k"
    assert entry.stat().st_ino == written


@pytest.mark.parametrize("by_kernels", [False, True])
@pytest.mark.parametrize("sizes", [(5, 70_001, 3), (1_300_003, 1)])
def test_inputs_and_results_arrive_whole(sizes, by_kernels, monkeypatch):
    device = backend_with().device
    is_pocl = "Portable" in device.handle.platform.name and not device.traits.is_gpu
    if by_kernels and not (device.traits.host_addresses or is_pocl):
        pytest.skip("this device cannot reach the host's addresses")
    monkeypatch.setattr(host_copies, "_BYTES_BEFORE_THREADS", 0)
    sketch = segments.Sketch()
    sketch.returning(*(sketch.apply(lambda x: -x, sketch.input((size,))) for size in sizes))
    program = sketch.compiled(backend_with(host_addresses=by_kernels)).program
    samples = [[x * n for x in sketch.arrays.values()] for n in (1, 2, 3)]
    for results in (map(program.run, samples), program.run_each(samples)):
        for sample, result in zip(samples, results, strict=True):
            assert all((y == -x).all() for x, y in zip(sample, result, strict=True))


def test_equal_layers_share_their_code_and_a_persistent_launch():
    traits = Traits(132, 256, 48000, matrix_units=True, persistent=True)
    segment, _, weights = layers(20).request(backend_with())
    phases = schedule(segment, traits, Selector(lambda key, tilings: tilings[0], weights), {})
    assert len({routine.name for phase in phases for routine in phase.routines}) == 1
    assert len({tuple(phase.buffers) for phase in phases}) == 20
    assert [len(launch) for launch in group_into_launches(phases, persistent=True)] == [20]
    assert len(group_into_launches(phases, persistent=False)) == 20


def test_a_stalled_barrier_ends_in_a_note_and_the_right_result(caplog, monkeypatch):
    monkeypatch.setattr(sources, "PATIENCE", 1 << 14)
    # Far more work-groups than the device can hold, which on NVIDIA really stalls the barrier.
    backend = backend_with(units=3000)
    sketch = layers(2, rows=40000 if backend.device.traits.persistent else 4)
    program = sketch.compiled(backend)
    first = program.program
    if not backend.device.traits.persistent:
        first._arena.write(backend.device.queue, first._layout.stall_flag, np.ones(1, np.uint8))
    with caplog.at_level(logging.WARNING):
        sketch.check(program)
    assert "one by one" in caplog.text
    assert all(len(launch.phases) == 1 for launch in program.program.launches)


def test_the_tuner_discards_a_round_with_wrong_results():
    backend, sketch, other = backend_with(), layers(1), segments.Sketch(seed=1)
    other.returning(other.matmul(other.input((4, 16)), other.weights((16, 16))))
    queue = [backend.compilation(*each.request(backend)) for each in (sketch, other, sketch)]
    results = list(tuner.rounds(lambda _: queue.pop(0), list(sketch.arrays.values()), 3, "float32"))
    assert [len(trials) for trials in results] == [1, 0, 1]


def test_tune_stores_a_tiling_for_each_kernel(tmp_path, capsys):
    (tmp_path / "m.tflite").write_bytes(negation())
    assert main(["tune", str(tmp_path / "m.tflite"), "--rounds", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    with open(report["file"]) as file:
        assert len(json.load(file)["tilings"]) == report["steps"] == 1


def test_a_stored_tiling_counts_only_if_the_rules_offer_it(caplog):
    offered = [{"TEAM": 1}, {"TEAM": 2}]
    TuningStore("gpu").save({"good": {"TEAM": 2}})
    TuningStore("gpu").save({"bad": {"TEAM": "2; garbage"}})
    assert [TuningStore("gpu").choose(key, offered) for key in ("bad", "good")] == offered
    TuningStore("gpu").path.write_text("{")
    assert TuningStore("gpu").choose("good", offered) == offered[0]
    assert "unreadable tuning file" in caplog.text


def test_a_device_is_chosen_by_index_or_name():
    first = list_devices()[0]
    for device in (0, first.name[:7].upper()):
        assert tflrun.load(negation(), device=device).placement[0].backend == "acl_cl"
    with pytest.raises(tflrun.InputError, match="There are: 0: "):
        tflrun.load(negation(), "acl_cl", device="no such card")


def test_without_a_driver_only_asking_for_opencl_fails(tmp_path):
    (tmp_path / "m.tflite").write_bytes(negation())
    command = [sys.executable, "-m", "tflrun", str(tmp_path / "m.tflite"), "--random"]
    env = with_drivers_of(tmp_path)
    assert subprocess.run(command, env=env, capture_output=True).returncode == 0
    asked = subprocess.run(
        [*command, "--backend", "acl_cl"], env=env, capture_output=True, text=True
    )
    assert asked.returncode == 4
    assert "pocl-opencl-icd" in asked.stderr


def phases_on_a_large_gpu(sketch):
    traits = Traits(132, 256, 48000, matrix_units=True, persistent=True)
    segment, run_passes, weights = sketch.request(backend := backend_with())
    selector = Selector(lambda key, tilings: tilings[0], weights)
    return schedule(run_passes(segment, backend), traits, selector, {})


@pytest.mark.parametrize(("workers", "sizes"), [(0, [21] * 2), (2, [14] * 3), (6, [6] * 7)])
def test_distinct_layers_are_shared_evenly_among_a_few_launches(workers, sizes):
    sketch = segments.Sketch()
    x = sketch.input((16, 16))
    for width in range(20, 20 + 4 * 42, 4):
        x = sketch.matmul(x, sketch.weights((width, x.shape[-1])))
    phases = phases_on_a_large_gpu(sketch.returning(x))
    assert [len(launch) for launch in group_into_launches(phases, True, workers)] == sizes


def test_code_for_a_single_run_serves_only_single_runs(tmp_path, monkeypatch):
    """The device is made to look persistent, and to take a second launch for a single run."""
    own_traits, compiled = devices._traits, []
    monkeypatch.setattr(devices, "_opened", devices._opened.__wrapped__)
    monkeypatch.setattr(devices, "_traits", lambda d: replace(own_traits(d), persistent=True))

    def grouped(phases, persistent, for_workers=0):
        compiled.append(for_workers)
        return [[phase] for phase in phases] * (1 + for_workers)

    monkeypatch.setattr(compilation, "room_for_workers", lambda device: 1)
    monkeypatch.setattr(compilation, "group_into_launches", grouped)
    (path := tmp_path / "m.tflite").write_bytes(negation())

    def by_command():
        compiled.clear()
        assert main(["run", str(path), "--backend", "acl_cl", "--random"]) == 0
        return compiled

    def from_python():
        compiled.clear()
        assert tflrun.load(path, "acl_cl").run(np.ones(8, np.float32))[0].tolist() == [-1] * 8
        return compiled

    assert 1 in by_command()
    assert by_command() == []
    assert from_python() == [0]
    assert from_python() == []
    assert by_command() == []


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_cascade_takes_only_a_result_that_nothing_else_reads(is_returned):
    sketch = segments.Sketch()
    x, w = sketch.input((1, 14, 14, 64)), sketch.weights((384, 1, 1, 64))
    inner = sketch.contract(x, w, segments.sliding_over(x, 1), FLOAT32)
    window = Window(inner, sketch.weights((3, 3, 384)), segments.sliding_over(inner, 3), FLOAT32)
    phases = phases_on_a_large_gpu(sketch.returning(sketch.window(window), *[inner] * is_returned))
    templates = [routine.template for phase in phases for routine in phase.routines]
    assert templates == (["matrix", "window"] if is_returned else ["cascade"])


def test_a_routine_of_one_work_group_is_called_with_a_literal():
    """NVIDIA's assembler miscompiled a decoder's layer whose argument only it knew to be 0."""
    sketch = segments.Sketch()
    sketch.returning(gated_layer(sketch, rows=8))
    backend = backend_with(is_gpu=True, units=132, threads=256, matrix_units=True, persistent=True)
    compiled = backend.compilation(*sketch.request(backend))
    alone = {r.name for phase in compiled.phases for r in phase.routines if r.groups == 1}
    calls = re.findall(r"(\w+)\(\(.*, scratch, (.*), gate\);", "".join(compiled.sources))
    assert alone
    assert {group for name, group in calls if name in alone} == {"0"}
