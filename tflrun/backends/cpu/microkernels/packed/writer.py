"""What the routines for packed products share."""

from tflrun.backends.cpu.llvm.arithmetic import convert
from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.routine import Axis, Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.epilogue import Epilogue
from tflrun.backends.cpu.microkernels.fields import WORD_BYTES, Fields
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.packed_operands import InPlace
from tflrun.ir.expr import variable
from tflrun.ir.kernel import Kernel
from tflrun.ir.packed import from_half_bits
from tflrun.ir.sizes import fitted, hint
from tflrun.ir.types import FLOAT16, FLOAT32, INT16
from tflrun.ir.view import View


class PackedWriter:
    """Positions along the depth count words of packed weights."""

    def __init__(self, kernel: Kernel, core: InPlace, target: Target) -> None:
        self.kernel, self.core, self.code = kernel, core, Frame(target)
        self.fields = Fields.of(core.bits, target)
        self.words = core.w.shape[1] // WORD_BYTES  # in a row
        self.block_words = self.words // max(core.blocks, 1)

    def tiled(self, rows: int, outputs: int) -> tuple[Axis, Axis, Epilogue]:
        shape, rank = self.kernel.shape, len(self.kernel.shape)
        down = Axis(rank - 2, shape[-2], fitted(rows, shape[-2]))
        across = Axis(rank - 1, shape[-1], outputs)
        axes = [Axis(rank, 1), down, across]
        return down, across, Epilogue(self.kernel, axes, self.core.dtype, sums=False)

    def row_of(self, view: View, row: Offset) -> Value:
        at = self.code.weighted_sum([(row, view.shape[1])], view.layout.offset)
        return self.code.pointer(view.buffer, at)

    def plane(self, x: Value, field: int, word: Offset) -> Value:
        """Point to the elements of a row of x that meet one field of a word."""
        return self.code.advanced(x, "i32", word.plus(field * self.words))

    def zeros(self, element: str, lanes: int, count: int) -> list[Value]:
        return [self.code.splat(literal(0, element), lanes)] * count

    def as_float(self, scales: Value) -> Value:
        if scales.element == "float":
            return scales
        if self.code.target.family != "plain":
            return convert(self.code, scales, FLOAT16, FLOAT32)
        bits = variable("bits", INT16)
        return Emitter(self.code, scales.lanes, {}, {bits: scales}).value(from_half_bits(bits))

    def add_block(self, total: Value, block: Value, scale: Value) -> Value:
        block = self.code.convert("sitofp", block, "float")
        return self.code.intrinsic("fmuladd", block, scale, total)

    def finish(self, label: str, columns: int, lanes: int, dot_cycles: float) -> Routine:
        dots = hint(self.kernel.size) * self.words * self.fields.per_container / lanes
        weight_bytes = sum(view.buffer.nbytes for view in (self.core.w, self.core.scales) if view)
        label = f"int{self.core.bits} {label}"
        return self.code.finish(self.kernel, label, [], columns, dots * dot_cycles, weight_bytes)
