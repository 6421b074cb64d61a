"""Keeps a signature's plans on disk, so that a warm start neither parses nor compiles.

The key holds whatever is known before the model is opened. What is known only afterwards, such as
the device that `auto` chose, is stored beside the plans and compared.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun import records
from tflrun.backends.table import BackendTable
from tflrun.cache import DiskCache, cache_key, installation_key
from tflrun.ir.quantization import Quantization
from tflrun.limits import limits_in_force
from tflrun.model_file import ModelFile
from tflrun.runtime.interface import Carried, Interface
from tflrun.runtime.options import Options, nnfw_variables
from tflrun.runtime.plan import RECORD_TYPES, Plan, Step
from tflrun.runtime.ports import Port
from tflrun.runtime.workload import Workload


class StoredPlans(NamedTuple):
    interface: Interface
    preferred: str
    backends: dict[str, str]  # the identity of each that was open
    plans: dict[int, Plan]
    # The steps of a run with the declared shapes. One that a plan has is named by its subgraph,
    # its start, and its place among the steps that start there.
    forecast: list[Step | tuple[int, int, int]]

    def suit(self, table: BackendTable) -> bool:
        """Whether this table would lead to the same plans."""
        return table.preferred == self.preferred and all(
            getattr(table.open(name), "identity", None) == identity
            for name, identity in self.backends.items()
        )

    def forecast_steps(self) -> list[Step]:
        return [
            step if isinstance(step, Step) else self.plans[step[0]].steps[step[1]][step[2]]
            for step in self.forecast
        ]


class PlanStore:
    """The cache's entry for one signature of one file, loaded with these options."""

    def __init__(self, file: ModelFile, options: Options, signature: str | None) -> None:
        # Users' operators can replace tflrun's own, and the C library fills some lookup tables.
        users_operators = sorted(getattr(sys.modules.get("tflrun.ops.custom"), "DECLARED", ()))
        system = (np.__version__, sys.platform, _c_library(), installation_key())
        chosen = (options, signature, nnfw_variables(), limits_in_force(), users_operators)
        self._key = cache_key(file.identity, repr(system), repr(chosen))
        self._disk = DiskCache("plans")

    def read(self) -> StoredPlans | None:
        if (content := self._disk.get(self._key)) is None:
            return None
        types = (StoredPlans, Interface, Carried, Workload, Port, Quantization, *RECORD_TYPES)
        stored: StoredPlans = records.decode(content, types)
        return stored

    def write(
        self,
        interface: Interface,
        table: BackendTable,
        plans: Mapping[int, Plan],
        forecast: Sequence[Step],
    ) -> None:
        opened = {name: b.identity for name, b in table.opened.items() if not isinstance(b, str)}
        if len(opened) < len(table.opened):
            return  # the fault that closed a backend may be gone next time
        places = {
            step: (plan.subgraph, start, place)
            for plan in plans.values()
            for start, steps in plan.steps.items()
            for place, step in enumerate(steps)
        }
        named = [places.get(step) or replace(step, executable=None) for step in forecast]
        stored = StoredPlans(interface, table.preferred, opened, dict(plans), named)
        self._disk.put(self._key, records.encode(stored))


def _c_library() -> str | None:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (AttributeError, OSError, ValueError):  # it is not glibc
        return None
