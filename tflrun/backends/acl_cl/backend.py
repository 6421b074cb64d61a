"""The `acl_cl` row of the backend table."""

from tflrun.backends.acl_cl.codegen.selection import Chooser, Selector
from tflrun.backends.acl_cl.runtime.devices import Device
from tflrun.backends.acl_cl.runtime.program import DeviceProgram
from tflrun.backends.acl_cl.schedule import schedule
from tflrun.backends.acl_cl.transforms.narrow import narrowed
from tflrun.backends.acl_cl.transforms.split import with_long_reductions_split
from tflrun.backends.acl_cl.tuning_store import TuningStore
from tflrun.backends.base import Backend, Precision
from tflrun.ir.expr import walk
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.types import FLOAT64


class OpenCL(Backend):
    name = "acl_cl"
    shares_host_memory = False

    def __init__(self, device: Device, precision: Precision = "float32") -> None:
        self.device, self.precision = device, precision
        self.device_name = device.name
        self.tuning = TuningStore(device.name)

    def refusal(self, kernel: Kernel) -> str | None:
        buffers = (*kernel.reads, *kernel.writes)
        if max(buffer.nbytes for buffer in buffers) > self.device.handle.max_mem_alloc_size:
            return "a tensor is larger than the device allows"
        if not self.device.traits.has_float64:
            types = {b.dtype for b in buffers} | {expr.dtype for expr in walk(kernel.expressions)}
            if FLOAT64 in types:
                return "it needs float64, which the device lacks"
        return None

    def compile(self, segment: Segment, choose: Chooser | None = None) -> DeviceProgram:
        traits = self.device.traits
        if self.precision == "float16":
            segment = narrowed(segment)
        kernels = with_long_reductions_split(segment.kernels, traits)
        selector = Selector(choose or self.tuning.choose)
        return DeviceProgram(self.device, segment, schedule(kernels, traits, selector))
