import glob
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.acl_cl.variants import (
    CASCADES,
    CONTRACTIONS,
    backend_with,
    check,
    with_drivers_of,
)

pytestmark = pytest.mark.opencl

# Compute units, work-group size and local memory, as such drivers report them.
SMALL_GPUS = {
    "mali": (8, 64, 32768),
    "adreno": (2, 64, 32768),
    "intel": (24, 64, 65536),
    "least": (1, 16, 1024),
}


@pytest.mark.parametrize("style", ["portable", "matrix"])
def test_every_variant_is_clean_under_oclgrind(style, tmp_path, unavailable):
    libraries = glob.glob("/usr/lib/**/liboclgrind-rt-icd.so")
    if not libraries:
        unavailable("oclgrind is not installed")
    (tmp_path / "oclgrind.icd").write_text(libraries[0])
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOG": str(tmp_path / "faults")}
    done = subprocess.run(
        [sys.executable, "-Xfaulthandler", "-m", "tests.backends.acl_cl.variants", style, "1"],
        env=with_drivers_of(tmp_path) | checks,
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("passed on Oclgrind"), done.stderr
    assert (tmp_path / "faults").read_text() == ""


@pytest.mark.parametrize("gpu", SMALL_GPUS)
def test_portable_kernels_keep_within_a_small_gpu(gpu):
    units, threads, local_bytes = SMALL_GPUS[gpu]
    limits = {"units": units, "threads": threads, "local_bytes": local_bytes}
    backend = backend_with(
        is_gpu=True, matrix_units=False, persistent=False, exact_division=False, **limits
    )
    program = check(backend, ["deep", "softmax"] if units % 8 else ["int8", "depthwise"])
    (launch,) = program.launches  # independent layers share one
    assert launch.threads <= threads
    assert max(routine.scratch_bytes for routine in launch.routines) <= local_bytes


def test_a_variance_is_split_as_its_mean_is():
    program = check(backend_with(is_gpu=True, units=8, threads=64, persistent=False), ["variance"])
    assert len(program.phases) == 4


def test_the_device_own_path_on_every_contraction():
    """On NVIDIA this is the inline PTX, which the test above only emulates."""
    backend = backend_with()
    program = check(backend, [*CONTRACTIONS, *CASCADES])
    templates = {routine.template for phase in program.phases for routine in phase.routines}
    assert ("matrix" in templates) == ("cascade" in templates) == backend.device.traits.matrix_units
