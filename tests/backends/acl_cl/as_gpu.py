"""A plugin that makes any OpenCL device pass for a small GPU, so that it runs a GPU's tilings.

tflrun test CASES --backend acl_cl --plugin tests/backends/acl_cl/as_gpu.py
"""

from dataclasses import replace

from tflrun.backends.acl_cl.runtime import devices

_own_traits = devices._traits
devices._traits = lambda device: replace(_own_traits(device), is_gpu=True, units=8)
