"""What convolutions and matrix products share: accumulation, bias, requantization, activation."""

from typing import NamedTuple

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.graph import Tensor
from tflrun.ir.quantization import max_magnitude
from tflrun.ir.types import FLOAT32, FLOAT64, INT16, INT32, INT64, Array, DType
from tflrun.ir.view import View
from tflrun.ops.fused_activation import Activation, clamp_to
from tflrun.ops.layers.products import Product
from tflrun.ops.quant.fixed_point import INT32_MAX, activation_range, to_output
from tflrun.ops.quant.hybrid import hybrid_product, quantize_rows, signed_weights
from tflrun.ops.quant.requantize import scale_as_float64, scale_in_fixed_point

_SCHEMA_INT32 = 2


class Layer(NamedTuple):
    """A sum of products, a bias and an activation, on float, quantized or hybrid operands."""

    build: Builder
    x: Tensor
    w: Tensor
    activation: Activation
    fixed_point: bool = True  # requantize with a fixed-point multiplier, else with a float64 one
    output_axis: int = 0  # the weights' axis of output channels
    # For hybrid operands: whether x gets a zero point, and how many leading axes have their own
    # scale.
    asymmetric: bool = True
    scaled_axes: int = 1

    def compute(self, product: Product, x: View, w: View, bias: View | None) -> View:
        if x.dtype.kind != "f":
            return self._quantized(product, x, w, bias)
        if w.dtype.kind == "f":
            return self.finish(product(x, w, x.dtype, 0, 0), bias)
        build, w = self.build, signed_weights(self.build, w)
        total = hybrid_product(
            build,
            lambda values, zero_point: product(values, w, INT32, zero_point, 0),
            build.once(quantize_rows, x, self.scaled_axes, self.asymmetric),
            self._weight_scales(),
        )
        return self.finish(total, bias)

    def finish(self, total: View, bias: View | None) -> View:
        """Add the bias to a float sum, and apply the activation."""
        return self.build.apply(lambda x: clamp_to(self.activation, x), self._biased(total, bias))

    def _quantized(self, product: Product, x: View, w: View, bias: View | None) -> View:
        build, output = self.build, self.build.node.output
        if (
            w.dtype.kind == "f"
            or max(x.dtype.itemsize, w.dtype.itemsize, output.dtype.itemsize) > 2
        ):
            raise ModelError(f"it cannot make {output.dtype} from {x.dtype} and {w.dtype}")
        x_zero, w_zero = self.x.quantized.zero_point, weight_zero_point(self.w)
        dtype = self._accumulator(bias)
        depth = w.size // max(w.shape[self.output_axis], 1)
        largest = max_magnitude(x.dtype, x_zero) * max_magnitude(w.dtype, w_zero)
        fits = depth * largest <= INT32_MAX
        total = product(x, w, INT32 if fits else dtype, x_zero, w_zero)
        total = self._biased(build.apply(lambda t: t.cast(dtype), total), bias)
        if self.fixed_point:
            signed = activation_range(self.activation, output)[0] < output.quantized.zero_point
            steps = scale_in_fixed_point(build, total, self._multipliers(), signed)
        else:
            steps = scale_as_float64(build, total, self._multipliers(), 8 * output.dtype.itemsize)
        return build.apply(lambda x: to_output(x, output, self.activation), steps)

    def _accumulator(self, bias: View | None) -> DType:
        """Return the type that LiteRT accumulates in, which also decides how it rounds."""
        narrow = self.build.node.options.get("quantized_bias_type") == _SCHEMA_INT32
        narrow |= bias is not None and bias.dtype == INT32
        return INT64 if self.w.dtype == INT16 or (self.x.dtype == INT16 and not narrow) else INT32

    def _biased(self, total: View, bias: View | None) -> View:
        if bias is None:
            return total
        if bias.size != total.shape[-1] or bias.dtype.kind != total.dtype.kind:
            raise ModelError(
                f"a {bias.dtype} bias of shape {list(bias.shape)} does not fit "
                f"{total.shape[-1]} {total.dtype} sums"
            )
        bias = self.build.reshape(bias, (bias.size,))
        return self.build.apply(lambda x, b: x + b.cast(x.dtype), total, bias)

    def _weight_scales(self) -> Array:
        return self.w.quantized.scales.astype(FLOAT32).ravel()

    def _multipliers(self) -> Array:
        products = self._weight_scales().astype(FLOAT64) * self.x.quantized.scale
        return np.asarray(products / self.build.node.output.quantized.scale)


def weight_zero_point(w: Tensor) -> int:
    """Return the zero point of weights. It is 0 if they have a scale for each channel."""
    return w.quantized.zero_point if w.quantized.per_tensor else 0
