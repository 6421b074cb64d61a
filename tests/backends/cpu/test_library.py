"""Linking and loading compiled code, with LLVM's help and without it."""

import ctypes
import os
import subprocess
import sys

import pytest

from tests.models import Net
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.llvm import jit, public_api
from tflrun.backends.cpu.runtime.library import Library
from tflrun.backends.cpu.target import Target
from tflrun.errors import BackendError

prelinked = pytest.mark.skipif(not host_target().is_prelinked, reason="MCJIT links code here")

# Each module has a constant of its own by the same name, and calls the C library.
MODULE = """
@table = private constant [2 x double] [double 1.0, double {0}.0]
declare double @{1}(double)
define double @f{0}(i64 %i, double %x) nounwind {{
  %at = getelementptr double, ptr @table, i64 %i
  %factor = load double, ptr %at
  %y = call double @{1}(double %x)
  %product = fmul double %factor, %y
  %sum = fadd double %product, 0.25
  ret double %sum
}}
"""


def compiled(*functions):
    sources = [MODULE.format(number, name) for number, name in enumerate(functions, 2)]
    return jit.link([jit.assemble(source, host_target()) for source in sources], host_target())


@pytest.mark.parametrize("mcjit", [False, True])
def test_several_objects_with_constants_and_calls(mcjit, monkeypatch):
    if mcjit:
        monkeypatch.setattr(Target, "is_prelinked", False)
    library = Library(compiled("log2", "log10", "log2"))
    signature = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_double)
    results = [signature(library.address(f"f{n}"))(1, x) for n, x in ((2, 8), (3, 100), (4, 2))]
    assert results == [6.25, 6.25, 4.25]


@pytest.mark.parametrize("prelink", [False, host_target().is_prelinked])
def test_llvmlites_public_api_gives_the_same_code(prelink, monkeypatch):
    monkeypatch.setattr(Target, "is_prelinked", prelink)
    host, code = jit.describe_host(), compiled("log2")
    monkeypatch.setattr(jit, "_api", public_api)
    monkeypatch.setattr(jit, "_idle_compilers", {})
    assert sorted(jit.describe_host()) == sorted(host)
    assert compiled("log2") == code


@prelinked
def test_a_missing_c_function_is_named():
    with pytest.raises(BackendError, match="calls no_such_function"):
        Library(compiled("no_such_function"))


@prelinked
def test_a_system_that_forbids_generated_code(monkeypatch):
    code = compiled("log2")
    monkeypatch.setattr(ctypes.CDLL, "mprotect", lambda *_: -1, raising=False)
    with pytest.raises(BackendError, match="does not let a process run generated code"):
        Library(code)


@prelinked
def test_a_warm_start_does_not_import_llvmlite(tmp_path):
    net = Net()
    (tmp_path / "m.tflite").write_bytes(net.model(net.op("SIN", net.input((2,)))))
    script = """if True:
        import sys, numpy, tflrun
        model = tflrun.load(sys.argv[1], "cpu", strict=True)
        print(model.run(numpy.float32([0, numpy.pi / 2]))[0], "llvmlite" in sys.modules)
    """
    command = [sys.executable, "-c", script, tmp_path / "m.tflite"]
    environment = os.environ | {"TFLRUN_CACHE_DIR": str(tmp_path / "cache")}
    outputs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert outputs == ["[0. 1.] True\n", "[0. 1.] False\n"]


@prelinked
def test_another_processor_does_not_get_the_cached_description(monkeypatch):
    from numpy._core._multiarray_umath import __cpu_features__

    assert host_target.__wrapped__() == host_target()
    monkeypatch.setattr(jit, "describe_host", lambda: ["1", "x86_64-linux", "other"])
    assert host_target.__wrapped__() == host_target()
    monkeypatch.setitem(__cpu_features__, "SSE2", False)
    assert host_target.__wrapped__().processor == "other"
