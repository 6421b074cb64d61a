"""The routines for products that read their weights in place, one output's after another's."""

from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.microkernels.packed.staged import Staged
from tflrun.backends.cpu.microkernels.packed.staged_amx import StagedOnAmx
from tflrun.backends.cpu.microkernels.packed.streamed import Streamed
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.packed_operands import InPlace
from tflrun.ir.kernel import Kernel


def write_packed(kernel: Kernel, target: Target) -> Routine:
    core = kernel.core
    assert isinstance(core, InPlace)
    if core.streamed:
        return Streamed(kernel, core, target).routine()
    staged = StagedOnAmx if StagedOnAmx.suits(core, target) else Staged
    return staged(kernel, core, target).routine()
