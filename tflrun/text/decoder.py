"""Drives a decoder's prefill and decode signatures, in tokens."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from functools import cached_property

from tflrun.backends.binding import Confirm
from tflrun.backends.pages import trim_heap
from tflrun.bundles import open_source
from tflrun.bundles.bundle import DECODER, Bundle
from tflrun.errors import InputError, ModelError
from tflrun.ir.types import Array
from tflrun.log import note, warn
from tflrun.model import Model, introspect, load_file
from tflrun.model_file import ModelFile, Source
from tflrun.runtime.options import Options, start_backend
from tflrun.runtime.ports import Port
from tflrun.runtime.signatures import read_signatures
from tflrun.text import feeds
from tflrun.text.metadata import Metadata
from tflrun.text.signatures import EMBEDDERS, MEANINGS, find_decoder

# Every call reads all the weights once. That takes about as long as prefilling this many tokens.
_TOKENS_PER_CALL, _TOKENS_PER_GPU_CALL = 4, 64
_HUB_NAME = re.compile(r"(?!.*\.(tflite|litertlm|task)$)[\w-]+/[\w.-]+", re.IGNORECASE)
_UNKNOWN = -1  # in place of the tokens of a call that has not finished
_Call = tuple[int, Sequence[int], int]  # a signature's length, its tokens, and their first position


def open_decoder(path: Source) -> tuple[ModelFile, Bundle | None]:
    """Return the model that a path means, and its bundle if it has one."""
    _refuse_checkpoint(path)
    file, bundle, name = open_source(path)
    if bundle is None:
        return file, None
    if name is None and not bundle.main_model:
        names = ", ".join(member.name for member in bundle.models) or "no model"
        raise ModelError(f"the bundle has no language model; it holds {names}")
    model = bundle.model(name)
    if model.role not in ("", DECODER):
        raise ModelError(f"tflrun generates text with a {DECODER}, and cannot drive a {model.role}")
    if unused := [m.name for m in bundle.models if m.role not in (model.role, *EMBEDDERS.values())]:
        note(f"tflrun generates from text only, and does not use the bundle's {', '.join(unused)}")
    return bundle.open(model), bundle


def _refuse_checkpoint(path: Source) -> None:
    """Explain a Hugging Face name or folder, which other runtimes take in place of a file."""
    if not isinstance(path, str | os.PathLike):
        return
    is_name = _HUB_NAME.fullmatch(path := os.fspath(path)) and not os.path.exists(path)
    if is_name or os.path.isfile(os.path.join(path, "config.json")):
        raise InputError(
            f"{path} is not a file. A Hugging Face model must first be converted to a .litertlm "
            "file, as docs/language-models.md shows"
        )


class Decoder:
    """A language model with its cache, which stays on the device. `tokens` are what it holds."""

    def __init__(
        self, file: ModelFile, bundle: Bundle | None, metadata: Metadata, options: Options
    ) -> None:
        start_backend(options)
        self._found = found = find_decoder(read_signatures(file), metadata, options.signature)
        self.capacity, self.vocabulary = found.capacity, found.logits.shape[-1]
        self.tokens: list[int] = []
        self._pending: list[int] = []  # the lengths of the calls that `rewind_for` has planned
        self.pad = 0  # fills up a prefill. The owner of the tokenizer sets it
        self._bundle, self._metadata, self._options = bundle, metadata, options
        options = options._replace(signature=found.decode, carry=found.carry, asymmetric=True)
        self.model = load_file(file, options._replace(causal_masks=found.causal_masks))
        self._logits = [port.name for port in self.model.outputs].index(found.logits.name)
        self._embedders = {
            name: self._embedder(role, found.inputs[name])
            for name, role in EMBEDDERS.items()
            if name in found.inputs
        }
        self._calls: dict[int, tuple[Model, list[feeds.Feed]]] = {}
        # A GPU's programs are built in the background, and a prefill's take longest. So they start
        # first, once the prompt says which is needed.
        if not self._is_on_gpu or introspect(self.model).is_restored:
            self._add_call(1)

    def check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) > self.capacity:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, but the model's cache holds "
                f"{self.capacity:,}. Shorten it, or convert the model with a larger cache_length"
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"token {token} is not among the model's 0 to {self.vocabulary - 1}"
                )

    def reset(self) -> None:
        """Empty the cache. If it can be rewound, it is only masked, and keeps its memory."""
        if not self._found.can_rewind:
            self.model.reset()
        self.tokens.clear()

    def rewind_for(self, prompt: Sequence[int]) -> None:
        """Keep as much of the cache as a prompt begins with, and compile what reads the rest."""
        pairs = enumerate(zip(self.tokens, prompt[:-1], strict=False))
        shared = min(len(self.tokens), len(prompt) - 1)
        shared = next((at for at, (old, new) in pairs if old != new), shared)
        if shared < len(self.tokens) and not self._found.can_rewind:
            self.reset()
        del self.tokens[shared:]
        self._pending = self._lengths(len(prompt) - 1)
        for length in (*self._pending, 1):
            if length not in self._calls:
                self._add_call(length)
        for length in {1, *self._pending}:
            introspect(self._calls[length][0]).compile()

    def prefill(self, prompt: Sequence[int]) -> Array:
        """Read the rest of a prompt after `rewind_for`, and return the logits that follow it.

        A prefill signature gives no logits, so the last token goes through `decode`.
        """
        start, calls = len(self.tokens), []
        for length in self._pending:
            calls.append((length, prompt[start : min(start + length, len(prompt) - 1)], start))
            start += length
        last = (1, prompt[-1:], len(prompt) - 1)
        if self._found.can_rewind and (logits := self._run_overlapped(calls, last)) is not None:
            self.tokens[:] = prompt
            return logits
        for length, tokens, _ in calls:
            self._run(length, tokens)
        return self.decode(prompt[-1])

    def decode(self, token: int) -> Array:
        """Add one token, and return the logits that follow it. The cache must have room."""
        return self._run(1, (token,))[self._logits].reshape(-1)

    @property
    def last_inputs(self) -> list[Array]:
        """The arrays with which `decode` last ran `model`."""
        return [feed.array for feed in self._calls[1][1]]

    def _run(self, length: int, tokens: Sequence[int]) -> Sequence[Array]:
        start = len(self.tokens)
        model, inputs = self._fed(length, tokens, start)
        self.tokens.append(_UNKNOWN)  # after a Ctrl-C, the cache may or may not have them
        outputs = model.run(*inputs)
        self.tokens[start:] = tokens
        return outputs

    def _run_overlapped(self, calls: Sequence[_Call], last: _Call) -> Array | None:
        """Start each call before waiting for the one before it, so that a GPU never idles.

        Returns the last call's logits, or None if one failed. All must then be repeated.
        """
        unconfirmed: list[Confirm] = []
        for call in calls:
            model, inputs = self._fed(*call)
            unconfirmed.append(introspect(model).queue(inputs))
            if len(unconfirmed) > 1 and not unconfirmed.pop(0)():
                return None
        model, inputs = self._fed(*last)
        logits = model.run(*inputs)[self._logits].reshape(-1)
        return logits if all(confirm() for confirm in unconfirmed) else None

    def _fed(self, length: int, tokens: Sequence[int], start: int) -> tuple[Model, list[Array]]:
        model, inputs = self._calls[length]
        for feed in inputs:
            feed.fill(tokens, start)
        return model, [feed.array for feed in inputs]

    @property
    def _is_on_gpu(self) -> bool:
        return introspect(self.model).preferred_backend == "acl_cl"

    def _lengths(self, end: int) -> list[int]:
        overhead = _TOKENS_PER_GPU_CALL if self._is_on_gpu else _TOKENS_PER_CALL
        lengths = {1, *self._found.prefills}
        return cheapest_calls(len(self.tokens), end, self.capacity, lengths, overhead)

    def _add_call(self, length: int) -> None:
        model = self.model.signature(self._found.prefills[length]) if length > 1 else self.model
        introspect(model).compile(wait=False)
        trim_heap()  # before the weights and the cache are paged in
        self._calls[length] = model, [self._feed(port) for port in model.inputs]

    def _feed(self, port: Port) -> feeds.Feed:
        match MEANINGS[port.name]:
            case "tokens":
                return feeds.Tokens(port, self.pad)
            case "positions":
                return feeds.Positions(port, marks_padding="tokens" not in self._found.inputs)
            case "span":
                return feeds.Span(port)
            case "mask":  # the model computes it from these
                return feeds.Positions(port, marks_padding=False)
            case "local_mask":
                slots = self._found.inputs["local_mask"].shape[-1]
                return feeds.WindowMask(port, slots, self._window)
        return feeds.Embeddings(port, self._embedders[port.name])

    @cached_property
    def _window(self) -> int:
        if not self._metadata.window:
            slots = self._found.inputs["local_mask"].shape[-1]
            warn(f"the model does not say how long its sliding window is; assuming {slots:,}")
            return slots
        return self._metadata.window

    def _embedder(self, role: str, port: Port) -> Model:
        """Load the bundle's model that turns one token into the values of this input."""
        member = self._bundle.find("model", role) if self._bundle else None
        if not (self._bundle and member):
            raise ModelError(f"the model takes {port.name!r}, so it needs a bundle with its {role}")
        file = self._bundle.open(member)
        for name, ports in read_signatures(file).items():
            sizes = [math.prod(each.shape) for each in (*ports.inputs, *ports.outputs)]
            if len(ports.inputs) == 1 and sizes == [1, math.prod(port.shape)]:
                # Its results are needed on the host, and a lookup gains nothing from a GPU.
                backend = "reference" if self._options.backend == "reference" else "cpu"
                options = self._options._replace(backend=backend, op_backends={}, signature=name)
                return load_file(file, options)
        raise ModelError(f"the bundle's {role} has no signature that turns one token into {port}")


def cheapest_calls(
    start: int, end: int, capacity: int, lengths: set[int], overhead: int
) -> list[int]:
    """Return the lengths of the calls that fill the cache from `start` to `end` most quickly.

    The last call may be padded, but not past `capacity`: DYNAMIC_UPDATE_SLICE would move its
    window back, over earlier tokens. `lengths` must include 1. A call costs as much as its length
    plus `overhead` tokens.
    """
    costs, first = dict.fromkeys([end], 0), {}
    for at in reversed(range(start, end)):
        costs[at], first[at] = min(
            (overhead + length + costs[min(at + length, end)], -length)
            for length in lengths
            if at + length <= capacity
        )
    calls = []
    while start < end:
        calls.append(-first[start])
        start += calls[-1]
    return calls
