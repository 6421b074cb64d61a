"""Makes the standard streams on Windows behave as they do elsewhere."""

import io
import os
import sys

_VIRTUAL_TERMINAL_PROCESSING = 4


def prepare_streams() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if not stream.isatty():
            # Python would use the system's code page, which has few of the world's characters.
            if not os.environ.get("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        elif stream.writable():
            _enable_styles(stream.fileno())


def _enable_styles(descriptor: int) -> None:
    """Ask a console to obey escape sequences. By default it prints them."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        console, mode = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_uint32()
        kernel32 = ctypes.windll.kernel32
        if kernel32.GetConsoleMode(console, ctypes.byref(mode)):
            kernel32.SetConsoleMode(console, mode.value | _VIRTUAL_TERMINAL_PROCESSING)
