"""A segment on a device: allocated, built and bound once, then replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.codegen import sources
from tflrun.backends.acl_cl.codegen.launches import Launch, plan_launches
from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.runtime.binaries import build_programs
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork, require_own_driver
from tflrun.backends.acl_cl.runtime.transfers import EarlyTransfers, Transfers
from tflrun.backends.acl_cl.schedule import Wave, chains
from tflrun.backends.base import Program, Timing, Value
from tflrun.errors import BackendError
from tflrun.ir.kernel import Segment
from tflrun.log import warn


class DeviceProgram(Program):
    def __init__(self, device: Device, segment: Segment, waves: Sequence[Wave]) -> None:
        self.waves = waves
        leak_after_fork(self)
        self._device, self._segment = device, segment
        self._memory = memory = MemoryMap(segment, waves)
        self.memory_bytes = memory.arena_bytes + memory.constant_bytes
        with driver_errors(f"allocating {self.memory_bytes:,} bytes"):
            self._arena = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, memory.arena_bytes)
            self._constants = cl.Buffer(
                device.context, cl.mem_flags.READ_ONLY, memory.constant_bytes or 1
            )
            self._transfers = Transfers(device, self._arena, segment, memory)
            self._clear_barrier()
            for buffer, offset in memory.offsets.items():
                if buffer.data is not None:
                    cl.enqueue_copy(device.queue, self._constants, buffer.data, dst_offset=offset)
        self._idle: list[Transfers] = []
        self._bind(device.traits.resident)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        self._execute(self._device.queue, inputs)
        return self._transfers.results()

    def run_each(self, samples: Iterable[Sequence[Value]]) -> Iterator[list[Value]]:
        """Each run is queued before the last is waited for, so the device never idles."""
        finish_last = None
        with driver_errors("running"):
            for inputs in samples:
                finish = self._start(inputs)
                if finish_last:
                    yield finish_last()
                finish_last = finish
            if finish_last:
                yield finish_last()

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        uploads, launched, download = self._execute(self._device.timing_queue, inputs)
        zero = (uploads or launched)[0].profile.start

        def span(first: cl.Event, last: cl.Event) -> tuple[float, float]:
            return (first.profile.start - zero) / 1e9, (
                last.profile.end - first.profile.start
            ) / 1e9

        timings = []
        if uploads:
            moved = sum(buffer.nbytes for buffer in self._segment.inputs)
            timings.append(Timing("upload", *span(uploads[0], uploads[-1]), moved_bytes=moved))
        for launch, event in zip(self.launches, launched, strict=True):
            start, seconds = span(event, event)
            for wave, share in zip(launch.chain, self._shares(launch), strict=True):
                label = "+".join(task.kernel.kind for task in wave.tasks)
                kernels = tuple(task.kernel for task in wave.tasks)
                timings.append(Timing(label, start, seconds * share, kernels))
                start += seconds * share
        moved = self._transfers.downloaded_bytes
        timings.append(Timing("download", *span(download, download), moved_bytes=moved))
        return self._transfers.results(), timings

    def _start(self, inputs: Sequence[Value]) -> Callable[[], list[Value]]:
        """Queues a run, and returns what waits for its results."""
        queue, transfers = self._device.queue, self._idle_transfers()
        uploads = transfers.upload(queue, inputs)
        self._launch(queue)
        download = transfers.download(queue, wait=False)
        queue.flush()

        def finish() -> list[Value]:
            cl.wait_for_events([*uploads, download])
            results = self.run(inputs) if transfers.stalled else transfers.results()
            self._idle.append(transfers)
            return results

        return finish

    def _idle_transfers(self) -> Transfers:
        if self._idle:
            return self._idle.pop()
        size = sum(buffer.nbytes for buffer in self._segment.inputs)
        kind = EarlyTransfers if size >= EarlyTransfers.LEAST_BYTES else Transfers
        return kind(self._device, self._arena, self._segment, self._memory)

    def _launch(self, queue: cl.CommandQueue) -> list[cl.Event]:
        return [cl.enqueue_nd_range_kernel(queue, *bound) for bound in self._bound]

    def _execute(
        self, queue: cl.CommandQueue, inputs: Sequence[Value]
    ) -> tuple[list[cl.Event], list[cl.Event], cl.Event]:
        require_own_driver()
        try:
            uploads = self._transfers.upload(queue, inputs)
            while True:
                launched = self._launch(queue)
                download = self._transfers.download(queue)
                if not self._transfers.stalled:
                    return uploads, launched, download
                self._leave_residence()
        except cl.Error as error:
            raise BackendError(f"OpenCL failed while running: {error}") from error

    def _leave_residence(self) -> None:
        """The inputs are still in place, so the run can be repeated."""
        warn(
            f"{self._device.name} did not run a chain's work-groups together;"
            " launching its layers one by one"
        )
        self._clear_barrier()
        self._bind(resident=False)

    def _clear_barrier(self) -> None:
        for offset in (self._memory.counter, self._memory.stalled):
            cl.enqueue_copy(
                self._device.queue, self._arena, np.zeros(32, np.uint32), dst_offset=offset
            )

    def _bind(self, resident: bool) -> None:
        device = self._device
        self.launches = plan_launches(
            chains(self.waves, resident), self._memory, device.traits.units
        )
        batches = sources.batches(self.launches, device.traits)
        built = build_programs(device, [sources.program_source(b, device.traits) for b in batches])
        pairs = zip(batches, built, strict=True)
        programs = {launch.name: program for batch, program in pairs for launch in batch}
        self._bound: list[tuple[cl.Kernel, tuple[int], tuple[int]]] = []
        with driver_errors("binding kernels"):
            for launch in self.launches:
                kernel = cl.Kernel(programs[launch.name], launch.name)
                offsets = map(np.uint32, launch.offsets)
                arguments: list[cl.Buffer | np.uint32] = [self._arena, self._constants, *offsets]
                for position, argument in enumerate(arguments):
                    kernel.set_arg(position, argument)
                self._bound.append((kernel, (launch.groups * launch.threads,), (launch.threads,)))

    def _shares(self, launch: Launch) -> list[float]:
        """Each wave's part of its launch's time."""
        if not launch.is_resident:
            return [1.0]
        stamps = np.empty(len(launch.chain) + 1, np.uint32)
        cl.enqueue_copy(self._device.queue, stamps, self._arena, src_offset=launch.stamps)
        cycles = np.diff(stamps).astype(float)
        return [float(share) for share in cycles / cycles.sum()]
