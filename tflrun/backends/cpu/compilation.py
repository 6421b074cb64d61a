"""Makes a segment's executable: gets its binary from the cache or the code generator, and binds
that to packed weights, packing only those that no other program has."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from tflrun import records
from tflrun.backends import pages
from tflrun.backends.base import RunPasses
from tflrun.backends.cpu.executable import (
    ARENA,
    FIRST_BUFFER,
    IN_FILE,
    RECORD_TYPES,
    Binary,
    Executable,
    Packing,
    Port,
    Variant,
)
from tflrun.backends.cpu.fingerprint import compiler_digest, fingerprint
from tflrun.backends.cpu.runtime.program import LoadedBinary
from tflrun.backends.cpu.target import Target
from tflrun.backends.weights import Block, BlockLayout, WeightCache, cancel_prefault
from tflrun.cache import DiskCache, cache_key
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.sizes import hint, is_free
from tflrun.ir.types import Array, Shape

_MOST_REALIGNED_BYTES = 1 << 17  # a larger constant that needs no packing is read from the file


class Compilation:
    def __init__(
        self, segment: Segment, weights: WeightCache, target: Target, threads: int, variant: Variant
    ) -> None:
        self._segment, self._weights = segment, weights
        self._target, self._threads, self._variant = target, threads, variant
        self._digest, buffers = fingerprint(segment)
        self._cells = {buffer: FIRST_BUFFER + number for number, buffer in enumerate(buffers)}
        self._constants = {c: b.data for b, c in self._cells.items() if b.data is not None}
        self._keys = {cell: weights.key_of(data) for cell, data in self._constants.items()}
        self._known_packings: dict[int, dict[str, Packing]] = {
            cell: block.layout.packings[key]
            for cell in self._constants
            if (block := weights.find(key := self._packing_key(cell)))
        }

    def executable(self, run_passes: RunPasses) -> tuple[Executable, list[Block]]:
        """Return the executable, and its blocks of weights, which last only while they are held."""
        binary = self._binary(run_passes)
        blocks: dict[Block, int] = {}
        bindings = []
        for cell, block, offset in self._bind_weights(binary):
            bindings.append(
                (cell, blocks.setdefault(block, len(blocks)) if block else IN_FILE, offset)
            )
        cancel_prefault(self._weights.file)
        segment = self._segment
        executable = Executable(
            binary,
            tuple(self._port(buffer, (buffer.size,)) for buffer in segment.inputs),
            tuple(
                self._port(v.buffer, v.shape, v.buffer in segment.resident) for v in segment.outputs
            ),
            tuple(block.layout for block in blocks),
            tuple(bindings),
            len(segment.donated),
        )
        return executable, list(blocks)

    def source(self, run_passes: RunPasses) -> str:
        return self._generate(run_passes)[1]

    def _port(self, buffer: Buffer, shape: Shape, resident: bool = False) -> Port:
        hints = tuple(map(hint, shape))
        return Port(self._cells[buffer], hints, buffer.dtype, resident, is_free(*shape))

    def _binary(self, run_passes: RunPasses) -> Binary:
        if self._segment.sizes:  # only generating its code finds all the conditions on them
            return self._generate(run_passes)[0]
        options = (self._target, self._threads, self._variant, self._weights.several_signatures)
        key = cache_key(self._digest, repr((options, self._known_packings)), compiler_digest())
        cache = DiskCache("cpu")
        if (stored := cache.get(key)) is not None:
            binary: Binary = records.decode(stored, RECORD_TYPES)
            return binary
        binary = self._generate(run_passes)[0]
        cache.put(key, records.encode(binary))
        return binary

    def _generate(self, run_passes: RunPasses) -> tuple[Binary, str]:
        # Late, so that a hit in the cache never imports the code generator.
        from tflrun.backends.cpu.codegen import generate
        from tflrun.backends.cpu.transforms.rewriter import Context

        known = self._known_packings
        packings = {buffer: dict(known[c]) for buffer, c in self._cells.items() if c in known}
        several = self._weights.several_signatures
        context = Context(self._target, self._variant, self._threads, several, packings)
        return generate(self._segment, run_passes, context, self._cells)

    def _bind_weights(self, binary: Binary) -> Iterator[tuple[int, Block | None, int]]:
        """Yield the cell of each weight that runs read, its block or None, and its offset."""
        keys: dict[int, str] = {}
        sizes: dict[str, int] = {}
        for weight in binary.packed:
            key = cache_key(weight.recipe, *(self._keys[cell] for cell in weight.constants))[:32]
            keys[weight.cell], sizes[key] = key, weight.size
        for cell in dict.fromkeys(cell for phase in binary.phases for cell in phase.constants):
            data = self._constants[cell]
            offset = self._weights.file.offset_of(data)
            in_place = cell in binary.streamed or data.nbytes > _MOST_REALIGNED_BYTES
            if offset is not None and in_place:
                yield cell, None, offset
            else:
                keys[cell], sizes[self._keys[cell]] = self._keys[cell], data.nbytes
        homes = {key: block for key in sizes if (block := self._weights.find(key))}
        if missing := {key: size for key, size in sizes.items() if key not in homes}:
            packings = {self._packing_key(cell): chosen for cell, chosen in binary.packings.items()}
            layout = BlockLayout.of(missing, packings)
            new = self._weights.block(layout, partial(self._pack, binary, keys, homes, layout))
            homes |= dict.fromkeys(missing, new)
        for cell, key in keys.items():
            yield cell, homes[key], homes[key].layout.offsets[key]

    def _pack(
        self,
        binary: Binary,
        keys: dict[int, str],
        homes: dict[str, Block],
        layout: BlockLayout,
        content: Array,
    ) -> None:
        """Fill a new block: copy the plain constants, and run the setup phases that it needs."""
        loaded, arena = (
            LoadedBinary(binary, self._threads),
            pages.allocate(binary.setup_arena_bytes),
        )
        loaded.cells[ARENA] = arena.ctypes.data
        for cell, key in keys.items():
            block = homes.get(key)
            place = (
                block.storage[block.layout.offsets[key] :]
                if block
                else content[layout.offsets[key] :]
            )
            loaded.cells[cell] = place.ctypes.data
            if cell in self._constants and not block:
                data = np.ascontiguousarray(self._constants[cell]).view(np.uint8)
                place[: data.size] = data
        needed = {n for w in binary.packed if keys[w.cell] not in homes for n in w.phases}
        for number in sorted(needed):
            originals = {
                c: np.ascontiguousarray(self._constants[c]) for c in binary.setup[number].constants
            }
            for cell, original in originals.items():
                loaded.cells[cell] = original.ctypes.data
            loaded.run_phase(number)
            for original in originals.values():  # so that both forms are never resident in full
                pages.release(original)

    def _packing_key(self, cell: int) -> str:
        return f"packing of {self._keys[cell]}"
