"""Calls llvmlite's shared library directly, with the same interface as public_api.py.

Importing `llvmlite.binding` takes about 30 ms, and it holds one global lock in every call. LLVM
itself lets threads compile at once, as long as each has its own context and target machine. These C
functions are private to llvmlite, so jit.py uses this module only with versions known to have them.
"""

import ctypes
import os
import sys
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import llvmlite
from llvmlite.utils import get_library_name

_PATH = os.path.join(llvmlite.__path__[0], "binding", get_library_name())
if sys.platform == "linux":
    # `CDLL` holds the GIL, and loading takes 10 ms, in which another thread may be planning.
    with suppress(AttributeError):
        ctypes.CDLL(None).dlopen(os.fsencode(_PATH), os.RTLD_NOW)
_library = ctypes.CDLL(_PATH)
_OUT = POINTER(c_char_p)  # receives a string that the caller must dispose of


def _declare(name: str, result: Any, *parameters: Any, slow: bool = False) -> Any:
    """Only slow functions release the GIL, since getting it back takes time."""
    prototype = ctypes.CFUNCTYPE if slow else ctypes.PYFUNCTYPE
    return prototype(result, *parameters)((f"LLVMPY_{name}", _library))


_set_command_line = _declare("SetCommandLine", None, c_char_p, c_char_p)
_dispose_string = _declare("DisposeString", None, c_char_p)
_find_target = _declare("GetTargetFromTriple", c_void_p, c_char_p, _OUT)
_create_machine = _declare(
    "CreateTargetMachine", c_void_p,
    c_void_p, c_char_p, c_char_p, c_char_p,  # target, triple, processor, features
    c_int, c_char_p, c_char_p,  # optimization level, relocation model, code model
    c_int, c_int, c_char_p,  # whether to print machine code, whether for a JIT, ABI
)  # fmt: skip
_create_layout = _declare("CreateTargetMachineData", c_void_p, c_void_p)
_format_layout = _declare("CopyStringRepOfTargetData", None, c_void_p, _OUT)
_dispose_layout = _declare("DisposeTargetData", None, c_void_p)
_create_context = _declare("ContextCreate", c_void_p)
_dispose_context = _declare("ContextDispose", None, c_void_p, slow=True)
_parse = _declare("ParseAssembly", c_void_p, c_void_p, c_char_p, _OUT, slow=True)
_emit = _declare("TargetMachineEmitToMemory", c_void_p, c_void_p, c_void_p, c_int, _OUT, slow=True)
_buffer_start = _declare("GetBufferStart", c_void_p, c_void_p)
_buffer_size = _declare("GetBufferSize", c_size_t, c_void_p)
_dispose_buffer = _declare("DisposeMemoryBuffer", None, c_void_p)

_declare("InitializeNativeTarget", None)()
_declare("InitializeNativeAsmPrinter", None)()


def set_option(option: str) -> None:
    _set_command_line(b"tflrun", option.encode())


def describe_host() -> tuple[str, str, str]:
    """Return the host's triple, its processor, and its features with commas between them."""
    names = "GetProcessTriple", "GetHostCPUName", "GetHostCPUFeatures"
    triple, processor, features = (_call(_declare(name, None, _OUT))[1] for name in names)
    return triple, processor, features


class Compiler:
    """A target machine, for one thread at a time. It is never freed."""

    def __init__(self, triple: str, cpu: str, features: str, reloc: str, codemodel: str) -> None:
        target, for_jit = _checked(_find_target, triple.encode()), codemodel == "jitdefault"
        triple += "-elf" * (for_jit and os.name == "nt")  # MCJIT loads no COFF
        names = map(str.encode, (triple, cpu, features))
        models = reloc.encode(), codemodel.encode()
        self._machine = _create_machine(target, *names, 2, *models, False, for_jit, b"")
        if not self._machine:
            raise RuntimeError(f"there is no target machine for {triple}")
        layout = _create_layout(self._machine)
        description = _call(_format_layout, layout)[1]
        _dispose_layout(layout)
        self._header = f'target triple = "{triple}" target datalayout = "{description}" '

    def compile(self, source: str) -> bytes:
        """Compile a module to an object file."""
        context = _create_context()
        try:
            module = _checked(_parse, context, (self._header + source).encode())
            buffer = _checked(_emit, self._machine, module, True)
            code = ctypes.string_at(_buffer_start(buffer), _buffer_size(buffer))
            _dispose_buffer(buffer)
            return code
        finally:
            _dispose_context(context)  # and with it the module


def _call(function: Any, *args: Any) -> tuple[Any, str]:
    """Call a function whose last parameter is `_OUT`. Return its result and that string."""
    out = c_char_p()
    result = function(*args, ctypes.byref(out))
    text = (out.value or b"").decode(errors="replace")
    _dispose_string(out)
    return result, text


def _checked(function: Any, *args: Any) -> Any:
    result, message = _call(function, *args)
    if not result:
        raise RuntimeError(message)
    return result
