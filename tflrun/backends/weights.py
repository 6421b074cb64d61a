"""Packed weights, made once for each file and device, and shared by every program that needs them.

A weight's key says which constant it comes from, and how it is packed. A compilation looks up
each of its weights, and packs those that are missing into one new block. A block is freed with
the last program that uses it, and may be kept on disk for the next process.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from tflrun.backends.pages import Prefaulted, allocate
from tflrun.cache import DiskCache, StaleExecutable, cache_key, installation_key
from tflrun.ir.types import Array, round_up
from tflrun.model_file import ModelFile

_ALIGNMENT = 128  # two weights never share a cache line, on any device
_MOST_PREFAULTED_BYTES = 1 << 29
_MOST_GROWTH = 4  # of weights when they are packed, which is that of Winograd's transform


class BlockLayout(NamedTuple):
    """A block, as an executable refers to it."""

    size: int
    offsets: dict[str, int]  # by the key of each weight
    # By the key of a constant: how the backend chose to pack it, so that it can do so again.
    packings: dict[str, Any]

    @staticmethod
    def of(sizes: Mapping[str, int], packings: Mapping[str, Any] | None = None) -> BlockLayout:
        """Lay weights out in the order given."""
        offsets, end = {}, 0
        for key, size in sizes.items():
            offsets[key], end = end, end + round_up(size, _ALIGNMENT)
        return BlockLayout(end, offsets, dict(packings or {}))


class Block:
    """Weights in one allocation. `storage` is an array of bytes, or a device's buffer."""

    def __init__(self, layout: BlockLayout, storage: Any) -> None:
        self.layout, self.storage = layout, storage


# For the whole process, by address space, file and key, so that loads of one file share too.
_blocks: WeakValueDictionary[tuple[Hashable, str, str], Block] = WeakValueDictionary()
_prefaulted: WeakKeyDictionary[ModelFile, Prefaulted] = WeakKeyDictionary()


def prefault_main_block(file: ModelFile) -> None:
    """Start faulting in the memory for a file's main block, which is about as large as it."""
    expected = min(len(file.content), _MOST_PREFAULTED_BYTES)
    if memory := Prefaulted.start(expected, _MOST_GROWTH * expected + (1 << 24)):
        _prefaulted[file] = memory


def cancel_prefault(file: ModelFile) -> None:
    """Free the memory of `prefault_main_block`, unless a block has taken it."""
    if memory := _prefaulted.pop(file, None):
        memory.stop()


def content_key(constant: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(constant).view(np.uint8).data).hexdigest()[:32]


class WeightCache:
    """The weights of one file in one address space.

    `several_signatures` says that very different shapes are likely to share them, and `free_axes`
    that the model declares some extent to be free.
    """

    def __init__(
        self,
        file: ModelFile,
        address_space: Hashable,
        several_signatures: bool = False,
        free_axes: bool = False,
    ) -> None:
        self.file, self.several_signatures, self.free_axes = file, several_signatures, free_axes
        self._scope = (address_space, file.identity)
        self._disk = DiskCache("weights")

    def key_of(self, constant: Array) -> str:
        """Return a constant's key: its place in the file, or a hash if it was computed."""
        if (offset := self.file.offset_of(constant)) is not None:
            return f"{offset}+{constant.nbytes}"
        return content_key(constant)

    def find(self, key: str) -> Block | None:
        """Return the block in memory that has this weight, or this constant's packing."""
        return _blocks.get((*self._scope, key))

    def block(
        self,
        layout: BlockLayout,
        pack: Callable[[Array], None] | None = None,
        upload: Callable[[Array], Any] = lambda content: content,
        store: bool = True,
    ) -> Block:
        """Return a block from memory or disk, or else have `pack` fill it, and then `store` it."""
        key = cache_key(self.file.identity, installation_key(), repr(layout))
        if block := self.find(key):
            return block
        is_main = layout.size >= len(self.file.content) // 8  # a smaller one may precede it
        memory = _prefaulted.pop(self.file, None) if is_main else None
        content = memory.allocate(layout.size) if memory else allocate(layout.size)
        if not self._disk.get_array(key, content):
            if pack is None:
                raise StaleExecutable
            pack(content)
            if store:
                self._disk.put_array(key, content)
        block = Block(layout, upload(content))
        self._register(block, [key, *layout.offsets, *layout.packings])
        return block

    def _register(self, block: Block, keys: Iterable[str]) -> None:
        for key in keys:
            _blocks.setdefault((*self._scope, key), block)
