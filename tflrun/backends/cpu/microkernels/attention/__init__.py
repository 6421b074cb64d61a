"""The routines for attention."""

from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.microkernels.attention.few_rows import FewRows
from tflrun.backends.cpu.microkernels.attention.many_rows import ManyRows
from tflrun.backends.cpu.target import Target
from tflrun.ir.kernel import Kernel


def write_attention(kernel: Kernel, target: Target) -> Routine:
    return (FewRows if FewRows.suits(kernel, target) else ManyRows)(kernel, target).routine()
