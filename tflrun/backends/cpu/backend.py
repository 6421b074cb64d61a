"""The `cpu` row of the backend table."""

import functools

from tflrun.backends.base import Backend, Program
from tflrun.backends.cpu.executable import Blueprint, Variant
from tflrun.backends.cpu.fingerprint import compiler_digest, fingerprint
from tflrun.backends.cpu.runtime.program import CpuProgram
from tflrun.backends.cpu.target import Target
from tflrun.cache import DiskCache, cache_key
from tflrun.forking import postponing_forks
from tflrun.ir.expr import walk
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.types import FLOAT16


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, target: Target, threads: int, winograd: bool = True) -> None:
        self.target, self.threads = target, threads
        self.device_name = f"{target}, {threads} thread{'s' * (threads > 1)}"
        self._first_variant = Variant.FAST if winograd else Variant.NO_WINOGRAD
        self._cache = DiskCache("cpu")

    def refusal(self, kernel: Kernel) -> str | None:
        if self.target.family == "plain":
            types = [view.dtype for view in kernel.operands]
            if FLOAT16 in (*types, *(expr.dtype for expr in walk(kernel.expressions))):
                return "this processor has no float16 conversions"
        return None

    @postponing_forks()
    def compile(self, segment: Segment, variant: Variant | None = None) -> Program:
        variant = variant or self._first_variant
        digest, buffers = fingerprint(segment)
        options = repr((self.target, self.threads, variant.name))
        key = cache_key(digest, options, compiler_digest())
        if (stored := self._cache.get(key)) is not None:
            blueprint = Blueprint.from_bytes(stored)
        else:
            # Late, so that a start with a warm cache never reads the compiler.
            from tflrun.backends.cpu.codegen import compile_segment

            blueprint = compile_segment(segment, buffers, self.target, self.threads, variant)
            self._cache.put(key, blueprint.to_bytes())
        compiled_as = functools.cache(functools.partial(self.compile, segment))
        return CpuProgram(blueprint, segment, buffers, self.threads, compiled_as)
