"""Recognizes a decoder among a file's signatures, by the names that converters give its ports."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tflrun.errors import InputError, ModelError
from tflrun.log import warn
from tflrun.runtime.ports import Port
from tflrun.runtime.signatures import Ports
from tflrun.text.metadata import Metadata

EMBEDDERS = {"embeddings": "embedder", "per_layer_embeddings": "per_layer_embedder"}
# What each name of an input means.
MEANINGS = {
    **dict.fromkeys(("tokens", "token_ids", "input_ids"), "tokens"),
    **dict.fromkeys(("input_pos", "positions"), "positions"),
    **dict.fromkeys(("mask", "attn_mask", "attention_mask", "mask_global"), "mask"),
    **dict.fromkeys(("local_mask", "mask_local"), "local_mask"),
    "param_tensor": "span",
    **{name: name for name in EMBEDDERS},
}
_KEYS_OR_VALUES = re.compile(r"(^|_)[kv](_|$)")
_MOST_LISTED = 6


class DecoderSignatures(NamedTuple):
    decode: str
    prefills: dict[int, str]  # by the number of tokens that each takes
    inputs: dict[str, Port]  # of `decode`, by meaning, without the cache
    carry: dict[str, str]
    causal_masks: tuple[tuple[str, str], ...]  # the name of a signature, and of its input
    logits: Port
    capacity: int  # in tokens
    # Whether each position has its own place in the cache, so that later ones can be forgotten.
    # A ring buffer or a recurrent state has lost what it held earlier.
    can_rewind: bool


def find_decoder(
    signatures: Mapping[str, Ports], metadata: Metadata, chosen: str | None
) -> DecoderSignatures:
    """Find the `chosen` decode signature, or the one with the longest cache, and its prefills."""
    name = _decode_signature(signatures, chosen)
    ports = signatures[name]
    carry = _carry(ports, metadata)
    cache = {port.name: port for port in ports.inputs if port.name in carry.values()}
    inputs = _by_meaning(ports)
    if problem := _problem(ports, cache):
        raise ModelError(f"signature {name!r} cannot generate text: {problem}")
    results = {port.name: port for port in ports.outputs if port.name not in carry}
    logits = results.get("logits") or (next(iter(results.values())) if len(results) == 1 else None)
    if not (logits and logits.shape and logits.dtype.kind == "f"):
        raise ModelError(f"signature {name!r} cannot generate text: it gives no float logits")
    if _length(inputs) != 1 or math.prod(logits.shape[:-1]) != 1:
        raise ModelError(f"signature {name!r} cannot generate text: it takes several tokens")

    candidates = {key: each for key, each in signatures.items() if key.startswith("prefill")}
    prefills = {}
    for key, each in candidates.items():
        if _continues(each, cache, inputs):
            prefills[_length(_by_meaning(each))] = key
            carry |= _carry(each, metadata)
    if candidates and not prefills:
        warn(f"no prefill signature fits {name!r}, so prompts are read a token at a time")
    capacity = _capacity(inputs, cache.values(), metadata)
    can_rewind = all(_KEYS_OR_VALUES.search(p.name) and capacity in p.shape for p in cache.values())
    if window := inputs.get("local_mask"):
        can_rewind &= window.shape[-1] >= capacity
    used = {key: _by_meaning(signatures[key]) for key in (name, *prefills.values())}
    masks = tuple((key, each["mask"].name) for key, each in used.items() if "mask" in each)
    return DecoderSignatures(name, prefills, inputs, carry, masks, logits, capacity, can_rewind)


def _decode_signature(signatures: Mapping[str, Ports], chosen: str | None) -> str:
    if chosen is not None:
        if chosen not in signatures:
            raise InputError(f"there is no signature {chosen!r}; there are: {_listed(signatures)}")
        return chosen
    if not (names := [name for name in signatures if name.startswith("decode")]):
        problem = f"it has no signature 'decode', only: {_listed(signatures)}"
        raise ModelError(f"this is not a language model: {problem}")
    return max(names, key=lambda name: sum(math.prod(p.shape) for p in signatures[name].inputs))


def _carry(ports: Ports, metadata: Metadata) -> dict[str, str]:
    """Pair outputs with inputs as the metadata does, or else by their names."""
    inputs = {port.name for port in ports.inputs} - MEANINGS.keys()
    pairs = {port.name: metadata.carry.get(port.name, port.name) for port in ports.outputs}
    return {output: target for output, target in pairs.items() if target in inputs}


def _by_meaning(ports: Ports) -> dict[str, Port]:
    return {MEANINGS[port.name]: port for port in ports.inputs if port.name in MEANINGS}


def _length(inputs: Mapping[str, Port]) -> int:
    return math.prod(inputs["positions"].shape)


def _problem(ports: Ports, cache: Mapping[str, Port]) -> str | None:
    """Return why tflrun cannot fill a signature's inputs, if it cannot."""
    if unknown := [p.name for p in ports.inputs if p.name not in MEANINGS and p.name not in cache]:
        return f"tflrun does not know what to give its inputs {_listed(unknown)}"
    inputs = _by_meaning(ports)
    if not (cache and "positions" in inputs and inputs.keys() & {"tokens", "embeddings"}):
        return "a decoder takes tokens or embeddings, their positions, and a cache"
    length = _length(inputs)
    for meaning, port in inputs.items():
        size = math.prod(port.shape)
        if meaning.endswith("mask"):
            fits = port.dtype.kind in "bf" and port.shape[-2:-1] == (length,)
            fits = fits and size == length * port.shape[-1]
        elif meaning in EMBEDDERS:
            fits = port.dtype.kind == "f" and port.shape[:2] == (1, length)
        else:
            fits = port.dtype.kind == "i" and (size >= 3 if meaning == "span" else size == length)
        if not (fits and size):
            return f"its input {port.name!r} is {port}, which does not suit one text of {length}"
    return None


def _continues(prefill: Ports, cache: Mapping[str, Port], decode: Mapping[str, Port]) -> bool:
    """Whether a prefill signature has this cache, and masks that are laid out for it."""
    if _problem(prefill, cache):
        return False
    inputs = _by_meaning(prefill)
    if len({each["mask"].shape[-1] for each in (inputs, decode) if "mask" in each}) > 1:
        return False
    if mask := inputs.get("local_mask"):
        slots = decode["local_mask"].shape[-1] if "local_mask" in decode else -1
        if mask.shape[-1] - slots not in (0, _length(inputs)):
            return False
    return all(
        port.shape == cache[port.name].shape for port in prefill.inputs if port.name in cache
    )


def _capacity(inputs: Mapping[str, Port], cache: Iterable[Port], metadata: Metadata) -> int:
    if mask := inputs.get("mask"):
        return mask.shape[-1]
    extents = {extent for port in cache for extent in port.shape}
    if metadata.max_tokens in extents:
        return metadata.max_tokens
    capacity = max(extents, default=0)
    warn(
        f"the model does not say how many tokens it holds; assuming {capacity:,}, its longest axis"
    )
    return capacity


def _listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:200]) for name in names]
    more = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + f" and {more} more" * (more > 0) if quoted else "none"
