"""Calls LLVM through llvmlite's public API: MCJIT, and compiling where c_api.py cannot be used."""

import weakref
from collections.abc import Sequence
from typing import Any

from llvmlite import binding as llvm

from tflrun.backends.cpu.runtime.library import FORBIDDEN
from tflrun.errors import BackendError
from tflrun.forking import postponing_forks

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def set_option(option: str) -> None:
    llvm.set_option("tflrun", option)


def describe_host() -> tuple[str, str, str]:
    """Return the host's triple, its processor, and its features with commas between them."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def create_machine(triple: str, cpu: str, features: str, reloc: str, codemodel: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, reloc=reloc, codemodel=codemodel, jit=codemodel == "jitdefault"
    )


class Compiler:
    """A target machine, for one thread at a time."""

    def __init__(self, *options: str) -> None:
        self._machine = create_machine(*options)

    def compile(self, source: str) -> bytes:
        """Compile a module to an object file."""
        machine = self._machine
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            return bytes(machine.emit_object(module))


class Engine:
    """Object files that MCJIT has linked, and keeps in memory for as long as this object lives."""

    def __init__(self, objects: Sequence[bytes], *options: str) -> None:
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise BackendError(FORBIDDEN) from error
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_machine(*options))
        for each in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(each))
        self._engine.finalize_object()
        # Freeing takes llvmlite's lock, which must not be held during a fork.
        weakref.finalize(self, postponing_forks()(self._engine.close)).atexit = False

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
