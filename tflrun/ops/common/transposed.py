"""The sums of a transposed convolution over height and width."""

from collections.abc import Sequence

from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import DType, ceil_div
from tflrun.ir.view import View
from tflrun.ops.common.layer import Product


def transposed_product(build: Builder, forward: Sliding, image: Sequence[int]) -> Product:
    """The transpose of the convolution `forward`, whose input has the height and width `image`.

    Each phase of the stride is an ordinary convolution, so no product is with an inserted zero.
    """
    top, left = forward.padding
    # Under any stride that spans the image, only the first input lands on it.
    rows, columns = map(min, forward.stride, (image[0] + top or 1, image[1] + left or 1))
    size = (ceil_div(forward.size[0], rows), ceil_div(forward.size[1], columns))
    cells = (ceil_div(image[0] + top, rows), ceil_div(image[1] + left, columns))
    sliding = Sliding(cells, size, padding=(size[0] - 1, size[1] - 1))

    def product(x: View, w: View, dtype: DType, x_zero: int, w_zero: int) -> View:
        outputs = w.shape[0]

        def phase(channel: Index) -> Position:
            return channel // (outputs * columns), channel // outputs % columns, channel % outputs

        def weight(at: Position) -> Expr:
            row, column, output = phase(at[0])
            tap = (row + (size[0] - 1 - at[1]) * rows, column + (size[1] - 1 - at[2]) * columns)
            return w.get((output, *tap, at[3]), w_zero)

        def destination(at: Position) -> Position:
            row, column, output = phase(at[3])
            return at[0], at[1] * rows + row - top, at[2] * columns + column - left, output

        phases = build.map((rows * columns * outputs, *size, w.shape[3]), w.dtype, weight)
        total = build.contract(x, phases, sliding, dtype, x_zero, w_zero)
        return build.assemble((x.shape[0], *image, outputs), dtype, [(total, destination)])

    return product
