"""A routine: a template from `cl_kernels/`, specialized to one kernel."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cache
from itertools import accumulate
from pathlib import Path

from tflrun.backends.acl_cl.codegen.functions import Pointers
from tflrun.cache import kernel_folder
from tflrun.classes import cached_property, dataclass
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import round_up

# The values of a template's tuning parameters, by their names.
Tiling = Mapping[str, int]
Parameters = dict[str, int | str]  # a template's macros

_FUNCTION = re.compile(r"^(?:INLINE|ROUTINE) \w+ (\w+)\(", re.MULTILINE)
_TYPE = re.compile(r"^typedef .* (\w+);$", re.MULTILINE)
_INCLUDE = re.compile(r'^#include "(\w+)\.cl"$', re.MULTILINE)
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)


@cache
def template(name: str) -> str:
    text = Path(kernel_folder(), f"{name}.cl").read_text()
    return _INCLUDE.sub(lambda found: template(found[1]), text)


@dataclass(frozen=True, eq=False)
class Routine:
    """A device function that does one work-group's share of a kernel."""

    kernel: Kernel
    template: str
    parameters: Mapping[str, int | str]
    functions: Sequence[str]
    pointers: Pointers
    groups: int
    threads: int
    scratch_bytes: int = 0
    key: str = ""  # the problem that `tiling` was chosen for
    tiling: Tiling = field(default_factory=dict)

    @cached_property
    def local_offsets(self) -> dict[Buffer, int]:
        """Where each buffer in local memory starts. They lie after the scratch memory."""
        sizes = (round_up(buffer.nbytes, 16) for buffer in self.pointers.local)
        starts = accumulate(sizes, initial=round_up(self.scratch_bytes, 16))
        return dict(zip(self.pointers.local, starts, strict=False))

    @property
    def local_bytes(self) -> int:
        return max([self.scratch_bytes, *(at + b.nbytes for b, at in self.local_offsets.items())])

    @property
    def buffers(self) -> list[Buffer]:
        """Its buffers in global memory."""
        return [buffer for buffer in self.pointers.names if buffer not in self.pointers.local]

    @cached_property
    def _body(self) -> str:
        parameters = {
            "THREADS": self.threads,
            "BUFFERS": self.pointers.declaration,
            "PASS": ", ".join(self.pointers.names.values()),
            "HAS_PROLOGUE": 0,
            "PROLOGUE": "",
            **self.parameters,
        }
        defines = [f"#define {name} {value}" for name, value in parameters.items()]
        return "\n".join([*defines, *self.functions, template(self.template)])

    @cached_property
    def name(self) -> str:
        """A name from the code's digest, so equal code on different buffers is compiled once."""
        return f"{self.template}_{hashlib.sha256(self._body.encode()).hexdigest()[:12]}"

    @property
    def source(self) -> str:
        """OpenCL C that defines the function `name`, and undefines all of its macros afterwards."""
        defined = [*_FUNCTION.findall(self._body), *_TYPE.findall(self._body)]
        renames = {name: f"{self.name}_{name}" for name in defined}
        renames["routine"] = self.name
        text = "".join(f"#define {old} {new}\n" for old, new in renames.items()) + self._body
        return text + "".join(f"#undef {name}\n" for name in dict.fromkeys(_MACRO.findall(text)))
