"""The processors that tests compile for, and those of them that this one can stand in for."""

import re
from pathlib import Path

from llvmlite import binding as llvm

from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.codegen import generate
from tflrun.backends.cpu.executable import FIRST_BUFFER, Variant
from tflrun.backends.cpu.fingerprint import fingerprint
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.llvm import jit
from tflrun.backends.cpu.llvm.routine import element_of
from tflrun.backends.cpu.microkernels import dots
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.rewriter import Context

_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = ["+avx2", "+fma", "+f16c"]
_AVX512 = [*_AVX2, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"]

FOREIGN = {
    "avx512-vnni": Target.of(_X86, "cascadelake", [*_AVX512, "+avx512vnni"]),
    "amx": Target.of(_X86, "sapphirerapids", [*_AVX512, "+avx512vnni", "+amx-tile", "+amx-int8"]),
    "avx2-vnni": Target.of(_X86, "alderlake", [*_AVX2, "+avxvnni", "+gfni"]),
    "neon": Target.of("aarch64-unknown-linux-gnu", "cortex-a72", ["+neon"]),
    "neon-dot": Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", ["+neon", "+dotprod"]),
}


def _runnable(host):
    found = {"host": host}
    if host.family == "avx512":
        found["avx2"] = Target.of(host.triple, "haswell", _AVX2)
    if host.is_avx:
        found["plain"] = Target.of(host.triple, "x86-64", [])
    if host.byte_dot:
        found["no-dots"] = host._replace(byte_dot=False, amx=False)
    elif host.family != "plain":
        found["portable-dots"] = host._replace(byte_dot=True)
    if host.amx:
        found["no-amx"] = host._replace(amx=False)
    elif host.family == "avx512":
        found["portable-amx"] = host._replace(byte_dot=True, amx=True)
    return found


RUNNABLE = _runnable(host_target())


def runnable(name, monkeypatch):
    """Return that target, with the instructions that the host lacks emulated in portable IR."""
    if name.startswith("portable"):
        monkeypatch.setattr(dots, "fused_dot", _portable_dot)
    if name == "portable-amx":
        assemble = jit.assemble
        monkeypatch.setattr(jit, "assemble", lambda ir, to: assemble(_with_portable_amx(ir), to))
    return RUNNABLE[name]


def compile_for(target, sketch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    segment, run_passes, _ = sketch.request(CpuBackend(target, 1))
    cells = {buffer: FIRST_BUFFER + n for n, buffer in enumerate(fingerprint(segment)[1])}
    return generate(segment, run_passes, Context(target, Variant.FAST, 1), cells)[0].code


def _with_portable_amx(source):
    """A module whose AMX instructions are the functions of amx.ll, on registers in the stack."""
    amx = r"void @llvm\.x86\.(\w*tile\w+|tdp\w+)\("
    source = re.sub(f"declare {amx}.*", "", source)
    source = re.sub(amx, r"void @amx.\1(ptr %unit, ", source).replace(", )", ")")
    source = source.replace("tileloaddt164", "tileloadd64")  # they differ in a hint to the cache
    source = source.replace("entry:", "entry:\n%unit = alloca %Unit")
    return Path(__file__).with_name("amx.ll").read_text() + source


def _portable_dot(code, dot, total, x, w):
    """`dots.fused_dot` in plain IR, so that the rest of its path runs on any processor."""
    count = total.lanes * dot.group
    x, w = (
        code.convert(
            "sext" if dtype.kind == "i" else "zext",
            code.convert("bitcast", factor, element_of(dot.x), count),
            "i32",
        )
        for factor, dtype in ((x, dot.x), (w, dot.w))
    )
    products = code.binary("mul", x, w)
    for member in range(dot.group):
        total = code.binary("add", total, code.shuffle(products, range(member, count, dot.group)))
    return total
