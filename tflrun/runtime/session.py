"""What all signatures of a loaded model share: its file, backends, weights and state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from tflrun.backends.base import Backend
from tflrun.backends.table import BackendTable
from tflrun.backends.values import Value
from tflrun.backends.weights import WeightCache, cancel_prefault
from tflrun.errors import InputError
from tflrun.forking import run_lock
from tflrun.log import warn
from tflrun.model_file import ModelFile
from tflrun.process_settings import compiling
from tflrun.runtime.interface import Interface, describe
from tflrun.runtime.options import Options, open_table

if TYPE_CHECKING:
    from tflrun.ir.graph import Module


class Session:
    table: BackendTable  # from the first call of `open_table` on

    def __init__(self, file: ModelFile, options: Options) -> None:
        self.file, self.options = file, options
        self.lock = run_lock()  # runs take turns, since they share state and scratch memory
        self.state: dict[Hashable, Value] = {}  # by slot; one that is absent has its initial value
        self.resources: dict[Hashable, Any] = {}  # what operators on the host keep
        self._module: Module | None = None
        self._carrying: dict[str | None, Interface | InputError] = {}  # by signature
        self._operator_types: list[list[str]] = []
        self._may_warm_up, self._after_loading = False, ExitStack()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Enclose the opening of the first signature, which may call `warm_up`."""
        with compiling(), self._after_loading:
            self._may_warm_up = True
            yield
            self._may_warm_up = False

    def warm_up(self, backend: str) -> None:
        """Use an idle core while the model is planned, if `backend` is the CPU's."""
        if self._may_warm_up and backend == "cpu":
            from tflrun.backends.cpu.warm_up import warm_up

            self._may_warm_up = False
            self._after_loading.callback(warm_up(self.file, self.options.threads))

    @property
    def module(self) -> Module:
        """The parsed model, after the graph passes. A start from stored plans may never need it."""
        if self._module is None:
            with compiling():
                from tflrun.compiler.pipeline import run_graph_passes
                from tflrun.loader.module import read_module

                module = read_module(self.file)
                if len(module.signatures) > 1:  # their integer weights will be read from the file
                    cancel_prefault(self.file)
                self._operator_types = [[node.op for node in g.nodes] for g in module.graphs]
                if self.options.pixels:
                    from tflrun.runtime.computed_inputs import take_pixels

                    take_pixels(module, self.options.signature, self.options.pixels)
                if self.options.causal_masks:
                    from tflrun.runtime.computed_inputs import take_last_keys

                    take_last_keys(module, self.options.causal_masks)
                run_graph_passes(module, self.options.asymmetric)
                if self.options.carry:
                    from tflrun.runtime.carry import expose_carried

                    names = [self.options.signature, None, *module.signatures]
                    declared = {n: describe(module, self.file, n) for n in dict.fromkeys(names)}
                    self._carrying = expose_carried(module, declared, self.options.carry)
                self._module = module
        return self._module

    def describe(self, signature: str | None) -> Interface:
        module = self.module
        if isinstance(found := self._carrying.get(signature), InputError):
            raise found
        return found or describe(module, self.file, signature)

    def with_own_state(self) -> Session:
        """Return a session of the same module, which has no backend table yet."""
        other = Session(self.file, self.options)
        other._module, other._carrying = self.module, self._carrying
        return other

    def open_table(self, interface: Interface) -> None:
        """Choose the backends for the first signature that is opened. The others follow it."""

        def operator_types() -> Sequence[str]:
            assert self.module
            return self._operator_types[interface.subgraph]

        if not hasattr(self, "table"):
            for warning in interface.warnings:
                warn(warning)
            self.table = open_table(self.options, interface, operator_types)

    def weights(self, backend: Backend, interface: Interface) -> WeightCache:
        free_axes = any(-1 in port.shape_signature for port in interface.inputs)
        several = len(interface.signatures) > 1
        return WeightCache(self.file, backend.address_space, several, free_axes)

    def reset(self) -> None:
        with self.lock:
            self.state.clear()
            self.resources.clear()
