"""A process that builds OpenCL programs for its parent. `workers.py` starts it.

Its arguments are the ICD loader's path, a platform's index, and a device's index on that platform.
It reads pickled pairs of a source and its options from standard input, and answers each with a
pickled binary. Any failure ends it.
"""

import faulthandler
import os
import pickle
import sys
import time

from tflrun.backends.acl_cl.runtime.c_api import ALL_DEVICES, CApi

_IDLE_SECONDS = 5
_BUILD_SECONDS = 300


def serve(loader: str, platform: int, device: int) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a driver may print
    _exit_after(_BUILD_SECONDS)
    # NVIDIA's driver sets up hardware queues for one process at a time, and a worker uses none.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    api = CApi(loader)
    context = api.create_context(api.devices(api.platforms()[platform], ALL_DEVICES)[device])
    while True:
        _exit_after(_IDLE_SECONDS)
        source, options = pickle.load(sys.stdin.buffer)
        _exit_after(_BUILD_SECONDS)
        pickle.dump(api.build(context, source, options), answers)
        answers.flush()


def _exit_after(seconds: float) -> None:
    """Replace the deadline. It holds even while the driver or a pipe blocks."""
    faulthandler.dump_traceback_later(seconds, exit=True)


if __name__ == "__main__":
    try:
        serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    except EOFError:
        # The parent is exiting. The last process on a GPU waits for its shutdown, so be the last.
        time.sleep(0.3)
    finally:
        os._exit(0)  # the driver's exit handlers would only take time
