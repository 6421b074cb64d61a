"""The Python interface: `load`, and the model that it returns."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, get_args

import numpy as np

from tflrun.backends.base import Precision, Settings
from tflrun.backends.placement import Placement
from tflrun.backends.table import REFERENCE, BackendTable
from tflrun.compiler.graph.prepare import prepare, require_runnable
from tflrun.errors import BackendError, InputError, ModelError
from tflrun.forking import postponing_forks, run_lock
from tflrun.ir.graph import Module, Signature
from tflrun.ir.types import Array
from tflrun.loader import Source, read_module
from tflrun.log import warn
from tflrun.ops import operations
from tflrun.runtime.auto import choose_start
from tflrun.runtime.executor import Executor
from tflrun.runtime.nnfw import overrides_from_environment, start_from_environment
from tflrun.runtime.ports import Outputs, Port, bind, ports


class Model:
    """A loaded model. Threads may share one: their runs take turns.

    It pickles as its file and options, without its state.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(
        self, executor: Executor, signature: Signature | None, reload: Callable[[], Model]
    ) -> None:
        graph = executor.module.graphs[executor.entry]
        self.inputs = ports(graph.inputs, signature.inputs if signature else {}, "input")
        self.outputs = ports(graph.outputs, signature.outputs if signature else {}, "output")
        self._executor = executor
        self._turn = run_lock()
        self._reload = reload
        self._by_signature: dict[str, Model] = {}
        self._noted: set[Placement] = set()

    def run(self, /, *ordered: Any, **named: Any) -> Outputs:
        """Run once, on arrays in the subgraph's order or by name. State carries over."""
        with self._turn:
            shortcut = None if named else self._executor.shortcut
            if shortcut and (results := shortcut.run(ordered)) is not None:
                return Outputs(self.outputs, results)
        arrays = bind(self.inputs, ordered, named)
        try:
            return Outputs(self.outputs, self._execute(arrays))
        except ModelError as error:
            self._blame_unusual_shape(arrays, error)
            raise

    def stream(self, samples: Iterable[Any]) -> Iterator[Outputs]:
        """Run on each sample in turn: an array, a tuple of arrays, or a mapping from names.

        The rows of one array may be read a sample early, which keeps a GPU busy.
        """
        if isinstance(samples, np.ndarray) and len(self.inputs) == 1:
            runs = self._run_each(zip(samples))
            for _ in range(len(samples)):
                with self._turn:
                    results = next(runs)
                yield Outputs(self.outputs, list(results))
            return
        for sample in samples:
            if isinstance(sample, Mapping):
                yield self.run(**sample)
            elif isinstance(sample, tuple) or len(self.inputs) != 1:
                yield self.run(*sample)
            else:
                yield self.run(sample)

    def reset(self) -> None:
        """Return variable tensors and resource variables to how they were after loading."""
        with self._turn:
            self._executor.reset()

    @property
    def placement(self) -> list[Placement]:
        """Each operator of the last run; before any, of a run with the declared shapes."""
        with self._turn:
            return self._executor.placements

    @property
    def signatures(self) -> list[str]:
        """The names of the file's signatures."""
        return list(self._executor.module.signatures)

    def signature(self, name: str) -> Model:
        """Another signature of the same file. It shares this model's options and state."""
        with self._turn:
            if name not in self._by_signature:
                chosen = _signature(self._executor.module, name)
                assert chosen is not None
                require_runnable(self._executor.module, chosen.subgraph)
                executor = self._executor.sharing_state(chosen.subgraph)
                executor.forecast()
                other = Model(executor, chosen, partial(_reloaded_signature, self._reload, name))
                other._turn, self._by_signature[name] = self._turn, other
            return self._by_signature[name]

    def __reduce__(self) -> tuple[Callable[[], Model], tuple[()]]:
        return self._reload, ()

    def _run_each(self, samples: Iterator[Sequence[Any]]) -> Iterator[Sequence[Array]]:
        """As `run` on each, but it may take a sample before it gives the one before.

        The caller sees to it that no other thread runs the model while it advances.
        """
        unfinished: deque[Sequence[Any]] = deque()
        for sample in samples:
            if shortcut := self._executor.shortcut:
                yield from shortcut.run_each(chain([sample], samples), unfinished)
            else:
                unfinished.append(sample)
            while unfinished:
                yield self.run(*unfinished.popleft())

    def _execute(self, arrays: Sequence[Array]) -> list[Array]:
        """A run on arrays of the right types, whatever their shapes."""
        executor = self._executor
        with self._turn:
            if executor.shortcut and (results := executor.shortcut.run(arrays)) is not None:
                return results
            try:
                results = _unshared(executor.run(executor.entry, arrays), arrays)
            except MemoryError as error:
                raise BackendError(f"out of memory. {error}") from error
            if executor.fallbacks:
                self._note_fallbacks()
        return results

    def _blame_unusual_shape(self, arrays: Sequence[Array], error: ModelError) -> None:
        """A model that fails on shapes other than those it declares has been given a bad input."""
        for port, array in zip(self.inputs, arrays, strict=True):
            if array.shape != port.shape:
                given = f"input {port.name!r} has shape {list(array.shape)}"
                declared = f"the model declares {list(port.shape) if port.has_rank else 'no rank'}"
                raise InputError(f"{error} ({given}; {declared})") from error

    def _note_fallbacks(self) -> None:
        by_cause: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
        for placement in self._executor.fallbacks:
            if placement not in self._noted:
                self._noted.add(placement)
                by_cause[placement.backend, placement.reason].append(placement.op)
        self._executor.fallbacks.clear()
        for (backend, reason), ops in by_cause.items():
            kinds = sorted(set(ops))
            shown = ", ".join(kinds) if len(kinds) <= 4 else f"{len(ops)} operators"
            warn(f"{shown} fell back to {backend} ({reason})")


