"""Random numbers. Given seeds, the streams are LiteRT's, bit for bit.

Both generators are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). Each
scrambles a counter under a key, so a whole tensor is computed at once.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import field

import numpy as np

from tflrun.classes import dataclass
from tflrun.errors import ModelError
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32, FLOAT64, Array, ceil_div, round_up
from tflrun.limits import NUMPY_ELEMENT, PYTHON_STEP, check_tensor, spend
from tflrun.ops.operands import mismatch_error
from tflrun.ops.registry import Runtime, operation

_WORD = 2**32
_WORDS_AHEAD = 4096
_THREEFRY = 2  # in the schema's RngAlgorithm; the others mean Philox


def _counters(firsts: Sequence[int], count: int) -> tuple[Array, Array]:
    """Return the low and the high words of `count` 64-bit counters from each of `firsts` on."""
    spend(len(firsts) * count * 100 * NUMPY_ELEMENT)  # for the rounds that will scramble them
    starts = np.array([[first % 2**64] for first in firsts], np.uint64)
    numbers = np.arange(count, dtype=np.uint64) + starts
    return numbers % _WORD, numbers // _WORD


def _philox(key: int, stream: int, firsts: Sequence[int], words: int) -> Array:
    """Generate a row of words for each first counter with Philox-4x32-10, four to a counter."""
    a, b = _counters(firsts, ceil_div(words, 4))
    c, d = np.full_like(a, stream % _WORD), np.full_like(a, stream // _WORD)
    for step in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a = right // _WORD ^ b ^ (key + step * 0x9E3779B9) % _WORD
        c = left // _WORD ^ d ^ (key // _WORD + step * 0xBB67AE85) % _WORD
        b, d = right % _WORD, left % _WORD
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32).reshape(len(a), -1)[:, :words]


def _threefry(key: int, first: int, words: int) -> Array:
    """Generate words with Threefry-2x32-20, two for each counter."""
    high, low = divmod(key, _WORD)
    keys = low, high, low ^ high ^ 0x1BD11BDA
    halves = _counters([first], ceil_div(words, 2))
    a: Array = halves[0].astype(np.uint32) + low
    b: Array = halves[1].astype(np.uint32) + high
    for step in range(1, 6):
        for rotation in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[step % 3], b + keys[(step + 1) % 3] + step
    return np.stack([a, b], axis=-1).ravel()[:words]


@dataclass
class _Generator:
    """One operator's position in its random stream, which persists between runs."""

    key: int
    stream: int
    counter: int = 0
    last_words: int = 0
    ahead: dict[int, Array] = field(default_factory=dict)  # later draws, by their counters

    def draw(self, words: int, advance: int | None = None) -> Array:
        """A small draw that recurs also makes the next ones, since NumPy's calls cost the most."""
        advance = ceil_div(words, 4) if advance is None else advance
        drawn = self.ahead.get(self.counter)
        if drawn is None or drawn.size != words:
            later = _WORDS_AHEAD // (words + 4) if words == self.last_words else 0
            firsts = [self.counter + n * advance for n in range(later + 1)]
            rows = _philox(self.key, self.stream, firsts, words)
            drawn, self.ahead = rows[0], dict(zip(firsts[1:], rows[1:], strict=True))
        self.counter, self.last_words = self.counter + advance, words
        return drawn


def _generator(runtime: Runtime, node: Node) -> _Generator:
    if node not in runtime.resources:
        # LiteRT keeps 32 bits of each seed, and their sign.
        stored = np.array([node.options["seed"], node.options["seed2"]], np.int64)
        seeds = stored.astype(np.int32).astype(np.uint64).tolist()
        if not any(seeds):
            seeds = np.frombuffer(os.urandom(16), np.uint64).tolist()
        runtime.resources[node] = _Generator(*seeds)
    generator: _Generator = runtime.resources[node]
    return generator


def _fractions(words: Array, bits: int) -> Array:
    """Turn the low bits of each word into a number in [0, 1)."""
    return np.asarray(words % 2**bits / 2**bits, FLOAT64)


@operation("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", effects=True)
def random_numbers(runtime: Runtime, node: Node, shape: Array) -> Array:
    if (shape < 0).any():
        raise mismatch_error(node, f"the shape {shape.tolist()} has a negative extent", 0)
    check_tensor(shape, FLOAT32.itemsize)
    size = math.prod(shape.tolist())
    numbers = _fractions(_generator(runtime, node).draw(round_up(size, 2)), 23)
    if node.op == "RANDOM_STANDARD_NORMAL":  # Box and Muller's transform, on pairs
        radii = np.sqrt(-2 * np.log(np.maximum(numbers[::2], 1e-7)))
        angles = (2 * np.pi * numbers[1::2]).astype(FLOAT32)
        numbers = np.stack([radii * np.sin(angles), radii * np.cos(angles)], axis=1).ravel()
    return numbers[:size].astype(FLOAT32).reshape(shape.tolist())


@operation("MULTINOMIAL", effects=True)
def multinomial(runtime: Runtime, node: Node, logits: Array, samples: Array) -> Array:
    (batch, classes), count = logits.shape, samples.item()
    if count < 0 or not classes:
        raise mismatch_error(node, f"cannot draw {count} samples from {classes} classes", 1)
    check_tensor((batch, count), node.output.dtype.itemsize)
    spend(batch * PYTHON_STEP)
    reserved = 512 * batch * round_up(count, 4)  # TensorFlow sets aside far more than it uses
    words = _generator(runtime, node).draw(2 * batch * count, reserved).astype(np.uint64)
    draws = _fractions(words[::2] * _WORD + words[1::2], 52).reshape(batch, count)
    usable = np.where(np.isfinite(logits), logits.astype(FLOAT64), -np.inf)
    highest = usable.max(axis=1, keepdims=True, initial=np.finfo(FLOAT32).min)
    cumulative = np.cumsum(np.exp(usable - highest), axis=1)
    chosen = [
        np.searchsorted(totals, row * totals[-1], side="right")
        for totals, row in zip(cumulative, draws, strict=True)
    ]
    return np.array(chosen, node.output.dtype).reshape(batch, count)


@operation("STABLEHLO_RNG_BIT_GENERATOR")
def rng_bit_generator(node: Node, state: Array) -> list[Array]:
    """Return the next state and random bits. A state is (key, counter[, Philox stream])."""
    output = node.outputs[1]
    words = math.prod(output.shape) * output.dtype.itemsize // 4
    key, counter, *rest = state.tolist()
    if state.dtype != np.uint64 or len(rest) > (node.options["algorithm"] != _THREEFRY):
        raise ModelError(
            f"{state.size} {state.dtype} values are not a valid state for its algorithm"
        )
    if node.options["algorithm"] == _THREEFRY:
        bits, used = _threefry(key, counter, words), ceil_div(words, 2)
    else:
        stream = rest[0] if rest else key
        bits, used = _philox(key, stream, [counter], words)[0], ceil_div(words, 4)
    advanced = np.array([key, (counter + used) % 2**64, *rest], np.uint64)
    return [advanced, bits.view(output.dtype).reshape(output.shape)]
