"""Lists a file's signatures before it is loaded, so that a caller can choose what to carry."""

from __future__ import annotations

from typing import NamedTuple

from tflrun import records
from tflrun.cache import DiskCache, cache_key, installation_key
from tflrun.ir.quantization import Quantization
from tflrun.model_file import ModelFile
from tflrun.process_settings import compiling
from tflrun.runtime.ports import Port, ports


class Ports(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@compiling()
def read_signatures(file: ModelFile) -> dict[str, Ports]:
    """Return each signature's ports. They are stored with the plans, so a warm start is quick."""
    disk, key = DiskCache("plans"), cache_key(file.identity, installation_key(), "signatures")
    if (stored := disk.get(key)) is None:
        from tflrun.loader.module import peek_at_module

        module, found = peek_at_module(file), {}
        for name, signature in module.signatures.items():
            graph = module.graphs[signature.subgraph]
            inputs = ports(graph.inputs, signature.inputs, "input")
            found[name] = Ports(inputs, ports(graph.outputs, signature.outputs, "output"))
        stored = records.encode(found)
        disk.put(key, stored)
    signatures: dict[str, Ports] = records.decode(stored, (Ports, Port, Quantization))
    return signatures
