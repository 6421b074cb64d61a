"""The operators of early text models: n-grams, and locality-sensitive hashes."""

import math
from collections.abc import Iterator

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, INT64, STRING, UINT8, Array
from tflrun.limits import NUMPY_ELEMENT, PYTHON_STEP, check_tensor, spend
from tflrun.ops.farmhash import fingerprint64
from tflrun.ops.registry import operation

_SPARSE, _DENSE = 1, 2  # the schema's LSHProjectionType


@operation("SKIP_GRAM")
def skip_gram(node: Node, sentence: Array) -> Array:
    words = sentence.flat[0].split()
    size, reach = node.options["ngram_size"], node.options["max_skip_size"] + 1

    def grams(chosen: list[int]) -> Iterator[bytes]:
        """Yield the n-grams that begin with the chosen words, longer ones first."""
        spend(PYTHON_STEP)
        if len(chosen) < size:
            for following in range(len(words))[chosen[-1] + 1 :][:reach]:
                yield from grams([*chosen, following])
        if len(chosen) == size or node.options["include_all_ngrams"]:
            yield b" ".join(words[index] for index in chosen)

    firsts = range(len(words) if 0 < size <= len(words) else 0)
    return np.array([gram for first in firsts for gram in grams([first])], STRING)


@operation("LSH_PROJECTION")
def lsh_projection(node: Node, seeds: Array, x: Array, weights: Array | None = None) -> Array:
    """Hash x to one bit per seed: the sign of the weighted sum of the hashes of its rows."""
    functions, width = seeds.shape
    if node.options["type"] not in (_SPARSE, _DENSE) or seeds.dtype != FLOAT32 or width > 32:
        raise ModelError("it needs a projection type, and at most 32 float32 seeds for a hash")
    if x.dtype == STRING:
        raise ModelError("it cannot hash strings")
    row_bytes = x[:1].nbytes
    shape = (seeds.size, len(x), 4 + row_bytes)
    check_tensor(shape, UINT8.itemsize)
    spend(row_bytes // 8 * PYTHON_STEP + math.prod(shape) * NUMPY_ELEMENT)
    keys = np.empty(shape, UINT8)
    keys[..., :4] = np.frombuffer(seeds.tobytes(), UINT8).reshape(-1, 1, 4)
    keys[..., 4:] = np.frombuffer(x.tobytes(), UINT8).reshape(len(x), row_bytes)
    hashes = fingerprint64(keys.reshape(-1, keys.shape[2])).view(INT64).astype(FLOAT64)
    terms = hashes.reshape(keys.shape[:2]) * (1 if weights is None else weights)
    bits: Array = terms.sum(axis=1) > 0
    if node.options["type"] == _DENSE:
        return bits.astype(INT32)
    signatures = bits.reshape(seeds.shape) @ (1 << np.arange(width)[::-1])
    return np.array(signatures + (np.arange(functions) << width), INT32)
