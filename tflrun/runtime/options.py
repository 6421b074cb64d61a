"""The arguments of `load`, and the backend table that they and the environment lead to."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, get_args

import numpy as np

from tflrun.backends.base import Precision, Settings
from tflrun.backends.table import REFERENCE, BackendTable, backend_name
from tflrun.cores import usable_cores
from tflrun.errors import BackendError, InputError
from tflrun.runtime.interface import Interface


class Normalization(NamedTuple):
    """An input is (pixel - mean) / std. Each is a number or nested lists, and is broadcast."""

    mean: object
    std: object


class Options(NamedTuple):
    backend: str
    op_backends: dict[str | int, str]
    strict: bool
    device: int | str | None
    threads: int | None
    precision: Precision
    signature: str | None
    winograd: bool
    carry: Mapping[str, str] = {}
    asymmetric: bool = False  # quantize activations with a zero point. Only `text` sets it
    pixels: Normalization | None = None  # take a picture's bytes. Only `streaming` sets it
    # The signature and name of each input that takes its rows' last keys. Only `text` sets them.
    causal_masks: tuple[tuple[str, str], ...] = ()

    def check(self) -> None:
        if not isinstance(self.winograd, bool | np.bool_):
            raise InputError(f"winograd must be True or False, not {self.winograd!r}")
        if self.precision not in get_args(Precision):
            raise InputError(f"precision must be float32 or float16, not {self.precision!r}")
        names = [*self.carry, *self.carry.values()] if isinstance(self.carry, Mapping) else [None]
        if not all(isinstance(name, str) for name in names):
            raise InputError(
                f"carry must map names of outputs to names of inputs, not {self.carry!r}"
            )
        threads = self.threads
        if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
            raise InputError(f"threads must be at least 1, not {threads!r}")


def nnfw_variables() -> list[tuple[str, str]]:
    names = [name for name in os.environ if name.startswith("OP_BACKEND_") or name == "BACKENDS"]
    return [(name, os.environ[name]) for name in sorted(names)]


def start_backend(options: Options) -> None:
    """Start the GPU's driver in the background, if the options name that backend."""
    if options.backend != "auto" and backend_name(options.backend) == "acl_cl":
        from tflrun.backends.acl_cl.runtime.early_start import start_drivers

        start_drivers(open_gpu=options.device is None)


def open_table(
    options: Options, interface: Interface, operator_types: Callable[[], Sequence[str]]
) -> BackendTable:
    """`operator_types` lists the entry's operators. It parses the model, so it is seldom called."""
    named = None if options.backend == "auto" else options.backend
    inherited: dict[str | int, str] = {}
    if options.backend != REFERENCE and nnfw_variables():
        from tflrun.runtime import nnfw

        named = nnfw.preferred_backend() if named is None else named
        inherited = nnfw.overrides()
    overrides = {}
    if options.op_backends or inherited:
        overrides = _overrides(options.op_backends, inherited, operator_types())
    table = BackendTable(
        "acl_cl" if named is None else named,
        overrides,
        Settings(options.device, options.threads, options.precision, bool(options.winograd)),
        options.strict,
        interface.subgraph,
        automatic=named is None and options.device is None,
    )
    if table.automatic:
        _choose_preferred(table, interface)
    # To ask for OpenCL where there is none is an error, not a fallback.
    asked_for = (*table.overrides.values(), None if table.automatic else table.preferred)
    if "acl_cl" in asked_for and isinstance(opened := table.open("acl_cl"), str):
        raise BackendError(opened)
    return table


def _choose_preferred(table: BackendTable, interface: Interface) -> None:
    """Prefer a GPU for a large model. If a broken driver may hide one, that is a fallback."""
    table.preferred = "cpu"
    if not interface.workload.suits_gpu(table.settings.threads or usable_cores()):
        return
    from tflrun.backends.acl_cl import has_gpu

    try:
        if has_gpu():
            table.preferred = "acl_cl"
    except BackendError as fault:
        if "acl_cl" not in table.overrides.values():  # which any device would satisfy
            table.preferred = "acl_cl"
            table.close("acl_cl", str(fault))


def _overrides(
    given: Mapping[str | int, str], inherited: Mapping[str | int, str], types: Sequence[str]
) -> dict[str | int, str]:
    """Check the caller's overrides, and add those of the environment that yield to them."""
    from tflrun.ops import operations

    by_capitals = {name.upper(): name for name in operations()}
    overrides: dict[str | int, str] = {}
    for key, backend in given.items():
        if not isinstance(key, str):
            if not (isinstance(key, Integral) and 0 <= key < len(types)):
                raise InputError(f"there is no operator {key!r}: the model has {len(types)}")
            overrides[key] = backend
        elif key.upper() in by_capitals:
            overrides[by_capitals[key.upper()]] = backend
        else:
            raise InputError(f"there is no operator type {key!r}; `tflrun ops` lists them")
    # An index in the environment must not beat a type that the caller gave.
    claimed = {index for index, op in enumerate(types) if op in overrides}
    return {key: name for key, name in inherited.items() if key not in claimed} | overrides
