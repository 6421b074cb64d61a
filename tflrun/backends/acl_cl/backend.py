"""The `acl_cl` backend. Loading an executable imports neither the IR nor the code generator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tflrun import records
from tflrun.backends.acl_cl.executable import RECORD_TYPES, SEPARATE_LAUNCHES
from tflrun.backends.acl_cl.runtime.binaries import load_programs
from tflrun.backends.acl_cl.runtime.devices import Device
from tflrun.backends.acl_cl.runtime.program import DeviceProgram
from tflrun.backends.acl_cl.tuning_store import TuningStore
from tflrun.backends.base import Backend, Precision, RunPasses
from tflrun.backends.weights import WeightCache
from tflrun.cache import StaleExecutable
from tflrun.ir.types import FLOAT64
from tflrun.process_settings import is_single_run

if TYPE_CHECKING:
    from tflrun.backends.acl_cl.codegen.selection import Chooser
    from tflrun.backends.acl_cl.compilation import Compilation
    from tflrun.ir.kernel import Kernel, Segment

_LEAST_OPERATORS_FOR_WORKERS = 32  # a smaller model seldom needs more than one program


class OpenCL(Backend):
    name = "acl_cl"
    source_suffix = ".cl"
    runs_attention = runs_counted_loops = True

    def __init__(self, device: Device, precision: Precision = "float32") -> None:
        self.device, self.precision = device, precision
        self.device_name, self.address_space = device.name, device.handle
        self.tuning = TuningStore(device.name)
        self.identity = repr((device.identity, device.traits, self.tuning.digest))

    def refusal(self, kernel: Kernel) -> str | None:
        if kernel.kind == "sequential":
            return "it is sequential work"
        buffers, traits = (*kernel.reads, *kernel.writes), self.device.traits
        if max(buffer.nbytes for buffer in buffers) > traits.allocation_bytes:
            return "a tensor is larger than the device allows"
        if len(buffers) >= traits.offsets:
            return "it has more operands than a kernel may take on this device"
        if not traits.has_float64:
            from tflrun.ir.expr import walk

            types = {b.dtype for b in buffers} | {expr.dtype for expr in walk(kernel.expressions)}
            if FLOAT64 in types:
                return "it needs float64, which the device lacks"
        return None

    def prepare_to_compile(self, operators: int) -> None:
        if self.device.traits.is_gpu and operators >= _LEAST_OPERATORS_FOR_WORKERS:
            from tflrun.backends.acl_cl.runtime.workers import start_workers

            start_workers(self.device)

    def compile(
        self, segment: Segment, run_passes: RunPasses, weights: WeightCache, variant: str = ""
    ) -> DeviceProgram:
        return self.compilation(segment, run_passes, weights, variant).program()

    def start_compiling(
        self, segment: Segment, run_passes: RunPasses, weights: WeightCache
    ) -> Callable[[], DeviceProgram] | None:
        if not self.device.traits.is_gpu:
            return None
        return self.compilation(segment, run_passes, weights).start()

    def load(self, executable: bytes, weights: WeightCache) -> DeviceProgram:
        decoded = records.decode(executable, RECORD_TYPES)
        if decoded.is_provisional and not is_single_run():
            raise StaleExecutable
        blocks = [weights.block(layout, upload=self.device.upload) for layout in decoded.blocks]
        return DeviceProgram(
            self.device, decoded, load_programs(self.device, decoded.programs), blocks
        )

    def sources(self, segment: Segment, run_passes: RunPasses, weights: WeightCache) -> list[str]:
        return self.compilation(segment, run_passes, weights).sources

    def compilation(
        self,
        segment: Segment,
        run_passes: RunPasses,
        weights: WeightCache,
        variant: str = "",
        choose: Chooser | None = None,
    ) -> Compilation:
        """Generate a segment's code. `choose` picks the tilings in place of the tuning file."""
        from tflrun.backends.acl_cl.compilation import Compilation

        # A barrier that stalls makes the run repeat, which an update in place rules out.
        persistent = variant != SEPARATE_LAUNCHES and not segment.updates_in_place
        segment = run_passes(segment, self)
        return Compilation(segment, self.device, weights, choose or self.tuning.choose, persistent)
