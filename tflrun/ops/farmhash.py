"""FarmHash's Fingerprint64, for many keys of one length at once.

The function is Google's, and frozen: its constants and steps have no meaning beyond mixing bits.
"""

import numpy as np

from tflrun.ir.types import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_BLOCK = 64  # bytes


def fingerprint64(keys: Array) -> Array:
    """Return a uint64 hash of each row of bytes. Rows must be at least four bytes long."""
    length = keys.shape[1]
    if length > _BLOCK:
        return _long(keys)
    factor = np.array([_K2], np.uint64) + 2 * length
    if length < 8:
        return _mix((_word(keys, 0, 4) << 3) + length, _word(keys, length - 4, 4), factor)
    first, last = _word(keys, 0), _word(keys, length - 8)
    if length <= 16:
        first = first + _K2
        u, v = _rotate(last, 37) * factor + first, (_rotate(first, 25) + last) * factor
        return _mix(u, v, factor)

    def fold(a: Array, b: Array, c: Array, d: Array, salt: Array | int) -> tuple[Array, Array]:
        u = _rotate(a + b, 43) + _rotate(c, 30) + d
        return u, _mix(u, a + _rotate(b + salt, 18) + c, factor)

    first = first * (_K1 if length <= 32 else _K2)
    y, z = fold(first, _word(keys, 8), last * factor, _word(keys, length - 16) * _K2, _K2)
    if length <= 32:
        return z
    tail = (y + _word(keys, length - 32)) * factor, (z + _word(keys, length - 24)) * factor
    return fold(_word(keys, 16) * factor, _word(keys, 24), *tail, first)[1]


def _long(keys: Array) -> Array:
    length = keys.shape[1]
    seed: Array = np.full(len(keys), 81, np.uint64)
    x: Array = seed * _K2 + _word(keys, 0)
    y: Array = seed * _K1 + 113
    z: Array = _smear(y * _K2 + 113) * _K2
    v: tuple[Array, Array] = (np.zeros_like(seed), np.zeros_like(seed))
    w = v

    def absorb(start: int, factor: Array | int, weight: int) -> None:
        nonlocal x, y, z, v, w
        words = [_word(keys, start + offset) for offset in range(0, _BLOCK, 8)]
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v = _stir(words[:4], v[1] * factor, x + w[0])
        w = _stir(words[4:], z + w[1], y + words[2])
        x, z = z, x

    for start in range(0, length - _BLOCK, _BLOCK):
        absorb(start, _K1, 1)
    factor = ((z & 0xFF) << 1) + _K1
    carried = w[0] + (length - 1) % _BLOCK
    v = (v[0] + carried, v[1])
    w = (carried + v[0], w[1])
    absorb(length - _BLOCK, factor, 9)
    low, high = _mix(v[0], w[0], factor), _mix(v[1], w[1], factor)
    return _mix(low + _smear(y) * _K0 + z, high + x, factor)


def _word(keys: Array, start: int, size: int = 8) -> Array:
    piece = np.ascontiguousarray(keys[:, start : start + size])
    return piece.view(f"<u{size}")[:, 0].astype(np.uint64)


def _rotate(x: Array, count: int) -> Array:
    return x >> count | x << 64 - count


def _smear(x: Array) -> Array:
    return np.asarray(x ^ x >> 47)


def _mix(u: Array, v: Array, factor: Array) -> Array:
    mixed: Array = _smear((v ^ _smear((u ^ v) * factor)) * factor) * factor
    return mixed


def _stir(words: list[Array], a: Array, b: Array) -> tuple[Array, Array]:
    head = a + words[0]
    body = head + words[1] + words[2]
    return body + words[3], _rotate(b + head + words[3], 21) + _rotate(body, 44) + head
