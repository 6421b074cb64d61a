"""What every test shares: a private cache, and the rule for machines without OpenCL."""

import functools
import os
import signal

import numpy as np
import pytest

from tflrun.compiler import pipeline
from tflrun.ir.verifier import verify

NO_DRIVER = "no OpenCL driver: `sudo apt-get install pocl-opencl-icd` gives one that uses the CPU"


def pytest_configure(config):
    config.addinivalue_line("markers", "opencl: needs an OpenCL driver")
    # A shell starts background jobs with SIGINT ignored, and tests press Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, away from the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFLRUN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def verified_llvm_ir():
    """Has LLVM verify every module, which the product skips to save time."""
    from llvmlite import binding as llvm

    from tflrun.backends.cpu.llvm import jit

    def verified(source, target, assemble=jit.assemble):
        code = assemble(source, target)
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.verify()
        return code

    jit.assemble = verified


@pytest.fixture(autouse=True)
def verified_passes():
    """Verifies the IR after every pass that a test runs in its own process."""

    def check(step, ir):
        if step.verifiable:
            verify(ir, step.name)

    with pipeline.observing(check):
        yield


@pytest.fixture(autouse=True)
def private_plans(request, monkeypatch):
    """Tests patch passes and backends, so none may start from a plan that another has stored."""
    monkeypatch.setattr("tflrun.runtime.plan_store.installation_key", lambda: request.node.nodeid)


@functools.cache
def _has_opencl():
    import pyopencl

    try:
        return any(platform.get_devices() for platform in pyopencl.get_platforms())
    except pyopencl.Error:
        return False


def _skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI may not skip this test: {reason}", pytrace=False)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    needs_opencl = item.get_closest_marker("opencl") or "opencl" in item.fixturenames
    if needs_opencl and not _has_opencl():
        _skip_outside_ci(NO_DRIVER)


def pytest_terminal_summary(terminalreporter):
    skipped = [r for r in terminalreporter.stats.get("skipped", []) if NO_DRIVER in str(r.longrepr)]
    if skipped:
        terminalreporter.section(f"{len(skipped)} OpenCL tests did not run", yellow=True, bold=True)
        terminalreporter.line(NO_DRIVER, yellow=True)


@pytest.fixture
def opencl():
    """The same as the marker, for fixtures that depend on a driver."""


@pytest.fixture
def unavailable():
    """`unavailable("oclgrind is not installed")` skips the test, or fails it in CI."""
    return _skip_outside_ci


@pytest.fixture(params=[pytest.param("acl_cl", marks=pytest.mark.opencl), "cpu", "reference"])
def backend(request):
    """Runs a test once for each row of the backend table."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
