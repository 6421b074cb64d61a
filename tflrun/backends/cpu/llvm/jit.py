"""LLVM, through llvmlite: IR to object code, and object code to addresses."""

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from tflrun.backends.cpu.target import Target
from tflrun.errors import BackendError
from tflrun.forking import postponing_forks

VERSION: str = llvmlite.__version__

_switching = threading.Lock()

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@functools.cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten().split(",")
    except RuntimeError:
        features = []
    if sys.platform == "darwin" and triple.startswith(("arm64", "aarch64")):
        features.append("+dotprod")  # every Apple processor has it, and LLVM lists none
    target = Target.of(triple, llvm.get_host_cpu_name(), [name for name in features if name])
    return replace(target, amx=target.amx and _amx_permitted())


def _amx_permitted() -> bool:
    """Linux kills a process that uses AMX without having asked. Its forks inherit the answer."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    linux = sys.platform == "linux"
    return linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def assemble(source: str, target: Target) -> bytes:
    """Only the code generator runs: the IR arrives vectorized, with its invariants hoisted."""
    try:
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.verify()
            with machine_for(target) as machine, _without_strength_reduction():
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                return bytes(machine.emit_object(module))
    except RuntimeError as error:
        raise BackendError(f"LLVM could not compile a kernel: {error}") from error


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """That pass takes half the time, and hot loops step their own pointers.

    The switch is the whole process's, so it goes back for whoever else uses llvmlite.
    """
    with _switching:
        llvm.set_option("tflrun", "-disable-lsr=true")
        try:
            yield
        finally:
            llvm.set_option("tflrun", "-disable-lsr=false")


def machine_for(target: Target) -> Any:
    """With the code model for a JIT, whose constants may land far from its code."""
    reloc = "static" if target.is_x86 else "default"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, ",".join(target.features), reloc=reloc, jit=True
    )


class Library:
    """Object code in executable memory, for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise BackendError("this system does not let a process run code it made") from error
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), machine_for(host_target())
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        # Freeing takes llvmlite's lock, which a fork must not catch held.
        weakref.finalize(self, postponing_forks()(self._engine.close)).atexit = False

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def keep_forever(self) -> None:
        """For code that threads may still be in while the interpreter shuts down."""
        self._engine.detach()