@postponing_forks()
def load(
    path: Source,
    backend: str = "auto",
    op_backends: Mapping[str | int, str] | None = None,
    strict: bool = False,
    device: int | str | None = None,
    threads: int | None = None,
    precision: Precision = "float32",
    signature: str | None = None,
    winograd: bool = True,
) -> Model:
    """Load a .tflite model from a path or from its bytes.

    `backend` is the row of the backend table to start at. `op_backends` overrides it by operator
    type or index, and an index wins. With `strict`, any fallback to a lower row is an error.
    With `winograd=False`, the cpu backend uses only direct convolution.
    """
    if not isinstance(winograd, bool | np.bool_):
        raise InputError(f"winograd must be True or False, not {winograd!r}")
    if precision not in get_args(Precision):
        raise InputError(f"precision must be float32 or float16, not {precision!r}")
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise InputError(f"threads must be at least 1, not {threads!r}")
    try:
        module = read_module(path)
        chosen = _signature(module, signature)
        entry = chosen.subgraph if chosen else 0
        types = [node.op for node in module.graphs[entry].nodes]
        overrides = _overrides(op_backends or {}, types, backend != REFERENCE)
        prepare(module, entry)
        named = start_from_environment() if backend == "auto" else backend
        start = "acl_cl" if named is None else named
        settings = Settings(device, threads, precision, bool(winograd))
        automatic = named is None and device is None
        table = BackendTable(start, overrides, settings, strict, entry, automatic)
        if automatic:
            choose_start(table, module)
        _require_opencl(table)
        executor = Executor(module, table, entry)
        executor.forecast()
    except MemoryError as error:
        raise BackendError(f"out of memory while loading the model. {error}") from error
    source = os.path.abspath(path) if isinstance(path, str | os.PathLike) else bytes(path)
    options = (backend, dict(op_backends or {}), strict, device, threads, precision, signature)
    return Model(executor, chosen, partial(load, source, *options, winograd=winograd))


def _reloaded_signature(reload: Callable[[], Model], name: str) -> Model:
    return reload().signature(name)


def _require_opencl(table: BackendTable) -> None:
    """To ask for OpenCL where there is none is an error, not a fallback."""
    if "acl_cl" in (*table.overrides.values(), None if table.automatic else table.start):
        opened = table.open("acl_cl")
        if isinstance(opened, str):
            raise BackendError(opened)


def _signature(module: Module, name: str | None) -> Signature | None:
    if name is None:
        return next((s for s in module.signatures.values() if s.subgraph == 0), None)
    if name not in module.signatures:
        known = ", ".join(map(repr, module.signatures)) or "none"
        raise InputError(f"there is no signature {name!r}; the model has: {known}")
    return module.signatures[name]


def _overrides(
    given: Mapping[str | int, str], types: Sequence[str], with_environment: bool
) -> dict[str | int, str]:
    """`types` are those of the operators that an index can name."""
    spelled = {name.upper(): name for name in operations()}
    overrides: dict[str | int, str] = {}
    for key, backend in given.items():
        if not isinstance(key, str):
            if not (isinstance(key, Integral) and 0 <= key < len(types)):
                raise InputError(f"there is no operator {key!r}: the model has {len(types)}")
            overrides[key] = backend
        elif key.upper() in spelled:
            overrides[spelled[key.upper()]] = backend
        else:
            raise InputError(f"there is no operator type {key!r}; `tflrun ops` lists them")
    inherited = overrides_from_environment() if with_environment else {}
    # An index in the environment must not beat a type that the caller gave.
    claimed = {index for index, op in enumerate(types) if op in overrides}
    return {key: row for key, row in inherited.items() if key not in claimed} | overrides


def _unshared(results: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    """Copy only what the caller could otherwise see change, or could not change."""
    taken = {id(array) for array in inputs}
    owned = []
    for array in results:
        flags = array.flags
        if id(array) in taken or not (flags.owndata and flags.writeable and flags.c_contiguous):
            array = array.copy()
        taken.add(id(array))
        owned.append(array)
    return owned
