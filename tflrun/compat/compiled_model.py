"""LiteRT's `CompiledModel` API, which `tflrun.compiled_model` exports."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tflrun.compat.buffers import TensorBuffer
from tflrun.compat.errors import raising
from tflrun.compat.workspace import Workspace, Workspaces, blank
from tflrun.errors import BackendError, InputError
from tflrun.ir.graph import Graph, Signature, Tensor
from tflrun.log import warn
from tflrun.model_file import Source

_UNNAMED = "<placeholder signature>"  # LiteRT's key for a file that has no signatures
_HOST_MEMORY = 1  # LiteRT's number for that type of buffer


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    """REFERENCE chooses the `reference` backend. The others change nothing."""

    DELEGATE = XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0  # 0 is tflrun's default
    kernel_mode: CpuKernelMode | None = None


@dataclass
class GpuOptions:
    enforce_f32: bool = (
        False  # tflrun computes in float32 anyway, unless `precision` says otherwise
    )


@dataclass
class Options:
    hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU
    cpu_options: CpuOptions = field(default_factory=CpuOptions)
    gpu_options: GpuOptions = field(default_factory=GpuOptions)

    @classmethod
    def create(cls) -> Options:
        return cls()


class _Side(NamedTuple):
    """A signature's inputs or outputs, by name and in their subgraph's order."""

    workspace: Workspace
    tensors: Mapping[str, Tensor]
    noun: str

    def named(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"there is no {self.noun} {name!r}: they are {list(self.tensors)}")
        return self.tensors[name]

    def at(self, index: int) -> Tensor:
        if not 0 <= index < len(self.tensors):
            raise InputError(f"there is no {self.noun} {index}: there are {len(self.tensors)}")
        return list(self.tensors.values())[index]

    def buffer(self, tensor: Tensor) -> TensorBuffer:
        return TensorBuffer(blank(tensor, self.workspace.shape(tensor)))

    def requirements(self, tensor: Tensor) -> dict[str, Any]:
        size = math.prod(self.workspace.shape(tensor)) * tensor.dtype.itemsize
        return {"buffer_size": size, "supported_types": [_HOST_MEMORY]}

    def details(self) -> dict[str, Any]:
        return {
            name: {
                "name": tensor.name,
                "index": tensor.index,
                "dtype": tensor.dtype.name,
                "shape": list(self.workspace.shape(tensor)),
            }
            for name, tensor in self.tensors.items()
        }


class CompiledModel:
    """A replacement for LiteRT's `CompiledModel`. Further keywords are those of `tflrun.load`.

    Each error is a `tflrun.Error`, and also the ValueError or RuntimeError that LiteRT raises.
    """

    def __init__(self, source: Source, **keywords: Any) -> None:
        with raising(RuntimeError):
            self._open: Workspaces | None = Workspaces(source, keywords)
        graphs, signatures = self._open.module.graphs, self._open.module.signatures.values()
        ordered = [_in_subgraph_order(each, graphs[each.subgraph]) for each in signatures]
        unnamed = Signature(_UNNAMED, 0, _by_name(graphs[0].inputs), _by_name(graphs[0].outputs))
        self._signatures = ordered or [unnamed]

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: object = None,
        options: Options | None = None,
        **keywords: Any,
    ) -> CompiledModel:
        return cls(model_path, **_load_keywords(hardware_accel, options) | keywords)

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: object = None,
        options: Options | None = None,
        **keywords: Any,
    ) -> CompiledModel:
        return cls(model_data, **_load_keywords(hardware_accel, options) | keywords)

    def __enter__(self) -> CompiledModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open = None

    def get_num_signatures(self) -> int:
        return len(self._signatures)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {s.name: {"inputs": [*s.inputs], "outputs": [*s.outputs]} for s in self._signatures}

    def get_signature_index(self, key: str) -> int:
        return next((i for i, s in enumerate(self._signatures) if s.name == key), -1)

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        with raising(RuntimeError):
            key = self._signature(index).name
        return {"key": key, **self.get_signature_list()[key]}

    def is_fully_accelerated(self) -> bool:
        """Whether no operator falls back from the preferred backend."""
        with raising(RuntimeError):
            sides = [self._inputs(signature.name) for signature in self._signatures]
            return not any(p.reason for side in sides for p in side.workspace.inspector.placements)

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        with raising(RuntimeError):
            return self._inputs(signature_key).details()

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        with raising(RuntimeError):
            return self._outputs(signature_key).details()

    def get_input_buffer_requirements(
        self, input_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        with raising(RuntimeError):
            inputs = self._inputs(signature_index)
            return inputs.requirements(inputs.at(input_index))

    def get_output_buffer_requirements(
        self, output_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        with raising(RuntimeError):
            outputs = self._outputs(signature_index)
            return outputs.requirements(outputs.at(output_index))

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        with raising(RuntimeError):
            inputs = self._inputs(signature_index)
            return list(map(inputs.buffer, inputs.tensors.values()))

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        with raising(RuntimeError):
            outputs = self._outputs(signature_index)
            return list(map(outputs.buffer, outputs.tensors.values()))

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        with raising(RuntimeError):
            inputs = self._inputs(signature_key)
            return inputs.buffer(inputs.named(input_name))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        with raising(RuntimeError):
            outputs = self._outputs(signature_key)
            return outputs.buffer(outputs.named(output_name))

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        with raising(RuntimeError):
            inputs = self._inputs(signature_index)
            inputs.workspace.check_size(inputs.at(input_index), dims)
            inputs.workspace.resize(inputs.at(input_index), dims, only_free_axes=strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        with raising(ValueError):
            inputs = self._inputs(signature_key)
            inputs.named(input_name)
        position = list(inputs.tensors).index(input_name)
        self.resize_input_tensor(position, dims, self.get_signature_index(signature_key), strict)

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        with raising(RuntimeError):
            signature = self._signature(signature_index)
            counts = len(signature.inputs), len(signature.outputs)
            if (len(input_buffers), len(output_buffers)) != counts:
                raise InputError("give {} input buffers and {} output buffers".format(*counts))
        given = dict(zip(signature.inputs, input_buffers, strict=True))
        wanted = dict(zip(signature.outputs, output_buffers, strict=True))
        self.run_by_name(signature.name, given, wanted)

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        with raising(RuntimeError):
            inputs, outputs = self._inputs(signature_key), self._outputs(signature_key)
            if input_map.keys() != inputs.tensors.keys():
                raise InputError(f"the inputs are {list(inputs.tensors)}, not {list(input_map)}")
            workspace, results = inputs.workspace, list(map(outputs.named, output_map))
            for name, tensor in inputs.tensors.items():
                workspace.write(tensor, input_map[name]._as_input(workspace.shape(tensor)))
            workspace.invoke()
            for tensor, buffer in zip(results, output_map.values(), strict=True):
                buffer._receive(workspace.read(tensor))

    def _signature(self, key: int | str) -> Signature:
        index = self.get_signature_index(key) if isinstance(key, str) else key
        if not 0 <= index < len(self._signatures):
            known = [signature.name for signature in self._signatures]
            raise InputError(f"there is no signature {key!r}: they are {known}")
        return self._signatures[index]

    def _inputs(self, key: int | str) -> _Side:
        if self._open is None:
            raise InputError("the model is closed")
        signature = self._signature(key)
        named = self._open.module.signatures
        workspace = self._open.of(signature.name) if named else self._open.main
        return _Side(workspace, signature.inputs, "input")

    def _outputs(self, key: int | str) -> _Side:
        """Return the outputs, with the shapes that follow from the inputs' current ones."""
        workspace = self._inputs(key).workspace
        workspace.allocate()
        return _Side(workspace, self._signature(key).outputs, "output")


