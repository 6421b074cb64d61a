"""An interpreter of kernels in NumPy, against which tests check lowerings, passes and backends.

The `reference` backend does not use it: that calls each operation's reference function.
"""

from tflrun.backends.reference.interpreter import KernelInterpreter

__all__ = ["KernelInterpreter"]
