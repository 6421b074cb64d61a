"""From TFLite's padding and stride options to a window's geometry."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from tflrun.errors import ModelError
from tflrun.ir.sliding import Pair, Sliding
from tflrun.ir.types import ceil_div


class Padding(IntEnum):
    SAME = 0
    VALID = 1

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ModelError(f"{value} is not a valid Padding")


def output_and_padding(
    padding: Padding, extent: int, size: int, stride: int, dilation: int = 1
) -> Pair:
    """Return the output's extent and the leading padding along one axis."""
    if min(size, stride, dilation) < 1:
        raise ModelError("its filter size, stride and dilation must be positive")
    span = (size - 1) * dilation + 1
    if padding == Padding.VALID:
        return max(ceil_div(extent - span + 1, stride), 0), 0
    output = ceil_div(extent, stride)
    return output, max((output - 1) * stride + span - extent, 0) // 2


def slide(options: Mapping[str, Any], image: Sequence[int], size: Sequence[int]) -> Sliding:
    """Return the geometry of a filter of `size` over an `image`. Both are (height, width)."""
    stride = (options["stride_h"], options["stride_w"])
    dilation = (options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1))
    (height, top), (width, left) = (
        output_and_padding(Padding(options["padding"]), *along)
        for along in zip(image, size, stride, dilation, strict=True)
    )
    return Sliding((height, width), (size[0], size[1]), stride, dilation, (top, left))
