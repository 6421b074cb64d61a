"""Makes a segment's executable: gets its binary from the cache or the code generator, and binds
that to packed weights, packing only those that no other program has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tflrun import records
from tflrun.backends import pages
from tflrun.backends.base import RunPasses
from tflrun.backends.cpu.compact import suits_compact_code
from tflrun.backends.cpu.executable import (
    FIRST_BUFFER,
    IN_FILE,
    RECORD_TYPES,
    Binary,
    Executable,
    PackedWeight,
    Packing,
    Port,
    Variant,
    WeightGroup,
)
from tflrun.backends.cpu.fingerprint import compiler_digest, fingerprint
from tflrun.backends.cpu.host import import_jit
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.weights import WeightBinder
from tflrun.backends.weights import Block, WeightCache
from tflrun.cache import DiskCache, cache_key
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.sizes import hint, is_free
from tflrun.ir.types import Shape
from tflrun.process_settings import is_single_run

_LARGE_BYTES = 1 << 17  # a larger weight is read in place or deferred, if it is in the file
_HEAVY_BYTES = 32 << 20  # of weights; with fewer, paging LLVM out saves little and slows a rebuild


class Compilation:
    def __init__(
        self, segment: Segment, weights: WeightCache, target: Target, threads: int, variant: Variant
    ) -> None:
        self._segment, self._weights = segment, weights
        if is_single_run() and suits_compact_code(segment, target, threads):
            target = target._replace(compact=True)
        self._target, self._threads, self._variant = target, threads, variant
        self._digest, buffers = fingerprint(segment)
        self._cells = {buffer: FIRST_BUFFER + number for number, buffer in enumerate(buffers)}
        self._constants = {c: b.data for b, c in self._cells.items() if b.data is not None}
        self._constant_bytes = sum(data.nbytes for data in self._constants.values())
        self._sharing = (weights.several_signatures, weights.free_axes)
        self._keys = {cell: weights.key_of(data) for cell, data in self._constants.items()}
        offsets = {cell: weights.file.offset_of(data) for cell, data in self._constants.items()}
        self._offsets = {cell: offset for cell, offset in offsets.items() if offset is not None}
        self._known_packings: dict[int, dict[str, Packing]] = {
            cell: block.layout.packings[key]
            for cell in self._constants
            if (block := weights.find(key := self._packing_key(cell)))
        }

    def executable(self, run_passes: RunPasses) -> tuple[Executable, list[Block]]:
        """Return the executable, and its stored blocks, which last only while they are held."""
        binary, segment = self._binary(run_passes), self._segment
        deferred, (in_file, copied) = self._deferred(binary), self._plain_constants(binary)
        stored = self._group(binary, sorted(set(binary.packed).difference(deferred)), copied)
        binder = WeightBinder(binary, self._weights, self._threads)
        bindings = binder.bind(stored, self._constants, store=True)
        bindings += [(cell, IN_FILE, self._offsets[cell]) for cell in in_file]
        sources = dict.fromkeys(cell for weight in deferred for cell in weight.constants)
        executable = Executable(
            binary,
            tuple(self._port(buffer, (buffer.size,)) for buffer in segment.inputs),
            tuple(
                self._port(v.buffer, v.shape, v.buffer in segment.resident) for v in segment.outputs
            ),
            tuple(block.layout for block in binder.blocks),
            tuple(bindings),
            self._group(binary, deferred),
            tuple((cell, self._offsets[cell], self._constants[cell].nbytes) for cell in sources),
            len(segment.donated),
            self._target.compact,
        )
        return executable, binder.blocks

    def source(self, run_passes: RunPasses) -> str:
        return self._generate(run_passes)[1]

    def _port(self, buffer: Buffer, shape: Shape, resident: bool = False) -> Port:
        hints = tuple(map(hint, shape))
        return Port(self._cells[buffer], hints, buffer.dtype, resident, is_free(*shape))

    def _binary(self, run_passes: RunPasses) -> Binary:
        if self._segment.sizes:  # only generating its code finds all the conditions on them
            return self._generate(run_passes)[0]
        options = (self._target, self._threads, self._variant, self._sharing)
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
        fits = self._constant_bytes <= self._target.cache_bytes
        context = Context(
            self._target, self._variant, self._threads, *self._sharing, fits, packings
        )
        with self._weights_paged_out():
            return generate(self._segment, run_passes, context, self._cells)

    @contextmanager
    def _weights_paged_out(self) -> Iterator[None]:
        """Keep LLVM and a large model's weights from being resident together."""
        is_heavy = self._constant_bytes >= _HEAVY_BYTES
        if is_heavy:
            pages.release(self._weights.file.bytes)
        yield
        if is_heavy:
            import_jit().release_pages()

    def _deferred(self, binary: Binary) -> list[PackedWeight]:
        """Choose the weights that are stored only by the next process to load this executable.

        Writing a large weight takes several times as long as packing it, and a model may be run
        just once. A process without the compiler can pack only what comes from the file.
        """
        in_file = [w for w in binary.packed if all(cell in self._offsets for cell in w.constants)]
        phases = {phase for w in in_file if w.size > _LARGE_BYTES for phase in w.phases}
        chosen = {w for w in in_file if phases.issuperset(w.phases)}
        # A phase needs every weight that it writes, so it cannot serve the others too.
        separate = all(w in chosen or phases.isdisjoint(w.phases) for w in binary.packed)
        return [w for w in binary.packed if w in chosen] if separate else []

    def _plain_constants(self, binary: Binary) -> tuple[list[int], list[int]]:
        """Return the cells of the constants that runs read: from the file, and from a block."""
        in_file: list[int] = []
        copied: list[int] = []
        for cell in dict.fromkeys(cell for phase in binary.phases for cell in phase.constants):
            in_place = cell in binary.streamed or self._constants[cell].nbytes > _LARGE_BYTES
            (in_file if in_place and cell in self._offsets else copied).append(cell)
        return in_file, copied

    def _group(
        self, binary: Binary, packed: Sequence[PackedWeight], copied: Sequence[int] = ()
    ) -> WeightGroup:
        keys = {
            w.cell: cache_key(w.recipe, *(self._keys[cell] for cell in w.constants))[:32]
            for w in packed
        } | {cell: self._keys[cell] for cell in copied}
        sizes = [*(w.size for w in packed), *(self._constants[cell].nbytes for cell in copied)]
        sources = [*(cell for weight in packed for cell in weight.constants), *copied]
        packings = {
            self._packing_key(c): binary.packings[c] for c in sources if c in binary.packings
        }
        return WeightGroup(keys, dict(zip(keys.values(), sizes, strict=True)), packings)

    def _packing_key(self, cell: int) -> str:
        return f"packing of {self._keys[cell]}"
