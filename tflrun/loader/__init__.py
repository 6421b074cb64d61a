"""From a .tflite file to a `Module`. The only reader of flatbuffers; no code per operator."""

from tflrun.loader.module import read_module

__all__ = ["read_module"]
