"""Every kind of routine, on every kind of processor."""

from types import SimpleNamespace

import pytest
from llvmlite import binding as llvm

from tests.backends.cpu.sketches import SKETCHES, sketched
from tests.backends.cpu.targets import FOREIGN, compile_for
from tests.segments import Sketch
from tflrun.backends.cpu import host
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.llvm import jit, public_api
from tflrun.backends.cpu.target import Target


@pytest.mark.parametrize("name", SKETCHES)
def test_results_match_the_interpreter(run, name):
    run(sketched(SKETCHES[name]))


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("avx512-vnni", ["vpdpbusd", "vpdpwssd"]),
        ("amx", ["ldtilecfg", "tdpbusd", "tilerelease"]),
        ("avx2-vnni", ["{vex}\tvpdpbusd"]),
        ("neon", ["smlal"]),
        ("neon-dot", ["sdot", "smlal"]),
    ],
)
def test_integer_products_use_the_best_instructions(name, instructions, monkeypatch):
    def listing(source, target):
        machine = public_api.create_machine(*jit.machine_options(target))
        return machine.emit_assembly(llvm.parse_assembly(source))

    monkeypatch.setattr(jit, "assemble", listing)
    monkeypatch.setattr(jit, "link", lambda listings, _: "".join(listings).encode())
    sketch = sketched(SKETCHES["deep int8 layer"], SKETCHES["uint8 convolution"])
    code = compile_for(FOREIGN[name], sketch).decode()
    assert [instruction for instruction in instructions if instruction not in code] == []


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("x86_64-pc-linux-gnu", ["+avx", "-avx2"], "any (plain)"),
        ("x86_64-pc-linux-gnu", ["+avx2", "+fma", "+f16c", "+avx512f"], "any (AVX2)"),
        ("arm64-apple-darwin", ["+dotprod"], "any (NEON with dot products)"),
        ("riscv64-unknown-linux-gnu", [], "any (plain)"),
    ],
)
def test_a_family_needs_all_of_its_features(triple, features, expected):
    assert str(Target.of(triple, "any", features)) == expected


@pytest.mark.parametrize(("capabilities", "dot"), [(0x119FFB, " with dot products"), (0x8FB, "")])
def test_arm_linux_is_asked_for_dot_products(capabilities, dot, monkeypatch):
    """These are what Linux reports for a Cortex-A76 and an A72. LLVM's list is the same."""
    described = ["0.50", "aarch64-unknown-linux-gnu", "generic", "-aes", "-sve"]
    libc = SimpleNamespace(getauxval=lambda kind: capabilities * (kind.value == 16))
    monkeypatch.setattr(jit, "describe_host", lambda: described)
    monkeypatch.setattr(host, "_host_key", lambda: None)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("ctypes.CDLL", lambda name: libc)
    assert str(host.host_target.__wrapped__()) == f"generic (NEON{dot})"


def test_float16_is_refused_where_llvm_would_call_a_missing_library():
    sketch = Sketch()
    sketch.apply(lambda x: x + 1, sketch.input((4,), "float16"))
    backend = CpuBackend(Target.of("x86_64-pc-linux-gnu", "x86-64", []), 1)
    assert "float16" in backend.refusal(sketch.kernels[0])
