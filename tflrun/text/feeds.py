"""A decoder's inputs. Each feed owns one array, and refills it before a run.

`fill(tokens, start)` describes tokens from position `start` on. They may be fewer than the
signature takes, and the rest is then padding. One token after another is the hot path.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tflrun.model import Model
from tflrun.runtime.ports import Port, mask_values


class Feed(ABC):
    def __init__(self, port: Port) -> None:
        self.array = np.zeros(port.shape, port.dtype)
        self._flat = self.array.reshape(-1)

    @abstractmethod
    def fill(self, tokens: Sequence[int], start: int) -> None: ...


class Tokens(Feed):
    """Layers with a ring buffer or a convolution recognize padding by its token."""

    def __init__(self, port: Port, pad: int) -> None:
        super().__init__(port)
        self._pad = pad

    def fill(self, tokens: Sequence[int], start: int) -> None:
        self._flat[: len(tokens)] = tokens
        if len(tokens) < self._flat.size:
            self._flat[len(tokens) :] = self._pad


class Embeddings(Feed):
    """`embedder` is a model of its own that takes one token."""

    def __init__(self, port: Port, embedder: Model) -> None:
        super().__init__(port)
        self._embedder, self._token = embedder, Tokens(embedder.inputs[0], 0)
        self._rows = self.array.reshape(port.shape[1], -1)

    def fill(self, tokens: Sequence[int], start: int) -> None:
        for row, token in zip(self._rows, tokens, strict=False):
            self._token.fill((token,), 0)
            row[:] = self._embedder.run(self._token.array)[0].reshape(-1)


class Positions(Feed):
    """A model that gets no tokens recognizes padding by positions that stop rising."""

    def __init__(self, port: Port, marks_padding: bool) -> None:
        super().__init__(port)
        self._offsets = np.arange(self._flat.size, dtype=port.dtype)
        self._marks_padding = marks_padding

    def fill(self, tokens: Sequence[int], start: int) -> None:
        np.add(self._offsets, start, out=self._flat)
        if self._marks_padding:
            self._flat[len(tokens) :] = 0


class Span(Feed):
    """The first position, and the end position twice, as the GPU composites take them."""

    def fill(self, tokens: Sequence[int], start: int) -> None:
        self._flat[:3] = start, start + len(tokens), start + len(tokens)


class WindowMask(Feed):
    """The mask of layers that see the last `window` positions, in a cache of `slots`.

    Position p is in slot p % slots. If the mask has more columns than that, the layer attends
    before it writes its cache, and those columns are the call's own tokens.
    """

    def __init__(self, port: Port, slots: int, window: int) -> None:
        super().__init__(port)
        self._rows = self.array.reshape(port.shape[-2:])
        self._on, self._off = mask_values(port.dtype)
        self._slots, self._window = np.arange(slots), window
        self._offsets = np.arange(len(self._rows))
        self._slides = self._flat.size == slots >= window
        self._next = -1

    def fill(self, tokens: Sequence[int], start: int) -> None:
        if self._slides and start == self._next:
            self._flat[(start - self._window) % self._flat.size] = self._off
            self._flat[start % self._flat.size] = self._on
        else:
            self._fill_all(start)
        self._next = start + 1

    def _fill_all(self, start: int) -> None:
        queries, slots = start + self._offsets, self._slots
        is_written = self._rows.shape[1] == slots.size
        newest = queries[-1] if is_written else start - 1
        keys = newest - (newest - slots) % slots.size
        keys = keys if is_written else np.concatenate([keys, queries])
        ages = queries[:, None] - keys
        visible = (keys >= 0) & (ages >= 0) & (ages < self._window)
        self._rows[:] = np.where(visible, self._on, self._off)