def _in_subgraph_order(signature: Signature, graph: Graph) -> Signature:
    def ordered(named: Mapping[str, Tensor], ends: Sequence[Tensor]) -> dict[str, Tensor]:
        position = {tensor.index: at for at, tensor in enumerate(ends)}
        return dict(sorted(named.items(), key=lambda item: position.get(item[1].index, len(ends))))

    inputs = ordered(signature.inputs, graph.inputs)
    return replace(signature, inputs=inputs, outputs=ordered(signature.outputs, graph.outputs))


def _by_name(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Name tensors as the file does. One whose name is taken gains "#" and its position."""
    named: dict[str, Tensor] = {}
    for position, tensor in enumerate(tensors):
        named[f"{tensor.name}#{position}" if tensor.name in named else tensor.name] = tensor
    return named


def _load_keywords(hardware: HardwareAccelerator | None, options: Options | None) -> dict[str, Any]:
    """Translate LiteRT's options, which may be objects of its own classes, to those of `load`."""
    with raising(ValueError):
        if options is not None and hardware is not None:
            raise InputError("give either hardware_accel or options")
    if options is None and hardware is None:
        return {}
    options = options or Options(hardware or HardwareAccelerator.CPU)
    wanted, on_cpu = options.hardware_accelerators, options.cpu_options or CpuOptions()
    cpu, gpu = wanted & HardwareAccelerator.CPU, wanted & HardwareAccelerator.GPU
    if wanted & HardwareAccelerator.NPU:
        with raising(RuntimeError):
            if not (cpu or gpu):
                raise BackendError("tflrun runs on no NPU: allow the CPU or the GPU too")
        warn("tflrun runs on no NPU, so the other accelerators are used")
    backend = "auto" if cpu and gpu else "acl_cl" if gpu else "cpu"
    if not gpu and on_cpu.kernel_mode == CpuKernelMode.REFERENCE:
        backend = "reference"
    return {"backend": backend, "threads": on_cpu.num_threads if on_cpu.num_threads > 0 else None}
