"""Checks the copies that a persistent launch makes itself. PoCL cannot run such a launch."""

from unittest.mock import patch

import numpy as np
import pyopencl as cl
import pytest

from tflrun.backends.acl_cl.runtime.mirror import Mirror
from tflrun.backends.base import Retry


def _with_oclgrind_addresses(init):
    """Oclgrind has addresses of its own, and lets no kernel use mapped memory."""

    def patched(mirror, device, *arguments):
        init(mirror, device, *arguments)
        if "Oclgrind" in device.name:
            mirror.content = np.zeros_like(mirror.content)
            shared = cl.mem_flags.USE_HOST_PTR
            mirror._pinned = cl.Buffer(device.context, shared, hostbuf=mirror.content)
            source = "kernel void tell(global ulong* p) { *p = (ulong)p; }"
            tell = cl.Program(device.context, source).build().tell
            tell(device.queue, (1,), None, mirror._pinned)
            device.queue.finish()
            mirror.address = int(mirror.content[:8].view(np.uint64)[0])

    return patched


def check_launch_copies(sketch, backend):
    with patch.object(Mirror, "__init__", _with_oclgrind_addresses(Mirror.__init__)):
        program = sketch.compiled(backend).program
        samples = [[x * n for x in sketch.arrays.values()] for n in (1, 2, 3)]
        expected = [program.profile(sample)[0] for sample in samples]  # which transfers apart
        assert not np.array_equal(expected[0], expected[1])
        with patch.multiple(Mirror, send=None, fetch=None):
            assert np.array_equal(list(map(program.run, samples)), expected)
            assert np.array_equal(list(program.run_each(samples)), expected)
        assert np.array_equal(program.profile(samples[0])[0], expected[0])

        program._write(0, np.array([1 << 31], np.uint32))  # the mark that a stall leaves
        with pytest.raises(Retry):
            program.run(samples[0])
