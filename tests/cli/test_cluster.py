from pathlib import Path

import numpy as np
import pytest

from tests.models import Net
from tflrun.ops import registry

# It records each load of the model, and ends the first worker that meets the value 50.
PLUGIN = """
import os, pathlib, tflrun
from tflrun.streaming import cluster
here = pathlib.Path(__file__).parent

def load(*arguments, **options):
    with open(here / "loads", "a") as log:
        print(os.getpid(), file=log)
    return tflrun.load(*arguments, **options)

cluster.load = load

@tflrun.custom_op("Double")
def double(x):
    if x == 50 and not (here / "lost").exists():
        (here / "lost").touch()
        os._exit(1)
    return 2 * x
"""


@pytest.fixture
def address(unavailable, workspace):
    try:
        from distributed import LocalCluster
    except ImportError:
        unavailable("Dask is not installed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, local_directory="dask", **loopback
    ) as local:
        yield local.scheduler_address


def test_a_stream_survives_the_loss_of_a_worker(address, shell, workspace, monkeypatch):
    monkeypatch.setattr("tflrun.io.blocks._BLOCK_SAMPLES", 4)
    monkeypatch.setattr(registry, "_operations", dict(registry.operations()))
    monkeypatch.setattr("tflrun.streaming.cluster.load", None)  # undoes the plugin's change
    Path("double.py").write_text(PLUGIN)
    x = np.arange(100, dtype="float32").reshape(100, 1)
    np.save("x.npy", x)
    net = Net()
    line = f"m.tflite -i x.npy --stream --reset-each --cluster {address} -o y.npy -b reference"
    line += f" --plugin {workspace / 'double.py'}"
    ending = shell(line, net.model(net.op("Double", net.input((1,)))))
    assert ending.status == 0, ending.err
    np.testing.assert_array_equal(np.load("y.npy"), 2 * x)
    assert Path("lost").exists()
    loads = Path("loads").read_text().split()
    assert len(loads) == len(set(loads)) >= 2

    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-40])
    assert shell(line).status == 2
    np.testing.assert_array_equal(np.load("y.npy"), 2 * x[:90])
