"""The operation factory: the registry, and a module for each family of operators."""

from tflrun.ops.registry import Alias, Operation, Runtime, operation_of, operations
from tflrun.ops.support import check_supported

__all__ = ["Alias", "Operation", "Runtime", "check_supported", "operation_of", "operations"]
