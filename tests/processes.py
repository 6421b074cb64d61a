"""Runs Python in a process of its own, to which a test can do real harm."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Lines to start a script with.
DISK_FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
# Python ignores the signal for a file that grows past its limit. Otherwise it kills, mid-write.
KILLED_AT_BYTE = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""
# Without its capabilities, root is bound by permissions too.
UNPRIVILEGED = """
import ctypes
assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)())
"""


def start(*scripts, **variables):
    kept = {name: value for name, value in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-B", "-c", "\n".join(map(textwrap.dedent, scripts))],
        env={**kept, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its status, output and errors."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, out, err


def run(*scripts, **variables):
    return finish(start(*scripts, **variables))
