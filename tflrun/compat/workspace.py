"""One subgraph's tensors as LiteRT shows them: arrays that are sized, set, computed and read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tflrun.backends.values import on_host
from tflrun.compiler.graph.refusals import require_runnable
from tflrun.errors import InputError
from tflrun.ir.graph import Tensor
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array, Shape
from tflrun.limits import check_tensor
from tflrun.ops import operation_of
from tflrun.runtime.inspector import Inspector


class Workspace:
    """Holds a subgraph's arrays. With `keeps_all`, every intermediate is an output too."""

    def __init__(self, inspector: Inspector, keeps_all: bool = False) -> None:
        self.inspector, self.subgraph, self.graph = inspector, inspector.subgraph, inspector.graph
        self._intermediates: list[Tensor] = []
        if keeps_all and self.graph.refusal is None:
            computed = {tensor for node in self.graph.nodes for tensor in node.outputs}
            computed -= set(self.graph.outputs)
            self._intermediates = [tensor for tensor in self.graph.tensors if tensor in computed]
            inspector.replan(also_returning=self._intermediates)
        self._input_shapes = {tensor.index: tensor.shape for tensor in self.graph.inputs}
        self._variables = {s.before.index: s for s in self.graph.state if s.key is s.before}
        self._arrays: dict[int, Array] = {}  # by tensor index
        self._allocated = False

    def tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.graph.tensors):
            raise InputError(f"there is no tensor {index}: there are {len(self.graph.tensors)}")
        return self.graph.tensors[index]

    def shape(self, tensor: Tensor) -> Shape:
        known = self._arrays.get(tensor.index)
        return self._input_shapes.get(tensor.index, tensor.shape if known is None else known.shape)

    def check_size(self, tensor: Tensor, shape: Sequence[int]) -> None:
        if tensor.index not in self._input_shapes:
            raise InputError(f"tensor {tensor.index} is not an input")
        if np.ndim(shape) != 1 or min(shape, default=0) < 0:
            raise InputError(f"{shape} is not a shape")
        check_tensor(shape, tensor.dtype.itemsize)

    def resize(self, tensor: Tensor, shape: Sequence[int], only_free_axes: bool = False) -> None:
        shape = tuple(map(int, shape))
        if only_free_axes:
            pairs = enumerate(zip(shape, tensor.shape, strict=False))
            changed = {axis for axis, (new, old) in pairs if new != old}
            if len(shape) != len(tensor.shape) or not changed <= set(tensor.free_axes):
                raise InputError(f"only axes {list(tensor.free_axes)} of this input are free")
        if shape != self._input_shapes[tensor.index]:
            self._input_shapes[tensor.index], self._allocated = shape, False

    def allocate(self, find_shapes: bool = True) -> None:
        if self._allocated:
            return
        require_runnable(self.inspector.module, self.subgraph)
        self._arrays = {t.index: _initial(t, self.shape(t)) for t in self.graph.inputs}
        for tensor in self.graph.outputs:
            if tensor.data is None:
                self._arrays.setdefault(tensor.index, _blank(tensor, tensor.shape))
        self.reset_variable_tensors()
        resized = any(self.shape(tensor) != tensor.shape for tensor in self.graph.inputs)
        if find_shapes and resized and self._is_pure():
            self._find_shapes()
        self._allocated = True

    def write(self, tensor: Tensor, value: Any) -> None:
        array, target = np.asarray(value), self.read(tensor)
        self._require_allocation()
        if target.dtype.hasobject:
            array = as_strings(value)
        if array.dtype != target.dtype or array.shape != target.shape:
            raise InputError(
                f"tensor {tensor.index} ({tensor.name!r}) is {target.dtype}{list(target.shape)}, "
                f"but the value is {array.dtype}{list(array.shape)}"
            )
        if tensor.index in self._input_shapes:
            target[...] = array
        elif tensor.index in self._variables:
            self.inspector.state[tensor.id] = array.copy()
        else:
            raise InputError(f"tensor {tensor.index} is neither an input nor a variable")

    def read(self, tensor: Tensor) -> Array:
        if (values := tensor.values) is not None:
            return values
        if tensor.default is not None and not self._allocated:
            return tensor.default
        self._require_allocation()
        if slot := self._variables.get(tensor.index):
            return on_host(self.inspector.state.get(slot.stored_key, slot.initial))
        if tensor.index not in self._arrays:
            remedy = "pass experimental_preserve_all_tensors=True, and invoke"
            raise InputError(f"tensor {tensor.index} is not kept: {remedy}")
        return self._arrays[tensor.index]

    def invoke(self) -> None:
        self._require_allocation()
        self._compute()

    def reset_variable_tensors(self) -> None:
        for slot in self._variables.values():
            self.inspector.state.pop(slot.stored_key, None)

    def _require_allocation(self) -> None:
        if not self._allocated:
            raise InputError("the tensors are not allocated: call allocate_tensors() first")

    def _is_pure(self) -> bool:
        return not self.graph.state and not any(operation_of(n).effects for n in self.graph.nodes)

    def _find_shapes(self) -> None:
        """Find shapes by a trial run: zeros are valid indices, and ones are valid divisors."""
        try:
            self._compute()
        except InputError:
            numbers = [t for t in self.graph.inputs if t.dtype != STRING and t.default is None]
            self._arrays.update({t.index: np.ones(self.shape(t), t.dtype) for t in numbers})
            self._compute()

    def _compute(self) -> None:
        arrays, graph = self._arrays, self.graph
        results = self.inspector.execute([arrays[tensor.index] for tensor in graph.inputs])
        for tensor, result in zip([*graph.outputs, *self._intermediates], results, strict=True):
            arrays[tensor.index] = result


def _initial(tensor: Tensor, shape: Shape) -> Array:
    """Return a tensor's first value. An input has its stored data, unless it was resized."""
    stored = tensor.default
    return stored.copy() if stored is not None and stored.shape == shape else _blank(tensor, shape)


def _blank(tensor: Tensor, shape: Shape) -> Array:
    return np.full(shape, b"", STRING) if tensor.dtype == STRING else np.zeros(shape, tensor.dtype)
