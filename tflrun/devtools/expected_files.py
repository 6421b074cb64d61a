"""Reads the outputs that --expect names, for one run or sample by sample for a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tflrun.errors import InputError
from tflrun.io.binding import parse_arguments
from tflrun.io.decode.arrays import Npy, Raw
from tflrun.io.decode.files import decode
from tflrun.io.decode.reading import naming_errors
from tflrun.ir.types import STRING, Array
from tflrun.runtime.ports import Port, position_of


class ExpectedFiles:
    """The `[NAME=]FILE` arguments. With `streaming`, arrays have the samples on their first axis.

    A raw file has no shapes or types, so it takes those of the actual outputs.
    """

    def __init__(
        self, arguments: Sequence[str], outputs: Sequence[Port], streaming: bool, closing: ExitStack
    ) -> None:
        self._streaming = streaming
        self._arrays: dict[int, tuple[str, Iterator[Array]]] = {}
        self._raw: dict[int, tuple[str, Raw]] = {}
        parsed = parse_arguments(arguments)
        for number, (name, path) in enumerate(parsed):
            contents = decode(path, closing)
            positions = _positions(name or (str(number) if parsed[1:] else None), outputs)
            if isinstance(raw := contents.get(""), Raw):
                self._raw |= dict.fromkeys(positions, (path, raw))
                continue
            if len(contents) == len(positions) == 1:
                keys = dict(zip(positions, contents, strict=True))
            else:
                keys = _matched(path, list(contents), outputs)
            for position in (position for position in keys if position in positions):
                if not isinstance(array := contents[keys[position]], Npy):
                    raise InputError(f"{path}: --expect reads .npy, .npz and raw files")
                self._arrays[position] = path, self._samples(array)

    def take(self, actual: Sequence[Array]) -> dict[int, Array] | None:
        """Return the next sample's expected outputs by position, or None if a file has ended."""
        expected = {}
        for position, (path, samples) in self._arrays.items():
            with naming_errors(path):
                if (array := next(samples, None)) is None:
                    return None
            lacks_batch = self._streaming and (1, *array.shape) == actual[position].shape
            expected[position] = array[None] if lacks_batch else array
        for position, (path, raw) in self._raw.items():
            like = actual[position]
            if like.dtype == STRING:
                raise InputError(f"{path}: a raw file cannot hold strings")
            if self._streaming and like.size and not raw.size():
                return None
            if not self._streaming and position == min(self._sharing(raw)):
                _check_size(path, raw.size(), [actual[at] for at in self._sharing(raw)])
            with naming_errors(path):
                rows = raw.rows(like.dtype.newbyteorder("<"), like.shape, 1, 1)
                expected[position] = next(rows)[0, ...]
        return expected

    def has_more(self) -> bool:
        """Say whether any file holds a further sample."""
        for path, samples in self._arrays.values():
            with naming_errors(path):
                if next(samples, None) is not None:
                    return True
        return any(raw.size() for _, raw in self._raw.values())

    def _sharing(self, raw: Raw) -> list[int]:
        return [position for position, (_, other) in self._raw.items() if other is raw]

    def _samples(self, array: Npy) -> Iterator[Array]:
        if not self._streaming:
            yield array.read()
        elif not array.shape:
            raise InputError("it holds a scalar, which has no first axis for the samples")
        else:
            yield from (rows[0, ...] for rows in array.rows(1))


def _positions(name: str | None, outputs: Sequence[Port]) -> list[int]:
    """Return the position of the output with this name or number, or those of all."""
    if name is None:
        return list(range(len(outputs)))
    position = position_of(name, outputs)
    if position is None and name in map(str, range(len(outputs))):
        position = int(name)
    if position is None:
        known = ", ".join(port.name for port in outputs)
        raise InputError(f"--expect: there is no output {name!r}; the model's are: {known}")
    return [position]


def _matched(path: str, keys: Sequence[str], outputs: Sequence[Port]) -> dict[int, str]:
    """Match an archive's arrays to outputs: by name, by number, or in order."""
    named = {key: at for key in keys if (at := position_of(key, outputs)) is not None}
    if len(set(named.values())) == len(keys):
        return {at: key for key, at in named.items()}
    if len(keys) == len(outputs):
        if set(keys) == set(map(str, range(len(keys)))):
            return {int(key): key for key in keys}
        if all(named.get(key, position) == position for position, key in enumerate(keys)):
            return dict(enumerate(keys))
    held, known = ", ".join(keys) or "one array", ", ".join(port.name for port in outputs)
    raise InputError(f"{path} holds {held}, but the model's outputs are: {known}")


def _check_size(path: str, size: int, outputs: Sequence[Array]) -> None:
    if size != (wanted := sum(output.nbytes for output in outputs)):
        forms = ", ".join(f"{output.dtype}{list(output.shape)}" for output in outputs)
        advice = ". For one output, give NAME=FILE" if outputs[1:] else ""
        raise InputError(f"{path} has {size} bytes, not the {wanted} of {forms}{advice}")
