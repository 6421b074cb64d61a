"""Puts function bodies together as an LLVM module, and compiles it."""

from collections.abc import Sequence

from tflrun.backends.cpu.executable import routine_name
from tflrun.backends.cpu.host import import_jit
from tflrun.backends.cpu.llvm.routine import PARAMETERS
from tflrun.backends.cpu.target import Target


def module_source(bodies: Sequence[str], declarations: Sequence[str], target: Target) -> str:
    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    functions = [
        f"define void @{routine_name(number)}({PARAMETERS}) nounwind {widths} {{\n{body}\n}}"
        for number, body in enumerate(bodies)
    ]
    return "\n".join([*declarations, *functions])


def compile_functions(bodies: Sequence[str], declarations: Sequence[str], target: Target) -> bytes:
    jit = import_jit()
    return bytes(
        jit.link([jit.assemble(module_source(bodies, declarations, target), target)], target)
    )
