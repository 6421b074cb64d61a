"""NumericVerify, which the converter's quantization debugger puts after each quantized layer."""

from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.elementwise.conversion import dequantize
from tflrun.ops.primitives import in_primitives

_MIN_ENFORCED_TOLERANCE = 0.1  # LiteRT only logs statistics for a smaller one


@in_primitives("NumericVerify", custom=True)
def numeric_verify(build: Builder, node: Node, x: View, expected: View) -> View:
    """Return the dequantized `x` minus the float `expected`.

    With `log_if_failed`, a difference of more than `tolerance` quantization steps fails the run.
    """
    real = dequantize(build, node, x)
    errors = build.apply(lambda a, b: a - b, real, build.reshape(expected, x.shape))
    tolerance = float(node.options.get("tolerance", 0))
    if node.options.get("log_if_failed") and tolerance >= _MIN_ENFORCED_TOLERANCE:
        most = 0.0 if x.dtype.kind == "f" else tolerance * node.input(0).quantized.scale
        # Written as a negation because NaN passes, as in LiteRT.
        within = build.apply(lambda error: ~(abs(error) > most), errors)
        message = f"a quantized value is more than {tolerance:g} steps from its float counterpart"
        build.require(within, message)
    return errors
