"""LiteRT's `Interpreter` API, which `tflrun.interpreter` exports."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import numpy as np

from tflrun.compat.errors import also, raising
from tflrun.compat.views import Views
from tflrun.compat.workspace import Workspace, Workspaces
from tflrun.errors import BackendError, Error, InputError
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import Array
from tflrun.loader.module import read_module
from tflrun.log import warn

T = TypeVar("T")
Details = dict[str, Any]

_GENAI_REGISTERER = "pywrap_genai_ops.GenAIOpsRegisterer"  # the one that LiteRT's wheel includes


class OpResolverType(enum.Enum):
    """BUILTIN_REF chooses the `reference` backend. The others change nothing."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """Raise as LiteRT does for a missing library, so that a script falls back as it would there."""
    with raising(ValueError):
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
        if experimental_delegates:
            warn("delegates are ignored: choose with backend=")
        with raising(ValueError):
            if not (source := model_path or model_content) or (model_path and model_content):
                raise InputError("give either model_path or model_content")
            if not isinstance(experimental_op_resolver_type, enum.Enum):
                raise InputError(f"{experimental_op_resolver_type!r} is not an OpResolverType")
            if experimental_op_resolver_type.name == "BUILTIN_REF":
                options.setdefault("backend", "reference")
            keywords = {"threads": num_threads, **options}
            self._workspaces = Workspaces(source, keywords, experimental_preserve_all_tensors)
        self._module, self._main = self._workspaces.module, self._workspaces.main
        self._views = Views()

    def allocate_tensors(self) -> None:
        with raising(RuntimeError):
            self._require_no_views()
            self._main.allocate()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        with raising(ValueError):
            tensor = self._main.tensor(input_index)
            self._main.check_size(tensor, tensor_size)
        with raising(RuntimeError):
            self._require_no_views()
            self._main.resize(tensor, tensor_size, only_free_axes=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        try:  # not `raising`, which costs as much as a small model's run
            self._main.write(self._main.tensor(tensor_index), value)
        except Error as error:
            raise also(ValueError, error) from error

    def invoke(self) -> None:
        try:
            self._require_no_views()
            self._main.invoke()
        except Error as error:
            raise also(RuntimeError, error) from error

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        return _copy(self._read(tensor_index, subgraph_index))

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """Return a function that gives the tensor's array, not a copy. An input can be set so.

        The model cannot be run or resized while such an array is held.
        """
        return lambda: self._views.lend(self._read(tensor_index, 0))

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
        workspace = self._workspaces.opened.get(subgraph_index)
        return [_details(tensor, workspace) for tensor in self._tensors(subgraph_index)]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            name: {side: list(indices) for side, indices in sides.items()}
            for name, sides in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        names = list(self._module.signatures)
        with raising(ValueError):
            if signature_key is None and len(names) != 1:
                raise InputError(f"name one of the model's {len(names)} signatures: {names}")
            name = names[0] if signature_key is None else signature_key
            workspace = self._workspaces.of(name)
        signature = self._module.signatures[name]
        return SignatureRunner(workspace, signature.inputs, signature.outputs)

    # LiteRT marks the next five methods private, but many scripts and tools call them.

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        tensor = _pick(self._tensors(subgraph_index), tensor_index, "tensor")
        return _details(tensor, self._workspaces.opened.get(subgraph_index))

    def _get_op_details(self, op_index: int) -> Details:
        node = _pick(self._stored_nodes, op_index, "operator")
        return {
            "index": node.index,
            "op_name": node.op,
            "inputs": np.array([t.index if t else -1 for t in node.inputs], np.int32),
            "outputs": np.array([tensor.index for tensor in node.outputs], np.int32),
            "operand_types": [_scalar_type(tensor) for tensor in node.inputs if tensor],
            "result_types": [_scalar_type(tensor) for tensor in node.outputs],
        }

    def _get_ops_details(self) -> list[Details]:
        return [self._get_op_details(index) for index in range(len(self._stored_nodes))]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            name: {
                side: {key: tensors[key].index for key in sorted(tensors)}
                for side, tensors in (("inputs", signature.inputs), ("outputs", signature.outputs))
            }
            for name, signature in sorted(self._module.signatures.items())
        }

    def _safe_to_run(self) -> bool:
        return not self._views.held

    @cached_property
    def _stored_nodes(self) -> list[Node]:
        """The operators as the file has them, before any is folded or inlined."""
        return read_module(self._main.inspector.file).graphs[self._main.subgraph].nodes

    def _tensors(self, subgraph: int) -> list[Tensor]:
        return _pick(self._module.graphs, subgraph, "subgraph").tensors

    def _require_no_views(self) -> None:
        if self._views.held:
            raise InputError(
                "an array from tensor() is still held, and would go stale:"
                " keep the function that tensor() returns, or a copy of the array"
            )

    def _read(self, index: int, subgraph: int) -> Array:
        try:
            workspace = self._workspaces.opened.get(subgraph) if subgraph else self._main
            if workspace is None:
                raise InputError(f"subgraph {subgraph} has no signature runner")
            return workspace.read(workspace.tensor(index))
        except Error as error:
            raise also(ValueError, error) from error


class InterpreterWithCustomOps(Interpreter):
    """Takes LiteRT's registerers of native kernels, which tflrun cannot call.

    A model still loads if tflrun has its custom operators, or `tflrun.custom_op` declared them.
    """

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **keywords: Any) -> None:
        remedy = "declare any operator that tflrun lacks with tflrun.custom_op"
        for registerer in custom_op_registerers or ():
            if isinstance(registerer, str) and registerer != _GENAI_REGISTERER:
                problem = f"tflrun loads no native kernels, so it cannot look up {registerer!r}"
                raise also(ValueError, InputError(f"{problem}. Leave it out, and {remedy}"))
            warn(f"custom_op_registerers are ignored: {remedy}")
        super().__init__(**keywords)


class SignatureRunner:
    """Runs one signature on arrays given by name, resizing its inputs to fit."""

    def __init__(
        self, workspace: Workspace, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        self._workspace = workspace
        self._inputs, self._outputs = dict(sorted(inputs.items())), dict(sorted(outputs.items()))

    def __call__(self, /, **arrays: Any) -> dict[str, Array]:
        workspace = self._workspace
        with raising(ValueError):
            if arrays.keys() != self._inputs.keys():
                raise InputError(f"the inputs are {list(self._inputs)}, not {list(arrays)}")
            for name, tensor in self._inputs.items():
                workspace.resize(tensor, np.shape(arrays[name]))
            workspace.allocate(find_shapes=False)
            for name, tensor in self._inputs.items():
                workspace.write(tensor, arrays[name])
        with raising(RuntimeError):
            workspace.invoke()
            return {name: _copy(workspace.read(tensor)) for name, tensor in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: _details(tensor, self._workspace) for name, tensor in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: _details(tensor, self._workspace) for name, tensor in self._outputs.items()}


def _pick(items: Sequence[T], index: int, noun: str) -> T:
    if not 0 <= index < len(items):
        raise also(ValueError, InputError(f"there is no {noun} {index}: there are {len(items)}"))
    return items[index]


def _scalar_type(tensor: Tensor) -> type[np.generic]:
    return np.bytes_ if tensor.stored_as == "STRING" else tensor.dtype.type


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
        "dtype": _scalar_type(tensor),
        "quantization": (scales.item(), zero_points.item()) if scales.size == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": quantization.axis if quantization else 0,
            "block_size": quantization.block_size if quantization else 0,
        },
        "sparsity_parameters": {},
    }
