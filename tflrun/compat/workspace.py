"""One subgraph's tensors as LiteRT shows them: arrays that are sized, set, computed and read."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tflrun.backends.values import on_host
from tflrun.compat.intermediates import Intermediates
from tflrun.compiler.graph.refusals import EntryRefused, require_runnable
from tflrun.errors import Error, InputError
from tflrun.ir.graph import Tensor
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array, Shape
from tflrun.limits import check_tensor
from tflrun.model import introspect, load
from tflrun.model_file import Source
from tflrun.ops import operation_of
from tflrun.runtime.inspector import Inspector


class Workspace:
    """Holds a subgraph's arrays. With `keeps_all`, its intermediates can be read too."""

    def __init__(self, inspector: Inspector, keeps_all: bool = False) -> None:
        self.inspector, self.subgraph, self.graph = inspector, inspector.subgraph, inspector.graph
        runnable = self.graph.refusal is None
        self._intermediates = Intermediates(inspector) if keeps_all and runnable else None
        self._execute = (self._intermediates or inspector).execute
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
        if self._intermediates and known is None and (self._resized or _may_be_undeclared(tensor)):
            known = self._intermediates.peek(tensor)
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
                self._arrays.setdefault(tensor.index, blank(tensor, tensor.shape))
        self.reset_variable_tensors()
        if self._intermediates:
            self._intermediates.forget()
        if find_shapes and not any(operation_of(node).effects for node in self.graph.nodes):
            if self._resized:
                self._find_shapes()
            elif any(map(_may_be_undeclared, self.graph.outputs)):
                with suppress(Error):  # the model may still run on real inputs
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
        if tensor.index in self._arrays:
            return self._arrays[tensor.index]
        if self._intermediates and (kept := self._intermediates.read(tensor)) is not None:
            return kept
        remedy = "pass experimental_preserve_all_tensors=True, and invoke"
        raise InputError(f"tensor {tensor.index} is not kept: {remedy}")

    def invoke(self) -> None:
        self._require_allocation()
        self._compute()

    def reset_variable_tensors(self) -> None:
        for slot in self._variables.values():
            self.inspector.state.pop(slot.stored_key, None)

    @property
    def _resized(self) -> bool:
        return any(self._input_shapes[t.index] != t.shape for t in self.graph.inputs)

    def _require_allocation(self) -> None:
        if not self._allocated:
            raise InputError("the tensors are not allocated: call allocate_tensors() first")

    def _find_shapes(self) -> None:
        """Find shapes by a trial run: zeros are valid indices, and ones are valid divisors."""
        inputs = {tensor.index: self._arrays[tensor.index] for tensor in self.graph.inputs}
        state, keys = self.inspector.state, [slot.stored_key for slot in self.graph.state]
        before = {key: np.array(on_host(state[key])) for key in keys if key in state}
        try:
            self._compute()
        except InputError:
            numbers = [t for t in self.graph.inputs if t.dtype != STRING and t.default is None]
            self._arrays.update({t.index: np.ones(self.shape(t), t.dtype) for t in numbers})
            self._compute()
        finally:
            for key in keys:
                state.pop(key, None)
            state.update(before)
            self._arrays.update(inputs)

    def _compute(self) -> None:
        arrays, graph = self._arrays, self.graph
        results = self._execute([arrays[tensor.index] for tensor in graph.inputs])
        for tensor, result in zip(graph.outputs, results, strict=True):
            arrays[tensor.index] = result


class Workspaces:
    """Loads a model, and opens a workspace for each subgraph that is used. They share its state."""

    def __init__(self, source: Source, keywords: dict[str, Any], keeps_all: bool = False) -> None:
        try:
            main = introspect(load(source, **keywords))
        except EntryRefused as refused:  # the other signatures can run, and `allocate` names them
            if keywords.get("signature") is not None:
                raise
            keywords = {**keywords, "signature": refused.runnable[0]}
            main = introspect(load(source, **keywords)).signature(None, must_run=False)
        self.module, self.main = main.module, Workspace(main, keeps_all)
        self.opened = {main.subgraph: self.main}

    def of(self, name: str) -> Workspace:
        signature = self.module.signatures.get(name)
        if signature and signature.subgraph in self.opened:
            return self.opened[signature.subgraph]
        workspace = Workspace(self.main.inspector.signature(name))
        self.opened[workspace.subgraph] = workspace
        return workspace


def _may_be_undeclared(tensor: Tensor) -> bool:
    """Whether the file may lack a tensor's shape. A free batch alone is rightly declared as 1."""
    return not tensor.shape or any(tensor.free_axes)


def _initial(tensor: Tensor, shape: Shape) -> Array:
    """Return a tensor's first value. An input has its stored data, unless it was resized."""
    stored = tensor.default
    return stored.copy() if stored is not None and stored.shape == shape else blank(tensor, shape)


def blank(tensor: Tensor, shape: Shape) -> Array:
    return np.full(shape, b"", STRING) if tensor.dtype == STRING else np.zeros(shape, tensor.dtype)
