"""The Python interface: `load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from tflrun.backends.base import Precision
from tflrun.backends.placement import Placement
from tflrun.bundles import open_model
from tflrun.errors import BackendError
from tflrun.model_file import ModelFile, Source
from tflrun.runtime.executor import Executor
from tflrun.runtime.inspector import Inspector
from tflrun.runtime.options import Options
from tflrun.runtime.plan_cache import PlanCache
from tflrun.runtime.ports import Outputs, Port
from tflrun.runtime.session import Session


class Model:
    """A loaded model. Threads may share one: their runs take turns.

    It pickles as its file and options, without its state.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(
        self, session: Session, signature: str | None, reload: Callable[[], Model]
    ) -> None:
        try:
            cache = PlanCache(session, signature)
            cache.plan_declared_shapes()
        except MemoryError as error:
            raise BackendError(f"out of memory while loading the model. {error}") from error
        self.inputs, self.outputs = cache.interface.inputs, cache.interface.outputs
        self._session, self._executor = session, Executor(cache)
        self._reload = reload
        self._by_signature: dict[str, Model] = {}

    def run(self, /, *ordered: Any, **named: Any) -> Outputs:
        """Run once, on arrays in the subgraph's order or by name. State carries over."""
        return Outputs(self.outputs, self._executor.run(ordered, named))

    def stream(self, samples: Iterable[Any]) -> Iterator[Outputs]:
        """Run on each sample in turn: an array, a tuple of arrays, or a mapping from names.

        The rows of one array may be read a sample early, which keeps a GPU busy.
        """
        if isinstance(samples, np.ndarray) and len(self.inputs) == 1:
            runs = self._executor.run_each(zip(samples))
            for _ in range(len(samples)):
                with self._session.lock:
                    results = next(runs)
                yield Outputs(self.outputs, results)
            return
        for sample in samples:
            if isinstance(sample, Mapping):
                yield self.run(**sample)
            elif isinstance(sample, tuple) or len(self.inputs) != 1:
                yield self.run(*sample)
            else:
                yield self.run(sample)

    def reset(self) -> None:
        """Return variables and carried inputs to how they were after loading."""
        self._session.reset()

    @property
    def placement(self) -> list[Placement]:
        """Each operator of the last run; before any, of a run with the declared shapes."""
        return self._executor.placements

    @property
    def signatures(self) -> list[str]:
        """The names of the file's signatures."""
        return list(self._executor.interface.signatures)

    def signature(self, name: str) -> Model:
        """Return a model for another signature of the file, with the same options and state."""
        if name == self._executor.cache.signature:
            return self
        with self._session.lock:
            if name not in self._by_signature:
                if self._executor.cache.unsaved:  # or a signature that never runs is never stored
                    self._executor.cache.save()
                reload = partial(_reloaded_signature, self._reload, name)
                self._by_signature[name] = Model(self._session, name, reload)
            return self._by_signature[name]

    def __reduce__(self) -> tuple[Callable[[], Model], tuple[()]]:
        return self._reload, ()


def load(
    path: Source,
    backend: str = "auto",
    op_backends: Mapping[str | int, str] | None = None,
    strict: bool = False,
    device: int | str | None = None,
    threads: int | None = None,
    precision: Precision = "float32",
    signature: str | None = None,
    *,
    winograd: bool = True,
    carry: Mapping[str, str] | None = None,
) -> Model:
    """Load a .tflite model from a path or from its bytes.

    The file may also be a .litertlm or .task bundle; `FILE.task:MEMBER` names one of its models.
    `backend` is the preferred backend. `op_backends` overrides it by operator type or index, and an
    index wins. With `strict`, any fallback is an error. `winograd=False` makes the CPU compute
    every convolution and matrix product directly.

    `carry` maps outputs to the inputs that they feed in the next run, by name. Both leave the
    model's ports. Such an input starts as zeros, and a run may still be given it.
    """
    overrides = dict(op_backends or {})
    options = Options(backend, overrides, strict, device, threads, precision, signature, winograd)
    options = options._replace(carry=copy(carry or {}))
    options.check()
    file = open_model(path)
    source = os.path.abspath(path) if isinstance(path, str | os.PathLike) else bytes(path)
    internal = ("asymmetric", "pixels", "causal_masks")
    keywords = {name: value for name, value in options._asdict().items() if name not in internal}
    return load_file(file, options, partial(load, source, **keywords))


def load_file(
    file: ModelFile, options: Options, reload: Callable[[], Model] | None = None
) -> Model:
    """Load an open file with checked options. It is not a public interface."""
    session = Session(file, options)
    with session.loading():
        return Model(session, options.signature, reload or partial(load_file, file, options))


def introspect(model: Model) -> Inspector:
    """Return the view of a model that tflrun's own tools use. It is not a public interface."""
    return Inspector(model._executor)


def _reloaded_signature(reload: Callable[[], Model], name: str) -> Model:
    return reload().signature(name)
