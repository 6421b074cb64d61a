"""Reads and writes case folders: model.tflite, inputs.npz, expected.npz and case.json."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tflrun.devtools.tolerance import Tolerance
from tflrun.errors import InputError
from tflrun.io.write.files import replacing, save_arrays
from tflrun.ir.types import STRING, Array

FORMAT_VERSION = 1
MODEL, INPUTS, EXPECTED, SETTINGS = "model.tflite", "inputs.npz", "expected.npz", "case.json"

Steps = Sequence[Sequence[Array]]  # for each run in turn, an array for each input or output


@dataclass(frozen=True)
class Case:
    """`facts` are the keys of case.json besides the version, the tolerances and the steps."""

    model: Path | bytes | memoryview
    inputs: Steps
    expected: Steps
    tolerances: Sequence[Tolerance]
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def exact_tolerances(self) -> Sequence[Tolerance]:
        """The tolerances under --exact: zero for quantized results of LiteRT's reference."""
        quantized = str(self.facts.get("kind")).startswith(("i8", "u8", "i16"))
        if not quantized or self.facts.get("oracle") != "reference":
            return self.tolerances
        pairs = zip(self.expected[0], self.tolerances, strict=True)
        return [Tolerance() if array.dtype.kind in "iu" else given for array, given in pairs]


def find_cases(root: Path) -> list[str]:
    """List the case folders, relative to the root. The root itself is "."."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    names = [path.parent.relative_to(root).as_posix() for path in sorted(root.rglob(SETTINGS))]
    if not names:
        raise InputError(f"there is no case in {root}: no folder there has a {SETTINGS}")
    return names


def read_case(folder: Path, with_expected: bool = True) -> Case:
    facts = _read_settings(folder / SETTINGS)
    steps = facts.pop("steps", None)
    rtol, atol = facts.pop("rtol", None), facts.pop("atol", None)
    limits = [rtol, *(atol if isinstance(atol, list) else [atol])]
    if not all(limit is None or _is_limit(limit) for limit in limits):
        raise InputError(f"{folder / SETTINGS}: rtol and atol must be numbers from 0 up")
    inputs = _read_steps(folder / INPUTS, steps)
    inputs = [[_unpadded(array, bool(steps)) for array in arrays] for arrays in inputs]
    if not with_expected:
        return Case(folder / MODEL, inputs, (), (), facts)
    expected = _read_steps(folder / EXPECTED, steps)
    count = len(expected[0])
    atols = atol if isinstance(atol, list) else [atol] * count
    if len(atols) != count:
        raise InputError(f"{folder / SETTINGS}: atol has {len(atols)} entries for {count} outputs")
    pairs = zip(default_tolerances(expected), atols, strict=True)
    tolerances = [default.overridden(rtol, limit) for default, limit in pairs]
    return Case(folder / MODEL, inputs, expected, tolerances, facts)


def default_tolerances(expected: Steps, precision: str = "float32") -> list[Tolerance]:
    """Return the widest default tolerance that any step would get, for each output."""
    return [
        max((Tolerance.default(array, precision) for array in series), key=lambda t: t.atol)
        for series in zip(*expected, strict=True)
    ]


def check_vacant(folder: Path) -> None:
    if taken := [name for name in (MODEL, INPUTS, EXPECTED, SETTINGS) if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}; --force overwrites")


def write_case(folder: Path, case: Case, overwrite: bool = False) -> None:
    """Write a case's four files, and leave any others in the folder alone."""
    if not overwrite:
        check_vacant(folder)
    stepped = len(case.inputs) > 1
    arrays = {INPUTS: _joined(case.inputs), EXPECTED: _joined(case.expected)}
    atols = [tolerance.atol for tolerance in case.tolerances]
    settings = {
        "format_version": FORMAT_VERSION,
        "rtol": max((tolerance.rtol for tolerance in case.tolerances), default=0),
        "atol": atols[0] if len(set(atols)) == 1 else atols,
        **({"steps": len(case.inputs)} if stepped else {}),
        **case.facts,
    }
    content = case.model.read_bytes() if isinstance(case.model, Path) else case.model
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error
    # No file is replaced until all are written. case.json is removed first and replaced last, so
    # an interruption never leaves a folder that passes for a case but mixes two recordings.
    with ExitStack() as stack:
        names = (SETTINGS, MODEL, INPUTS, EXPECTED)
        files = {name: stack.enter_context(replacing(folder / name)) for name in names}
        files[SETTINGS].write(json.dumps(settings, indent=1).encode() + b"\n")
        files[MODEL].write(content)
        for name, named in arrays.items():
            save_arrays(files[name], folder / name, named)
        for file in files.values():
            file.flush()
        (folder / SETTINGS).unlink(missing_ok=True)


def replace_expected(folder: Path, expected: Steps, oracle: str) -> None:
    """Write new expected values and their oracle. The other files and settings stay as they are."""
    settings = json.loads((folder / SETTINGS).read_bytes()) | {"oracle": oracle}
    if isinstance(atol := settings.get("atol"), list) and len(atol) != len(expected[0]):
        del settings["atol"]  # it was for other outputs, so the default applies
    arrays = _joined(expected)
    if settings.get("steps") == 1:
        arrays = {name: array[None] for name, array in arrays.items()}
    with replacing(folder / EXPECTED) as values, replacing(folder / SETTINGS) as file:
        save_arrays(values, folder / EXPECTED, arrays)
        values.flush()
        file.write(json.dumps(settings, indent=1).encode() + b"\n")


def read_npz(path: str | Path) -> dict[str, Array]:
    """Read the arrays of an .npz in stored order. An .npy gives one array, named "0"."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return {"0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: it is not a whole NumPy file of arrays") from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a JSON object")
    if (version := settings.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version!r}; it needs a newer tflrun")
    if type(steps := settings.get("steps", 1)) is not int or steps < 1:
        raise InputError(f"{path}: steps must be a whole number from 1 up, not {steps!r}")
    return settings


def _is_limit(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _read_steps(path: Path, steps: int | None) -> Steps:
    named = read_npz(path)
    if set(named) != set(map(str, range(len(named)))):
        raise InputError(f"{path}: the arrays must be named 0, 1, ..., not {', '.join(named)}")
    arrays = [named[str(position)] for position in range(len(named))]
    if steps is None:
        return [arrays]
    if any(array.shape[:1] != (steps,) for array in arrays):
        raise InputError(f"{path}: every array must have a leading axis of {steps} steps")
    return [[array[step, ...] for array in arrays] for step in range(steps)]


def _unpadded(array: Array, stepped: bool) -> Array:
    """Drop the NULs that pad a step's string to the longest, or an empty string to one byte."""
    padded = array.dtype.kind == "S" and (stepped or array.itemsize == 1)
    return array.astype(STRING) if padded else array


def _joined(steps: Steps) -> dict[str, Array]:
    joined = {}
    for position, series in enumerate(zip(*steps, strict=True)):
        if len({array.shape for array in series}) > 1:
            raise InputError(
                f"a case cannot hold array {position}: its shape changes between steps"
            )
        joined[str(position)] = np.stack(series) if len(series) > 1 else series[0]
    return joined
