"""Stands in for `ai_edge_litert.compiled_model`."""

from tflrun.compat.buffers import TensorBuffer
from tflrun.compat.compiled_model import (
    CompiledModel,
    CpuKernelMode,
    CpuOptions,
    GpuOptions,
    HardwareAccelerator,
    Options,
)

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Options",
    "TensorBuffer",
]
