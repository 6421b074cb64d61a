"""Reads a subgraph's tensors."""

import math
from collections.abc import Sequence
from dataclasses import field
from enum import IntEnum

from tflrun.classes import dataclass
from tflrun.errors import ModelError
from tflrun.ir.graph import Tensor
from tflrun.ir.types import INT8, Array
from tflrun.limits import check_limit, check_tensor
from tflrun.loader.constants import PACKED_BITS, decode, numpy_type
from tflrun.loader.files import ExternalBuffers
from tflrun.loader.flatbuffer import Table, pick
from tflrun.loader.quantization import read_quantization
from tflrun.loader.schema import enum_names
from tflrun.loader.sparsity import densify


class _Field(IntEnum):
    SHAPE = 0
    TYPE = 1
    BUFFER = 2
    NAME = 3
    QUANTIZATION = 4
    IS_VARIABLE = 5
    SPARSITY = 6
    SHAPE_SIGNATURE = 7
    HAS_RANK = 8
    EXTERNAL_BUFFER = 10


@dataclass
class TensorReader:
    """Reads the tensors of every subgraph in a file, and limits the memory that constants take."""

    buffers: Sequence[memoryview]
    external: ExternalBuffers
    held_bytes: int = 0
    stored: dict[tuple[int, int], int] = field(default_factory=dict)  # each used buffer's size

    def read(self, tables: Sequence[Table]) -> list[Tensor]:
        tensors, index = [], 0
        try:
            for index, table in enumerate(tables):
                tensors.append(self._tensor(index, table))
            # Quantization comes second, because its scales may be stored in a later tensor.
            for index, table in enumerate(tables):
                if details := table.table(_Field.QUANTIZATION):
                    tensor = tensors[index]
                    tensor.quantization = read_quantization(details, tensor, tensors)
        except ModelError as error:
            name = tables[index].text(_Field.NAME)[:200]
            raise ModelError(f"tensor {index} ({name!r}): {error}") from error
        return tensors

    def _tensor(self, index: int, table: Table) -> Tensor:
        code = table.integer(_Field.TYPE, "b")
        stored_as = enum_names("TensorType").get(code)
        if stored_as is None:
            raise ModelError(f"type {code} is unknown")
        shape, dtype = table.integers(_Field.SHAPE), numpy_type(stored_as)
        # An empty tensor's other extents still become loops and strides.
        check_tensor([abs(extent) or 1 for extent in shape], dtype.itemsize)
        if any(extent < 0 for extent in shape):
            raise ModelError(f"its shape {list(shape)} has a negative extent")
        signature = table.integers(_Field.SHAPE_SIGNATURE)[: len(shape)]
        payload, sparsity = self._payload(table), table.table(_Field.SPARSITY)
        tensor = Tensor(
            name=table.text(_Field.NAME),
            shape=shape,
            dtype=dtype,
            free_axes=tuple(axis for axis, extent in enumerate(signature) if extent < 0),
            variable=bool(table.integer(_Field.IS_VARIABLE, "B")),
            stored_as=stored_as,
            sparse=sparsity is not None,
            index=index,
            # Older converters never set the field, so a shape or a value also counts as a rank.
            has_rank=bool(table.integer(_Field.HAS_RANK, "B") or shape or payload is not None),
        )
        if payload is not None or tensor.variable:
            self.held_bytes += math.prod(shape) * dtype.itemsize
            check_limit("total_bytes", self.held_bytes, "constants and variables take {} bytes")
        if payload is not None:
            place = table.integer(_Field.EXTERNAL_BUFFER, "I"), table.integer(_Field.BUFFER, "I")
            self.stored[place] = len(payload)
            tensor.packed_bits = 0 if sparsity else _bits_if_left_packed(tensor, payload)
            tensor.data = _read_data(payload, tensor, sparsity)
        return tensor

    def _payload(self, table: Table) -> memoryview | None:
        if identifier := table.integer(_Field.EXTERNAL_BUFFER, "I"):
            return self.external[identifier]
        buffer = table.integer(_Field.BUFFER, "I")
        return (buffer and pick(self.buffers, buffer, "buffer")) or None


def _bits_if_left_packed(tensor: Tensor, payload: memoryview) -> int:
    """Return the bits of a signed matrix whose rows are whole bytes, or else 0."""
    bits = PACKED_BITS.get(tensor.stored_as, 0)
    whole = len(tensor.shape) == 2 and tensor.shape[1] * bits % 8 == 0
    complete = math.prod(tensor.shape) * bits <= 8 * len(payload)
    return bits if tensor.dtype == INT8 and whole and complete else 0


def _read_data(payload: memoryview, tensor: Tensor, sparsity: Table | None) -> Array:
    shape, stored_as = tensor.shape, tensor.stored_as
    if tensor.packed_bits:
        shape, stored_as = (shape[0], shape[1] * tensor.packed_bits // 8), "INT8"
    size = math.prod(shape)
    values = decode(payload, stored_as, size)
    if sparsity:
        data = densify(values, tensor.shape, sparsity)
    elif values.size < size:
        raise ModelError(f"it has {values.size} values, too few for {list(tensor.shape)}")
    else:
        data = values.reshape(shape)
    data.flags.writeable = False
    return data
