"""A model's inputs and outputs as callers see them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.errors import InputError
from tflrun.ir.quantization import Quantization
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array, DType

if TYPE_CHECKING:
    from tflrun.ir.graph import Tensor


@dataclass(frozen=True)
class Port:
    """An input or output. `name` is the signature's where there is one, else the tensor's.

    A free dimension is -1 in `shape_signature`. Without `has_rank`, both shapes are empty and an
    array of any shape fits.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType
    quantization: Quantization | None
    shape_signature: tuple[int, ...]
    tensor_name: str
    has_rank: bool = True

    def __str__(self) -> str:
        extents = ", ".join("?" if extent < 0 else str(extent) for extent in self.shape_signature)
        element = "string" if self.dtype == STRING else self.dtype
        return f"{element}[{extents if self.has_rank else '...'}]"

    def accept(self, value: Any) -> Array:
        """Return the value as an array for this input. An array is never reshaped or cast."""
        try:
            array = as_strings(value) if self.dtype.hasobject else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"input {self.name!r} is not an array: {error}") from error
        if array.dtype is self.dtype and array.shape == self.shape:
            return array
        if array.dtype != self.dtype:
            array = self._converted(array, typed=isinstance(value, np.ndarray | np.generic))
        if not self.fits(array.shape):
            raise InputError(
                f"input {self.name!r} must be {self}, but has shape {list(array.shape)}"
            )
        return array

    def _converted(self, array: Array, typed: bool) -> Array:
        if array.dtype.newbyteorder("=") == self.dtype:
            return array.astype(self.dtype)
        # Python's numbers have no fixed width, so they take the input's type.
        if not typed and array.dtype.kind in "biuf" and self.dtype != STRING:
            with np.errstate(all="ignore"):
                converted = array.astype(self.dtype)
            if self.dtype.kind in "fc" or np.array_equal(converted, array):
                return converted
        raise InputError(f"input {self.name!r} must be {self}, but is {array.dtype}")

    def fits(self, shape: tuple[int, ...]) -> bool:
        if shape == self.shape or not self.has_rank:
            return True
        pairs = zip(shape, self.shape_signature, strict=False)
        return len(shape) == len(self.shape) and all(wanted in (-1, n) for n, wanted in pairs)


def ports(tensors: Sequence[Tensor], named: Mapping[str, Tensor], stem: str) -> tuple[Port, ...]:
    """Return a port for each tensor, under names that are distinct and never empty."""
    unused = dict(named)
    made: dict[str, Port] = {}
    for position, tensor in enumerate(tensors):
        name = next((key for key, value in unused.items() if value is tensor), tensor.name)
        unused.pop(name, None)
        while not name or name in made:
            name = f"{name or stem}_{position}"
        free = tuple(-1 if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape))
        made[name] = Port(
            name,
            tensor.shape,
            tensor.dtype,
            tensor.quantization,
            free,
            tensor.name,
            tensor.has_rank,
        )
    return tuple(made.values())


def mask_values(dtype: DType) -> tuple[Array, Array]:
    """Return what an attention mask of this type holds for a visible key, and for a masked one."""
    if dtype.kind == "b":
        return np.array(True), np.array(False)
    # Finite, so that a row with nothing visible gives no NaN, and so that two masks can be added.
    return np.array(0, dtype), np.array(-0.7 * np.finfo(dtype).max, dtype)


def position_of(name: str, among: Sequence[Port]) -> int | None:
    """Return the position of the port with this name, or else with this tensor name."""
    for names in ([port.name for port in among], [port.tensor_name for port in among]):
        if name in names:
            return names.index(name)
    return None


def bind(inputs: Sequence[Port], ordered: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
    """Match arguments to inputs, and return their arrays in the subgraph's order."""
    if not named and len(ordered) == len(inputs):
        return [*map(Port.accept, inputs, ordered)]
    return list(bind_some(inputs, ordered, named).values())


def bind_some(
    inputs: Sequence[Port],
    ordered: Sequence[Any],
    named: Mapping[str, Any],
    optional: Collection[int] = (),
) -> dict[int, Array]:
    """Return the arrays that are given, by their positions and in that order.

    `ordered` skips the `optional` positions, unless it has more arrays than the others take.
    """
    required = [position for position in range(len(inputs)) if position not in optional]
    places = required if len(ordered) <= len(required) else range(len(ordered))
    given = dict(zip(places, ordered, strict=False))

    def wanted() -> str:
        return ", ".join(f"{inputs[at].name!r} ({inputs[at]})" for at in required) or "none"

    for name, value in named.items():
        position = position_of(name, inputs)
        if position is None:
            raise InputError(f"there is no input {name!r}; the inputs are: {wanted()}")
        if position in given:
            raise InputError(f"input {name!r} is given twice")
        given[position] = value
    if len(given) > len(inputs) or not given.keys() >= set(required):
        count = sum(position not in optional for position in given)
        raise InputError(f"the model takes {len(required)} inputs, not {count}: {wanted()}")
    return {position: inputs[position].accept(given[position]) for position in sorted(given)}


class Outputs(Sequence[Array]):
    """The arrays of one run, by position or by name. They belong to the caller."""

    __slots__ = ("_arrays", "_ports")

    def __init__(self, outputs: Sequence[Port], arrays: Sequence[Array]) -> None:
        self._ports, self._arrays = outputs, arrays

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._arrays[key]
        position = position_of(key, self._ports)
        if position is None:
            raise UnknownOutput(f"there is no output {key!r}; there are: {self.keys()}")
        return self._arrays[position]

    def __len__(self) -> int:
        return len(self._arrays)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._arrays)

    def keys(self) -> list[str]:
        return [port.name for port in self._ports]

    def __repr__(self) -> str:
        return f"Outputs({dict(zip(self.keys(), self._arrays, strict=True))})"


class UnknownOutput(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError would quote the message
