"""Wraps llvmlite: compiles IR to object code, and loads object code where tflrun cannot."""

import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import llvmlite
from llvmlite import binding as llvm
from llvmlite.binding import ffi

from tflrun.backends.cpu.llvm.elf import link_image
from tflrun.backends.cpu.runtime.library import FORBIDDEN, pack_objects
from tflrun.backends.cpu.target import Target
from tflrun.errors import BackendError
from tflrun.forking import postponing_forks

VERIFY = False  # whether LLVM checks each module, which only tests need

# Loop strength reduction would take half the time, and hot loops already step their own pointers.
_OPTIONS = ["-disable-lsr"]
if llvm.get_process_triple().startswith("x86_64"):
    _OPTIONS.append("-disable-post-ra")  # a second scheduler gains nothing on out-of-order cores
_SWITCH_SECONDS = 1e-4

_settings_lock = threading.Lock()
_compilations: list[None] = []  # an item for each one in progress
_restore = ExitStack()
# A target machine takes milliseconds to warm up, and serves one thread at a time.
_idle_machines: dict[object, list[tuple[Any, str]]] = {}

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


@contextmanager
def compiling() -> Iterator[None]:
    """Tune the process for compiling, and restore its settings when the last compilation ends.

    - LLVM skips the passes in `_OPTIONS`. Its options are global, and others may use llvmlite too.
    - The GIL changes hands quickly. A background thread needs it between any two calls into LLVM,
      and would wait 5 ms each time.
    - The garbage collector is off. Compiling makes many objects and hardly any cycles.
    """
    with _settings_lock:
        if not _compilations:
            for option in _OPTIONS:
                _restore.callback(llvm.set_option, "tflrun", f"{option}=false")
                llvm.set_option("tflrun", f"{option}=true")
            _restore.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            if gc.isenabled():
                _restore.callback(gc.enable)
                gc.disable()
        _compilations.append(None)
    try:
        yield
    finally:
        with _settings_lock:
            _compilations.pop()
            if not _compilations:
                _restore.close()


def assemble(source: str, target: Target) -> bytes:
    """Compile a module to an object file. Several threads may do so at once.

    Only the code generator runs: the IR arrives vectorized, with its invariants hoisted.
    """
    idle = _idle_machines.setdefault((target, target.is_prelinked), [])
    try:
        machine, header = idle.pop()
    except IndexError:
        machine = machine_for(target)
        header = f'target triple = "{machine.triple}" target datalayout = "{machine.target_data}" '
    try:
        with (
            compiling(),
            llvm.create_context() as context,
            _parse(header + source, context) as module,
        ):
            if VERIFY:
                module.verify()
            return _emit_object(module, machine)
    except RuntimeError as error:
        raise BackendError(f"LLVM could not compile a kernel: {error}") from error
    finally:
        idle.append((machine, header))


def link(objects: Sequence[bytes], target: Target) -> bytes:
    """Combine object files into the stored form that `Library` loads."""
    return link_image(objects) if target.is_prelinked else pack_objects(objects)


def _unlocked(name: str) -> Any:
    """Return one of llvmlite's C functions without the global lock that it wraps each in.

    LLVM itself lets threads work at once, as long as each has its own context and target machine.
    """
    function = getattr(ffi.lib, name)
    return getattr(function, "_cfn", function)


def _parse(source: str, context: Any) -> Any:
    with ffi.OutputString() as message:
        module = _unlocked("LLVMPY_ParseAssembly")(context, source.encode(), message)
        if message:
            raise RuntimeError(str(message))
    return llvm.ModuleRef(module, context)


def _emit_object(module: Any, machine: Any) -> bytes:
    with ffi.OutputString() as message:
        buffer = _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, module, 1, message)
        if not buffer:
            raise RuntimeError(str(message))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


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
