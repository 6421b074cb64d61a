"""Makes a segment's executable: schedules it, places its buffers, and builds its programs."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tflrun import records
from tflrun.backends.acl_cl.codegen import sources
from tflrun.backends.acl_cl.codegen.launches import Launch, plan_launches
from tflrun.backends.acl_cl.codegen.selection import Chooser, Selector
from tflrun.backends.acl_cl.executable import Executable, LaunchEntry
from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.runtime.binaries import binary_key, build_programs
from tflrun.backends.acl_cl.runtime.devices import Device
from tflrun.backends.acl_cl.runtime.program import DeviceProgram
from tflrun.backends.acl_cl.schedule import group_into_launches, schedule
from tflrun.backends.weights import Block, BlockLayout, WeightCache
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.types import Array

_MOST_SHARED_BLOCKS = 8  # each is an argument of every launch; weights in any others are copied


class Compilation:
    """With `persistent`, a launch may hold many phases, if the device allows that."""

    def __init__(
        self,
        segment: Segment,
        device: Device,
        weights: WeightCache,
        choose: Chooser,
        persistent: bool,
    ) -> None:
        self._device, self._weights = device, weights
        traits, self._selector = device.traits, Selector(choose, weights)
        self.phases = schedule(segment.kernels, traits, self._selector)
        self._shared: list[Block] = []
        self._missing: dict[str, Buffer] = {}
        constants = self._place_constants()
        self._memory = MemoryMap(segment, self.phases, constants, len(self._layouts))
        groups = group_into_launches(self.phases, persistent and traits.persistent)
        self.launches = plan_launches(groups, self._memory, traits.units)
        self._batches = sources.batches(self.launches, traits)
        self.sources = [sources.program_source(batch, traits) for batch in self._batches]

    def program(self) -> DeviceProgram:
        device = self._device
        with ThreadPoolExecutor(1) as packer:
            blocks = packer.submit(self._blocks)
            programs = build_programs(device, self.sources)
        numbers = {launch.name: n for n, batch in enumerate(self._batches) for launch in batch}
        executable = Executable(
            tuple(binary_key(device, source) for source in self.sources),
            tuple(_entry(launch, numbers) for launch in self.launches),
            self._memory.arena,
            tuple(self._layouts),
        )
        program = DeviceProgram(device, executable, programs, blocks.result())
        program.executable = records.encode(executable)
        return program

    def _blocks(self) -> list[Block]:
        """Return the blocks of weights, after packing and uploading the new one."""
        if not self._missing:
            return self._shared
        layout, upload = self._layouts[-1], self._device.upload
        return [*self._shared, self._weights.block(layout, partial(self._pack, layout), upload)]

    def _place_constants(self) -> dict[Buffer, tuple[int, int]]:
        """Return each constant's block and offset. Those that no block has yet make a new one.

        They go there in the order of their first use, so that a phase can prefetch one range.
        """
        used = (b for phase in self.phases for b in phase.buffers if b.data is not None)
        keys = {buffer: self._selector.key_of(buffer) for buffer in dict.fromkeys(used)}
        homes: dict[str, int] = {}
        for buffer, key in keys.items():
            block = self._weights.find(key)
            if block and block not in self._shared and len(self._shared) < _MOST_SHARED_BLOCKS:
                self._shared.append(block)
            if block and block in self._shared:
                homes[key] = self._shared.index(block)
            else:
                self._missing[key] = buffer
        self._layouts = [block.layout for block in self._shared]
        if self._missing:
            homes |= dict.fromkeys(self._missing, len(self._layouts))
            self._layouts.append(BlockLayout.of({k: b.nbytes for k, b in self._missing.items()}))
        return {b: (homes[key], self._layouts[homes[key]].offsets[key]) for b, key in keys.items()}

    def _pack(self, layout: BlockLayout, content: Array) -> None:
        for key, buffer in self._missing.items():
            data = self._selector.content_of(buffer)
            place = content[layout.offsets[key] :][: buffer.nbytes]
            np.copyto(place.view(data.dtype).reshape(data.shape), data)


def _entry(launch: Launch, programs: Mapping[str, int]) -> LaunchEntry:
    phases = tuple(
        (
            "+".join(routine.kernel.kind for routine in phase.routines),
            tuple(routine.kernel.origin for routine in phase.routines),
        )
        for phase in launch.phases
    )
    size = (launch.groups, launch.threads)
    return LaunchEntry(
        programs[launch.name], launch.name, *size, tuple(launch.offsets), launch.stamps, phases
    )
