"""Ends the process without tearing down the interpreter.

Python frees every module and object at exit, which takes about 4 ms once NumPy is loaded, and
an OpenCL driver then releases the GPU piece by piece. The system reclaims both anyway, and every
file that tflrun writes is closed by then.
"""

import atexit
import os
import sys


def exit_quickly(status: int) -> None:
    """Run the exit handlers, flush the output and exit. Return instead if that is not enough."""
    threading = sys.modules.get("threading")
    if threading and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        return
    # A plugin may rely on finalizers, or leave files open.
    if "tflrun.plugins" in sys.modules or sys.getprofile() or sys.gettrace():
        return
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):  # a stream is missing, broken or closed
        return
    os._exit(status)
