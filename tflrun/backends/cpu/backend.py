"""The `cpu` backend. Loading an executable imports neither the IR nor LLVM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tflrun import records
from tflrun.backends.base import Backend, Program, RunPasses
from tflrun.backends.cpu.executable import RECORD_TYPES, Executable, Variant
from tflrun.backends.cpu.runtime.free_program import FreeProgram
from tflrun.backends.cpu.runtime.program import CpuProgram, Scratch
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.weights import WeightBinder
from tflrun.backends.weights import Block, WeightCache, cancel_prefault
from tflrun.cache import StaleExecutable
from tflrun.ir.types import FLOAT16
from tflrun.process_settings import is_single_run

if TYPE_CHECKING:
    from tflrun.ir.kernel import Kernel, Segment


class CpuBackend(Backend):
    name = "cpu"
    source_suffix = ".ll"
    runs_jumps = runs_attention = True

    def __init__(self, target: Target, threads: int, winograd: bool = True) -> None:
        self.target, self.threads = target, threads
        self.device_name = f"{target}, {threads} thread{'s' * (threads > 1)}"
        self.identity = repr((target, threads))
        self._first_variant = Variant.FAST if winograd else Variant.NO_WINOGRAD
        self._scratch = Scratch()

    def refusal(self, kernel: Kernel) -> str | None:
        if self.target.family == "plain":
            from tflrun.ir.expr import walk

            types = [view.dtype for view in kernel.operands if kernel.kind != "packed"]
            if FLOAT16 in (*types, *(expr.dtype for expr in walk(kernel.expressions))):
                return "this processor has no float16 conversions"
        return None

    def compile(
        self, segment: Segment, run_passes: RunPasses, weights: WeightCache, variant: str = ""
    ) -> Program:
        from tflrun.backends.cpu.compilation import Compilation

        chosen = Variant(variant) if variant else self._variant_for(segment)
        compilation = Compilation(segment, weights, self.target, self.threads, chosen)
        executable, blocks = compilation.executable(run_passes)
        program = self._program(executable, blocks, weights, store=False)
        program.executable = records.encode(executable)
        return program

    def load(self, executable: bytes, weights: WeightCache) -> Program:
        decoded = records.decode(executable, RECORD_TYPES)
        if decoded.is_provisional and not is_single_run():
            raise StaleExecutable
        blocks = [weights.block(layout) for layout in decoded.blocks]
        return self._program(decoded, blocks, weights, store=True)

    def sources(self, segment: Segment, run_passes: RunPasses, weights: WeightCache) -> list[str]:
        from tflrun.backends.cpu.compilation import Compilation

        variant = self._variant_for(segment)
        return [
            Compilation(segment, weights, self.target, self.threads, variant).source(run_passes)
        ]

    def _program(
        self, executable: Executable, blocks: list[Block], weights: WeightCache, store: bool
    ) -> Program:
        binder = WeightBinder(executable.binary, weights, self.threads, blocks)
        executable = binder.bind_deferred(executable, store)
        cancel_prefault(weights.file)
        kind = FreeProgram if executable.binary.free else CpuProgram
        return kind(executable, binder.blocks, weights.file, self.threads, self._scratch)

    def _variant_for(self, segment: Segment) -> Variant:
        if segment.updates_in_place or segment.donated:  # a retry needs the inputs unchanged
            return Variant.DIRECT
        if segment.sizes and self._first_variant is Variant.FAST:
            return Variant.CHECKED  # a retry is compiled for one shape, so it must be rare
        return self._first_variant
