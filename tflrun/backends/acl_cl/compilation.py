"""Makes a segment's executable: schedules it, places its buffers, and builds its programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyopencl as cl

from tflrun import records
from tflrun.backends.acl_cl.codegen import sources
from tflrun.backends.acl_cl.codegen.launches import Launch, plan_launches, table_bytes
from tflrun.backends.acl_cl.codegen.routine import template
from tflrun.backends.acl_cl.codegen.selection import Chooser, Selector
from tflrun.backends.acl_cl.executable import Executable, LaunchEntry
from tflrun.backends.acl_cl.grouping import group_into_launches
from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.prologues import Prefaced
from tflrun.backends.acl_cl.runtime.binaries import binary_key, build_programs, largest_group
from tflrun.backends.acl_cl.runtime.devices import Device
from tflrun.backends.acl_cl.runtime.parallel_build import build_ahead
from tflrun.backends.acl_cl.runtime.program import DeviceProgram
from tflrun.backends.acl_cl.runtime.workers import room_for_workers
from tflrun.backends.acl_cl.schedule import schedule
from tflrun.backends.weights import Block, BlockLayout, WeightCache
from tflrun.cores import usable_cores
from tflrun.errors import BackendError
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.types import Array
from tflrun.process_settings import is_single_run

_MOST_SHARED_BLOCKS = 8  # each is an argument of every launch; weights in any others are copied
_MOST_PACKERS = 4  # NumPy releases the GIL, and the other cores build programs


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
        self._segment, self._device, self._weights = segment, device, weights
        self._selector, self._persistent = Selector(choose, weights), persistent
        self._group_limits: dict[int, int] = {}
        self.sources: list[str]
        self._generate()

    def start(self) -> Callable[[], DeviceProgram]:
        """Have worker processes build the code, and return `program`, which first waits for them.

        The weights are uploaded now, so that the next compilation can share them.
        """
        builds = build_ahead(self._device, self.sources)
        self._uploaded = self._blocks()  # the cache of weights does not keep them alive

        def finish() -> DeviceProgram:
            for build in builds:
                build.join()
            return self.program()

        return finish

    def program(self) -> DeviceProgram:
        """Build the code. It is generated again while any kernel refuses its work-group."""
        device = self._device
        while True:
            with ThreadPoolExecutor(1) as packer:
                packing = packer.submit(self._blocks)
                programs = build_programs(device, self.sources)
            blocks = packing.result()
            if not self._lower_group_limits(programs):
                break
            self._generate()
        numbers = {launch.name: n for n, batch in enumerate(self._batches) for launch in batch}
        executable = Executable(
            tuple(binary_key(device, source) for source in self.sources),
            tuple(_entry(launch, numbers) for launch in self.launches),
            self._memory.arena,
            tuple(self._layouts),
            tuple((v.shape, v.dtype) for v in self._segment.outputs[: len(self._segment.donated)]),
            tuple(word for launch in self.launches for word in launch.table),
            self._is_provisional,
        )
        program = DeviceProgram(device, executable, programs, blocks)
        program.executable = records.encode(executable)
        return program

    def _generate(self) -> None:
        segment, traits = self._segment, self._device.traits
        self.phases = schedule(segment, traits, self._selector, self._group_limits)
        constants = self._place_constants()
        blocks = len(self._layouts)
        persistent = self._persistent and traits.persistent
        groups = usual = group_into_launches(self.phases, persistent)
        if persistent and is_single_run():
            groups = group_into_launches(self.phases, persistent, room_for_workers(self._device))
        self._is_provisional = len(groups) > len(usual)
        self._memory = MemoryMap(
            segment, self.phases, constants, blocks, traits.allocation_bytes, table_bytes(groups)
        )
        if (count := len(self._memory.arena.allocations) + blocks) > traits.allocations:
            raise BackendError(
                f"the model needs {count} allocations of up to {traits.allocation_bytes:,} bytes, "
                f"and a kernel on {self._device.name} can be given {traits.allocations}"
            )
        self.launches = plan_launches(groups, self._memory, traits.units)
        self._batches = sources.batches(self.launches, traits)
        weight_bytes = sum(buffer.nbytes for buffer in constants)
        self.sources = [
            sources.program_source(batch, traits, weight_bytes) for batch in self._batches
        ]
        if traits.host_addresses and self.sources:
            self.sources[-1] += template("transfer")

    def _lower_group_limits(self, programs: Sequence[cl.Program]) -> bool:
        """Note the launches whose work-groups are too large, and return whether there are any.

        On Mali and Adreno, a kernel that takes many registers allows fewer work-items than the
        device does. Only the built kernel can say so.
        """
        allowed = {
            launch.name: max(largest_group(self._device, program, launch.name), 1)
            for program, batch in zip(programs, self._batches, strict=True)
            for launch in batch
        }
        refused = [launch for launch in self.launches if launch.threads > allowed[launch.name]]
        for launch in refused:
            threads = 1 << (allowed[launch.name].bit_length() - 1)
            self._group_limits |= {routine.kernel.origin: threads for routine in launch.routines}
        return bool(refused)

    def _blocks(self) -> list[Block]:
        """Return the blocks of weights, after packing and uploading the new ones."""
        return self._shared + [
            self._weights.block(layout, partial(self._pack, layout), self._device.upload)
            for layout in self._layouts[len(self._shared) :]
        ]

    def _place_constants(self) -> dict[Buffer, tuple[int, int]]:
        """Return each constant's block and offset. Those that no block has yet make new ones.

        They go there in the order of their first use, so that a phase can prefetch one range.
        """
        used = (b for phase in self.phases for b in phase.buffers if b.data is not None)
        keys = {buffer: self._selector.key_of(buffer) for buffer in dict.fromkeys(used)}
        homes: dict[str, int] = {}
        self._shared: list[Block] = []
        self._missing: dict[str, Buffer] = {}
        for buffer, key in keys.items():
            block = self._weights.find(key)
            if block and block not in self._shared and len(self._shared) < _MOST_SHARED_BLOCKS:
                self._shared.append(block)
            if block and block in self._shared:
                homes[key] = self._shared.index(block)
            else:
                self._missing[key] = buffer
        self._layouts = [block.layout for block in self._shared]
        sizes = {key: buffer.nbytes for key, buffer in self._missing.items()}
        for layout in _in_blocks(sizes, self._device.traits.allocation_bytes):
            homes |= dict.fromkeys(layout.offsets, len(self._layouts))
            self._layouts.append(layout)
        return {b: (homes[key], self._layouts[homes[key]].offsets[key]) for b, key in keys.items()}

    def _pack(self, layout: BlockLayout, content: Array) -> None:
        def pack_one(key: str) -> None:
            buffer, offset = self._missing[key], layout.offsets[key]
            data = self._selector.content_of(buffer)
            np.copyto(content[offset:][: buffer.nbytes].view(data.dtype).reshape(data.shape), data)

        with ThreadPoolExecutor(min(usable_cores(), _MOST_PACKERS)) as pool:
            list(pool.map(pack_one, layout.offsets))


def _in_blocks(sizes: Mapping[str, int], limit: int) -> list[BlockLayout]:
    """Lay weights out in order, and start a new block wherever one would pass the limit."""
    blocks: list[dict[str, int]] = []
    room = 0
    for key, size in sizes.items():
        padded = BlockLayout.of({key: size}).size
        if padded > room:
            blocks.append({})
            room = limit
        blocks[-1][key], room = size, room - padded
    return [BlockLayout.of(block) for block in blocks]


def _entry(launch: Launch, programs: Mapping[str, int]) -> LaunchEntry:
    phases = tuple(
        (
            "+".join(routine.kernel.kind for routine in phase.routines),
            tuple(dict.fromkeys(n for routine in phase.routines for n in _origins(routine.kernel))),
        )
        for phase in launch.phases
    )
    return LaunchEntry(
        programs[launch.name],
        launch.name,
        launch.groups,
        launch.threads,
        tuple(launch.offsets),
        launch.times,
        phases,
        tuple(launch.donated),
        None if launch.is_persistent else launch.phases[0].loop,
    )


def _origins(kernel: Kernel) -> list[int]:
    prologue = kernel.prologue if isinstance(kernel, Prefaced) else ()
    return [each.origin for each in (*prologue, kernel)]
