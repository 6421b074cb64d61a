"""LiteRT's `Interpreter` API, which `tflrun.interpreter` exports."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from tflrun.compat.workspace import Workspace
from tflrun.compiler.graph.refusals import EntryRefused
from tflrun.errors import BackendError, Error, InputError
from tflrun.ir.graph import Tensor
from tflrun.ir.types import Array
from tflrun.log import warn
from tflrun.model import introspect, load
from tflrun.model_file import Source
from tflrun.runtime.inspector import Inspector

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    """BUILTIN_REF chooses the `reference` backend. The others change nothing."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """Raise as LiteRT does for a missing library, so that a script falls back as it would there."""
    with _raising(ValueError):
        raise BackendError(f"tflrun has no delegates, and cannot load {library}")


class Interpreter:
    """A replacement for LiteRT's `Interpreter`. Further keywords are those of `tflrun.load`.

    Each error is a `tflrun.Error`, and also the ValueError or RuntimeError that LiteRT raises.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        **options: Any,
    ) -> None:
        options = {key: v for key, v in options.items() if not key.startswith("experimental_")}
        if experimental_op_resolver_type.name == "BUILTIN_REF":
            options.setdefault("backend", "reference")
        if experimental_delegates:
            warn("delegates are ignored: choose with backend=")
        with _raising(ValueError):
            if not (source := model_path or model_content) or (model_path and model_content):
                raise InputError("give either model_path or model_content")
            main = _load_main(source, {"threads": num_threads, **options})
            self._module = main.module
            self._main = Workspace(main, keeps_all=experimental_preserve_all_tensors)
        self._workspaces = {main.subgraph: self._main}

    def allocate_tensors(self) -> None:
        with _raising(RuntimeError):
            self._main.allocate()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        with _raising(ValueError):
            tensor = self._main.tensor(input_index)
            self._main.check_size(tensor, tensor_size)
        with _raising(RuntimeError):
            self._main.resize(tensor, tensor_size, only_free_axes=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        try:  # not `_raising`, which costs as much as a small model's run
            self._main.write(self._main.tensor(tensor_index), value)
        except Error as error:
            raise _also(ValueError, error) from error

    def invoke(self) -> None:
        try:
            self._main.invoke()
        except Error as error:
            raise _also(RuntimeError, error) from error

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        return _copy(self._read(tensor_index, subgraph_index))

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """Return a function that gives the tensor's array, not a copy. An input can be set so."""
        return lambda: self._read(tensor_index, 0)

    def reset_all_variables(self) -> None:
        """Reset the variable tensors. As in LiteRT, resource variables keep their values."""
        self._main.reset_variable_tensors()

    def num_subgraphs(self) -> int:
        return len(self._module.graphs)

    def get_input_details(self) -> list[Details]:
        return [_details(tensor, self._main) for tensor in self._main.graph.inputs]

    def get_output_details(self) -> list[Details]:
        return [_details(tensor, self._main) for tensor in self._main.graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        with _raising(ValueError):
            if not 0 <= subgraph_index < self.num_subgraphs():
                raise InputError(f"there is no subgraph {subgraph_index}")
        workspace = self._workspaces.get(subgraph_index)
        return [_details(t, workspace) for t in self._module.graphs[subgraph_index].tensors]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            name: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for name, signature in sorted(self._module.signatures.items())
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        names = list(self._module.signatures)
        with _raising(ValueError):
            if signature_key is None and len(names) != 1:
                raise InputError(f"name one of the model's {len(names)} signatures: {names}")
            name = names[0] if signature_key is None else signature_key
            signature = self._module.signatures.get(name)
            if signature is None or signature.subgraph not in self._workspaces:
                workspace = Workspace(self._main.inspector.signature(name))
                self._workspaces[workspace.subgraph] = workspace
        signature = self._module.signatures[name]
        workspace = self._workspaces[signature.subgraph]
        return SignatureRunner(workspace, signature.inputs, signature.outputs)

    def _read(self, index: int, subgraph: int) -> Array:
        try:
            workspace = self._workspaces.get(subgraph) if subgraph else self._main
            if workspace is None:
                raise InputError(f"subgraph {subgraph} has no signature runner")
            return workspace.read(workspace.tensor(index))
        except Error as error:
            raise _also(ValueError, error) from error


class SignatureRunner:
    """Runs one signature on arrays given by name, resizing its inputs to fit."""

    def __init__(
        self, workspace: Workspace, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        self._workspace = workspace
        self._inputs, self._outputs = dict(sorted(inputs.items())), dict(sorted(outputs.items()))

    def __call__(self, /, **arrays: Any) -> dict[str, Array]:
        workspace = self._workspace
        with _raising(ValueError):
            if arrays.keys() != self._inputs.keys():
                raise InputError(f"the inputs are {list(self._inputs)}, not {list(arrays)}")
            for name, tensor in self._inputs.items():
                workspace.resize(tensor, np.shape(arrays[name]))
            workspace.allocate(find_shapes=False)
            for name, tensor in self._inputs.items():
                workspace.write(tensor, arrays[name])
        with _raising(RuntimeError):
            workspace.invoke()
            return {name: _copy(workspace.read(tensor)) for name, tensor in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: _details(tensor, self._workspace) for name, tensor in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: _details(tensor, self._workspace) for name, tensor in self._outputs.items()}


def _load_main(source: Source, options: dict[str, Any]) -> Inspector:
    """Load the first subgraph. If only other signatures can run, `allocate_tensors` says so."""
    try:
        return introspect(load(source, **options))
    except EntryRefused as refused:
        if options.get("signature") is not None:
            raise
        options["signature"] = refused.runnable[0]
        return introspect(load(source, **options)).signature(None, must_run=False)


def _copy(array: Array) -> Any:
    """Return a copy, or a scalar for a tensor without axes, as LiteRT does."""
    return array.copy() if array.ndim or array.dtype.hasobject else array[()]


def _details(tensor: Tensor, workspace: Workspace | None) -> Details:
    shape = workspace.shape(tensor) if workspace else tensor.shape
    declared = [-1 if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape)]
    quantization = tensor.quantization
    scales = np.array(quantization.scales if quantization else (), np.float32).ravel()
    zero_points = np.array(quantization.zero_points if quantization else (), np.int32).ravel()
    return {
        "name": tensor.name,
        "index": tensor.index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(declared if tensor.free_axes else shape, np.int32),
        "dtype": np.bytes_ if tensor.stored_as == "STRING" else tensor.dtype.type,
        "quantization": (scales.item(), zero_points.item()) if scales.size == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": quantization.axis if quantization else 0,
            "block_size": quantization.block_size if quantization else 0,
        },
        "sparsity_parameters": {},
    }


@contextmanager
def _raising(builtin: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _also(builtin, error) from error


def _also(builtin: type[Exception], error: Error) -> Exception:
    """Return the error as a subclass of `builtin` too. Pickling restores the plain class."""
    ours = type(error)
    members = {"__reduce__": lambda self: (ours, self.args), "__module__": "tflrun"}
    both: type[Exception] = type(ours.__name__, (ours, builtin), members)
    return both(*error.args)
