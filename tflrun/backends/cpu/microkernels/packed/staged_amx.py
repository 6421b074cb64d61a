"""A staged product on AMX, whose registers take the panel as it is staged."""

from collections.abc import Sequence

from tflrun.backends.cpu.llvm.routine import Bindings, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value
from tflrun.backends.cpu.microkernels.amx_unit import AmxUnit, Rows
from tflrun.backends.cpu.microkernels.packed.staged import Staged
from tflrun.backends.cpu.target import AMX_ROWS, Target
from tflrun.backends.cpu.transforms.packed_operands import InPlace
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import hint

_STRIPS = 2
_DOT_CYCLES = 0.3  # with the staging and the epilogue, which now take most of the time


class StagedOnAmx(Staged):
    @staticmethod
    def suits(core: InPlace, target: Target) -> bool:
        """Blocks are left to the vector units, which would have to scale each one's totals."""
        return target.amx and not core.scales and hint(core.x.shape[0]) >= _STRIPS * AMX_ROWS

    def __init__(self, kernel: Kernel, core: InPlace, target: Target) -> None:
        super().__init__(kernel, core, target)
        self._step_words = max(n for n in range(1, AMX_ROWS + 1) if self.words % n == 0)
        self._unit = AmxUnit(self.code, _STRIPS, AMX_ROWS, self.vectors, self._step_words)

    def tile_rows(self) -> int:
        return _STRIPS * AMX_ROWS

    def routine(self) -> Routine:
        with self._unit.configured():
            self.write_panels()
        label = f"staged amx {self.rows.tile}x{self.vectors * self.lanes}"
        return self.finish(label, self.panels, self.lanes, _DOT_CYCLES)

    def write_tile(self, tile: Offset, vectors: Sequence[Bindings], following: Value) -> None:
        code, unit, fields = self.code, self._unit, self.fields.per_container
        x, depth = self.row_of(self.core.x, self.rows.position(code, tile)), self.core.depth
        unit.clear()
        with code.loop(0, self.words // self._step_words) as step:
            word = code.weighted_sum([(step.index, self._step_words)])
            self.prefetch(following, tile, word, self._step_words)
            for field in range(fields):
                at = code.weighted_sum([(word, fields * unit.pitch)], field * unit.pitch)
                w = Rows(code.advanced(self.panel, "i8", at), fields * unit.pitch)
                rows = Rows(self.plane(x, field, word), depth, once=True)
                unit.multiply("tdpbsud", rows, AMX_ROWS * depth, w)
        unit.store()
        with code.loop(0, self.epilogue.parts(self.vectors)) as part:
            self.epilogue.finish_part(code, vectors, unit.totals, part.index)
