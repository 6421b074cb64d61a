"""Wraps llvmlite: compiles IR to object code, and loads object code where tflrun cannot."""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from tflrun.backends.cpu.llvm.elf import link_image
from tflrun.backends.cpu.runtime.library import FORBIDDEN, pack_objects
from tflrun.backends.cpu.target import Target
from tflrun.errors import BackendError
from tflrun.forking import postponing_forks

_switching = threading.Lock()

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def describe_host() -> list[str]:
    """Return llvmlite's version, then the host's triple, its processor and each of its features."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten().split(",")
    except RuntimeError:
        features = []
    if sys.platform == "darwin" and triple.startswith(("arm64", "aarch64")):
        features.append("+dotprod")  # every Apple processor has it, but LLVM lists no features
    return [llvmlite.__version__, triple, llvm.get_host_cpu_name(), *filter(None, features)]


def assemble(source: str, target: Target) -> bytes:
    """Compile a module to an object file.

    Only the code generator runs: the IR arrives vectorized, with its invariants hoisted.
    """
    try:
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.verify()
            with machine_for(target) as machine, _without_strength_reduction():
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                return bytes(machine.emit_object(module))
    except RuntimeError as error:
        raise BackendError(f"LLVM could not compile a kernel: {error}") from error


def link(objects: Sequence[bytes], target: Target) -> bytes:
    """Combine object files into the stored form that `Library` loads."""
    return link_image(objects) if target.is_prelinked else pack_objects(objects)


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
    """Create a target machine whose code suits the loader that will get it."""
    create = llvm.Target.from_triple(target.triple).create_target_machine
    features = ",".join(target.features)
    if target.is_prelinked:
        return create(target.processor, features, reloc="pic", codemodel="small")
    # MCJIT may put constants far from the code, which the JIT's code model allows for.
    reloc = "static" if target.is_x86 else "default"
    return create(target.processor, features, reloc=reloc, jit=True)


class Engine:
    """Object files that MCJIT has linked, and keeps in memory for as long as this object lives."""

    def __init__(self, objects: Sequence[bytes], target: Target) -> None:
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise BackendError(FORBIDDEN) from error
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine_for(target))
        for each in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(each))
        self._engine.finalize_object()
        # Freeing takes llvmlite's lock, which must not be held during a fork.
        weakref.finalize(self, postponing_forks()(self._engine.close)).atexit = False

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
