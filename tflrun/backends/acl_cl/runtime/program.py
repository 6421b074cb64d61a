"""An executable on its device: allocated and bound once, and then launched for each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.executable import SEPARATE_LAUNCHES, Executable, LaunchEntry
from tflrun.backends.acl_cl.runtime import bound_run
from tflrun.backends.acl_cl.runtime.arena import DeviceArena
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.donation import DonatedBuffers
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork, require_own_driver
from tflrun.backends.acl_cl.runtime.launch_copies import NO_COPY, LaunchCopy
from tflrun.backends.acl_cl.runtime.transfers import EarlyTransfers, StreamTransfers, Transfers
from tflrun.backends.base import Program, Retry, Timing
from tflrun.backends.binding import BoundRun, Use
from tflrun.backends.values import Value
from tflrun.backends.weights import Block
from tflrun.errors import BackendError
from tflrun.ir.types import Array
from tflrun.log import warn

Events = tuple[list[cl.Event], list[cl.Event], list[cl.Event]]  # uploads, launches and downloads


class DeviceProgram(Program):
    def __init__(
        self,
        device: Device,
        executable: Executable,
        programs: Sequence[cl.Program],
        blocks: Sequence[Block],
    ) -> None:
        leak_after_fork(self)
        self._device, self._layout, self.launches = device, executable.arena, executable.launches
        self.arena_bytes, self.weights = self._layout.size, blocks
        self._input_bytes = sum(math.prod(p.shape) * p.dtype.itemsize for p in self._layout.inputs)
        self._transfer_kernels = programs[-1] if programs and device.traits.host_addresses else None
        with driver_errors(f"allocating {self.arena_bytes:,} bytes"):
            self._arena = DeviceArena(device, self._layout.allocations, self.arena_bytes)
            self._transfers = Transfers(device, self._arena, self._layout, self._transfer_kernels)
            self._write(0, np.zeros(self._layout.tables_start, np.uint8))  # the barrier's counter
            self._write(self._layout.tables_start, np.array(executable.tables, np.uint32))
            self._write(self._layout.stall_flag, np.zeros(128, np.uint8))
        self._has_stalled, self.overlaps_runs = False, not executable.donated
        self._donated = DonatedBuffers(device, executable.donated)
        self._idle: list[Transfers] = []
        self._bound: list[tuple[cl.Kernel, tuple[int], tuple[int]]] = []
        buffers = [*self._arena.buffers, *(block.storage for block in blocks)]
        copies: list[list[LaunchCopy]] = []
        with driver_errors("binding kernels"):
            for launch in self.launches:
                kernel = cl.Kernel(programs[launch.program], launch.name)
                arguments = [*buffers, *map(np.uint32, launch.offsets)]
                copies.append([LaunchCopy(launch, kernel, len(arguments) + n) for n in (0, 1)])
                arguments += [NO_COPY, NO_COPY] * launch.is_persistent
                for position, argument in enumerate(arguments):
                    kernel.set_arg(position, argument)
                self._donated.add_kernel(kernel, len(arguments), launch.donated)
                self._bound.append((kernel, (launch.groups * launch.threads,), (launch.threads,)))
        self._sender = copies[0][0] if copies else None
        self._fetcher = copies[-1][1] if copies else None
        self._order = _order(self.launches)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        donated = self._donated.bind(inputs)
        return [*donated, *self._results_of(inputs[len(donated) :])]

    def bind(self, use: Use) -> BoundRun | None:
        if any(port.resident for port in self._layout.outputs):
            return None
        return bound_run.bind(use, self._donated, self._results_of, self._start)

    def run_each(self, samples: Iterable[Sequence[Value]]) -> Iterator[list[Value]]:
        """Run each sample, queuing it before waiting for the last, so the device never idles."""
        finish_last = None
        for inputs in samples:
            finish = self._start(inputs)
            if finish_last:
                yield finish_last()
            finish_last = finish
        if finish_last:
            yield finish_last()

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        donated, queue = self._donated.bind(inputs), self._device.timing_queue
        with driver_errors("running"):
            for launch in self.launches:
                if launch.is_persistent:
                    self._write(launch.times, np.zeros(len(launch.phases), np.uint32))
        uploads, launched, downloads = self._execute(queue, inputs[len(donated) :], apart=True)
        zero = (uploads or launched)[0].profile.start

        def span(first: cl.Event, last: cl.Event) -> tuple[float, float]:
            start = first.profile.start
            return (start - zero) / 1e9, (last.profile.end - start) / 1e9

        timings = []
        if uploads:
            moved = self._input_bytes
            timings.append(Timing("upload", *span(uploads[0], uploads[-1]), moved_bytes=moved))
        spans: list[list[tuple[float, float]]] = [[] for _ in self.launches]
        for number, event in zip(self._order, launched, strict=True):
            spans[number].append(span(event, event))
        for launch, own in zip(self.launches, spans, strict=True):
            start, seconds = own[0][0], sum(seconds for _, seconds in own)
            for (label, kernels), share in zip(launch.phases, self._shares(launch), strict=True):
                timings.append(Timing(label, start, seconds * share, kernels))
                start += seconds * share
        moved = self._transfers.downloaded_bytes
        timings.append(Timing("download", *span(downloads[0], downloads[-1]), moved_bytes=moved))
        return [*donated, *self._transfers.results()], timings

    def _results_of(self, inputs: Sequence[Value]) -> list[Value]:
        self._execute(self._device.queue, inputs)
        return self._transfers.results()

    def _start(self, inputs: Sequence[Value]) -> Callable[[], list[Value]]:
        """Queue a run, and return the function that waits for its results."""
        with driver_errors("running"):
            queue, transfers = self._device.queue, self._idle_transfers()
            uploads, _, downloads = self._enqueue(queue, transfers, inputs, wait=False)
            queue.flush()

        def finish() -> list[Value]:
            with driver_errors("running"):
                cl.wait_for_events([*uploads, *downloads])
            if transfers.stalled:  # the flag stays set, so the repeated run reports it
                raise Retry(SEPARATE_LAUNCHES, lasting=True)
            results = transfers.results()
            self._idle.append(transfers)
            return results

        return finish

    def _idle_transfers(self) -> Transfers:
        if self._idle:
            return self._idle.pop()
        is_large = self._input_bytes >= EarlyTransfers.LEAST_BYTES
        kind = EarlyTransfers if is_large else StreamTransfers
        return kind(self._device, self._arena, self._layout, self._transfer_kernels)

    def _enqueue(
        self,
        queue: cl.CommandQueue,
        transfers: Transfers,
        inputs: Sequence[Value],
        wait: bool,
        apart: bool = False,
    ) -> Events:
        """Queue a run. With `apart`, no launch makes a transfer, so that each can be timed."""
        sender, fetcher = self._sender, self._fetcher
        if apart and sender and fetcher:
            sender.cancel()
            fetcher.cancel()
            sender = fetcher = None
        uploads = transfers.upload(queue, inputs, sender)
        fetches = fetcher and transfers.leave_download_to(fetcher)
        launched = [cl.enqueue_nd_range_kernel(queue, *self._bound[n]) for n in self._order]
        if fetches and wait:
            queue.finish()
        return uploads, launched, launched[-1:] if fetches else transfers.download(queue, wait)

    def _write(self, offset: int, content: Array) -> None:
        for event in self._arena.write(self._device.queue, offset, content.view(np.uint8)):
            event.wait()

    def _execute(
        self, queue: cl.CommandQueue, inputs: Sequence[Value], apart: bool = False
    ) -> Events:
        require_own_driver()
        try:
            events = self._enqueue(queue, self._transfers, inputs, True, apart)
            if self._transfers.stalled:
                self._restore_resident_inputs(inputs)
                cause = f"{self._device.name} did not run a launch's work-groups together"
                if not self._has_stalled:
                    warn(f"{cause}; launching its layers one by one")
                self._has_stalled = True
                raise Retry(SEPARATE_LAUNCHES, lasting=True)
        except cl.Error as error:
            raise BackendError(f"OpenCL failed while running: {error}") from error
        return events

    def _restore_resident_inputs(self, inputs: Sequence[Value]) -> None:
        """Undo a failed run's writes to the inputs that are this program's own last results.

        The run began by copying them among its inputs, where they are still intact.
        """
        for value, port in zip(inputs, self._layout.inputs, strict=True):
            self._transfers.copy_back(value, port)

    def _shares(self, launch: LaunchEntry) -> list[float]:
        """Return each phase's part of its launch's time."""
        if not launch.is_persistent:
            return [1.0]
        cycles = np.empty(len(launch.phases), np.uint32)
        self._arena.read(self._device.queue, launch.times, cycles.view(np.uint8), wait=True)
        return [float(share) for share in (cycles + 1) / (cycles + 1).sum()]


def _order(launches: Sequence[LaunchEntry]) -> list[int]:
    """Return the numbers of the launches in the order that a run queues them, loops included."""
    order: list[int] = []
    for number, launch in enumerate(launches):
        order.append(number)
        if launch.loop:
            order += order[-launch.loop.length :] * (launch.loop.repeats - 1)
    return order
