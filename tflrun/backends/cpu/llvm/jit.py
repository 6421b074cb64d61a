"""Compiles LLVM IR to object files, and links them into the form that `Library` loads."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import llvmlite
from llvmlite.utils import get_library_name

from tflrun.backends.cpu.llvm.elf import link_image
from tflrun.backends.cpu.runtime.library import pack_objects
from tflrun.backends.cpu.target import Target
from tflrun.backends.pages import release_library
from tflrun.errors import BackendError
from tflrun.process_settings import SharedSettings, collector_paused

_KNOWN_VERSIONS = tuple(f"0.{minor}." for minor in range(45, 51))  # whose C API c_api.py declares
_API = "c_api" if llvmlite.__version__.startswith(_KNOWN_VERSIONS) else "public_api"
_api = importlib.import_module(f"{__package__}.{_API}")

# Loop strength reduction would take half the time, and hot loops already step their own pointers.
_OPTIONS = ["-disable-lsr"]
if _api.describe_host()[0].startswith("x86_64"):
    _OPTIONS.append("-disable-post-ra")  # a second scheduler gains nothing on out-of-order cores
_SWITCH_SECONDS = 1e-4

_idle_compilers: dict[tuple[str, ...], list[Any]] = {}  # each takes milliseconds to warm up


def describe_host() -> list[str]:
    """Return llvmlite's version, then the host's triple, its processor and each of its features."""
    triple, processor, features = _api.describe_host()
    return [llvmlite.__version__, triple, processor, *filter(None, features.split(","))]


@SharedSettings
def compiling(restore: ExitStack) -> None:
    """Tune the process for compiling, and restore its settings when the last compilation ends.

    - LLVM skips the passes in `_OPTIONS`. Its options are global, and others may use llvmlite too.
    - The GIL changes hands quickly. A background thread needs it between any two calls into LLVM,
      and would wait 5 ms each time.
    - The garbage collector is off.
    """
    for option in _OPTIONS:
        restore.callback(_api.set_option, f"{option}=false")
        _api.set_option(f"{option}=true")
    restore.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(_SWITCH_SECONDS)
    restore.enter_context(collector_paused())


def assemble(source: str, target: Target) -> bytes:
    """Compile a module to an object file. Several threads may do so at once.

    Only the code generator runs: the IR arrives vectorized, with its invariants hoisted.
    """
    options = machine_options(target)
    idle = _idle_compilers.setdefault(options, [])
    try:
        try:
            compiler = idle.pop()
        except IndexError:
            compiler = _api.Compiler(*options)
        with compiling():
            code: bytes = compiler.compile(source)
    except RuntimeError as error:
        raise BackendError(f"LLVM could not compile a kernel: {error}") from error
    idle.append(compiler)
    return code


def release_pages() -> None:
    """Drop the 60 MB of LLVM that compiling has paged in. The next compilation takes 10 ms more."""
    release_library(get_library_name())


def link(objects: Sequence[bytes], target: Target) -> bytes:
    """Combine object files into the stored form that `Library` loads."""
    return link_image(objects) if target.is_prelinked else pack_objects(objects)


def load_objects(objects: Sequence[bytes], target: Target) -> Any:
    """Link object files with MCJIT, and return the engine that holds them."""
    from tflrun.backends.cpu.llvm.public_api import Engine

    return Engine(objects, *machine_options(target))


def machine_options(target: Target) -> tuple[str, str, str, str, str]:
    """Return the triple, processor, features, relocation model and code model for a target."""
    processor = target.triple, target.processor, ",".join(target.features)
    if target.is_prelinked:
        return *processor, "pic", "small"
    # MCJIT may put constants far from the code, which its code model allows for.
    return *processor, "static" if target.is_x86 else "default", "jitdefault"
