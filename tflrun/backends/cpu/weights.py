"""Gives a binary's weights their places in blocks, and runs its setup to pack the missing ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tflrun.backends import pages
from tflrun.backends.cpu.executable import ARENA, Binary, Executable, WeightGroup
from tflrun.backends.cpu.runtime.program import LoadedBinary
from tflrun.backends.weights import Block, BlockLayout, WeightCache
from tflrun.ir.types import Array


class WeightBinder:
    """Collects a program's blocks, which last only while they are held."""

    def __init__(
        self, binary: Binary, cache: WeightCache, threads: int, blocks: Sequence[Block] = ()
    ) -> None:
        self._binary, self._cache, self._threads = binary, cache, threads
        self.blocks = list(blocks)

    def bind(
        self, group: WeightGroup, constants: Mapping[int, Array], store: bool
    ) -> list[tuple[int, int, int]]:
        """Return each weight's cell, the number of its block, and its offset.

        `constants` are what the weights are made from, by cell. With `store`, a block that had to
        be packed goes to the cache on disk.
        """
        homes = {key: block for key in group.sizes if (block := self._cache.find(key))}
        if missing := {key: size for key, size in group.sizes.items() if key not in homes}:
            layout = BlockLayout.of(missing, group.packings)
            pack = partial(self._pack, group.keys, constants, homes, layout)
            homes |= dict.fromkeys(missing, self._cache.block(layout, pack, store=store))
        self.blocks = list(dict.fromkeys([*self.blocks, *homes.values()]))
        return [
            (cell, self.blocks.index(homes[key]), homes[key].layout.offsets[key])
            for cell, key in group.keys.items()
        ]

    def bind_deferred(self, executable: Executable, store: bool) -> Executable:
        """Return the executable with its deferred weights bound too."""
        file = self._cache.file.bytes
        constants = {cell: file[at : at + size] for cell, at, size in executable.sources}
        bindings = self.bind(executable.deferred, constants, store)
        return executable._replace(weights=(*executable.weights, *bindings))

    def _pack(
        self,
        keys: Mapping[int, str],
        constants: Mapping[int, Array],
        homes: Mapping[str, Block],
        layout: BlockLayout,
        content: Array,
    ) -> None:
        """Fill a new block: copy the plain constants, and run the setup phases that it needs."""
        binary = self._binary
        loaded = LoadedBinary(binary, self._threads)
        arena = pages.allocate(binary.setup_arena_bytes)
        loaded.cells[ARENA] = arena.ctypes.data
        new = Block(layout, content)
        for cell, key in keys.items():
            block = homes.get(key, new)
            place = block.storage[block.layout.offsets[key] :]
            loaded.cells[cell] = place.ctypes.data
            if cell in constants and block is new:
                data = np.ascontiguousarray(constants[cell]).view(np.uint8)
                place[: data.size] = data
        needed = {n for w in binary.packed if keys.get(w.cell) in layout.offsets for n in w.phases}
        last_use = {cell: n for n in sorted(needed) for cell in binary.setup[n].constants}
        for number in sorted(needed):
            originals = {
                c: np.ascontiguousarray(constants[c]) for c in binary.setup[number].constants
            }
            for cell, original in originals.items():
                loaded.cells[cell] = original.ctypes.data
            loaded.run_phase(number)
            for cell, original in originals.items():
                if last_use[cell] == number:  # so that both forms are never resident in full
                    pages.release(original)
