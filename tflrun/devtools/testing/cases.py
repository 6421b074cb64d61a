"""Reads and writes case folders: model.tflite, inputs.npz, expected.npz and case.json."""

from __future__ import annotations

import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tflrun.devtools.tolerance import Tolerance
from tflrun.errors import InputError
from tflrun.io.write.files import replacing, save_arrays
from tflrun.ir.types import STRING, Array

# A case that holds its model is version 1, which every release reads. One that shares it is 2.
_OWN_MODEL, _SHARED_MODEL = 1, 2
MODEL, INPUTS, EXPECTED, SETTINGS = "model.tflite", "inputs.npz", "expected.npz", "case.json"

Steps = Sequence[Sequence[Array]]  # for each run in turn, an array for each input or output


@dataclass(frozen=True)
class Case:
    """`facts` are the keys of case.json besides the version, the tolerances and the steps.

    `model` is the path of a file that the case only refers to, or the bytes that it is to hold.
    """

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
    model = _model_of(folder, facts)
    inputs = _read_steps(folder / INPUTS, steps)
    inputs = [[_unpadded(array, bool(steps)) for array in arrays] for arrays in inputs]
    if not with_expected:
        return Case(model, inputs, (), (), facts)
    expected = _read_steps(folder / EXPECTED, steps)
    count = len(expected[0])
    atols = atol if isinstance(atol, list) else [atol] * count
    if len(atols) != count:
        raise InputError(f"{folder / SETTINGS}: atol has {len(atols)} entries for {count} outputs")
    pairs = zip(default_tolerances(expected), atols, strict=True)
    tolerances = [default.overridden(rtol, limit) for default, limit in pairs]
    return Case(model, inputs, expected, tolerances, facts)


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
    """Write a case's files, and leave any others in the folder alone."""
    if not overwrite:
        check_vacant(folder)
    stepped = len(case.inputs) > 1
    arrays = {INPUTS: _joined(case.inputs), EXPECTED: _joined(case.expected)}
    atols = [tolerance.atol for tolerance in case.tolerances]
    shared = _relative(case.model, folder) if isinstance(case.model, Path) else None
    settings = {
        "format_version": _SHARED_MODEL if shared else _OWN_MODEL,
        **({"model": shared} if shared else {}),
        "rtol": max((tolerance.rtol for tolerance in case.tolerances), default=0),
        "atol": atols[0] if len(set(atols)) == 1 else atols,
        **({"steps": len(case.inputs)} if stepped else {}),
        **case.facts,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error
    # No file is replaced until all are written. case.json is removed first and replaced last, so
    # an interruption never leaves a folder that passes for a case but mixes two recordings.
    with ExitStack() as stack:
        names = (SETTINGS, INPUTS, EXPECTED)
        files = {name: stack.enter_context(replacing(folder / name)) for name in names}
        files[SETTINGS].write(_as_json(settings))
        if not isinstance(case.model, Path):
            files[MODEL] = stack.enter_context(replacing(folder / MODEL))
            files[MODEL].write(case.model)
        for name, named in arrays.items():
            save_arrays(files[name], folder / name, named)
        for file in files.values():
            file.flush()
        (folder / SETTINGS).unlink(missing_ok=True)


def replace_expected(folder: Path, expected: Steps, oracle: str) -> None:
    """Write new expected values and their oracle. The other files and settings stay as they are."""
    settings = json.loads((folder / SETTINGS).read_bytes()) | {"oracle": oracle}
    if isinstance(atol := settings.get("atol"), list) and len(atol) != len(expected[0]):
        settings["former_atol"] = settings.pop("atol")  # it was for other outputs
    arrays = _joined(expected)
    if settings.get("steps") == 1:
        arrays = {name: array[None] for name, array in arrays.items()}
    with replacing(folder / EXPECTED) as values, replacing(folder / SETTINGS) as file:
        save_arrays(values, folder / EXPECTED, arrays)
        values.flush()
        file.write(_as_json(settings))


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
    if (version := settings.get("format_version", _OWN_MODEL)) not in (_OWN_MODEL, _SHARED_MODEL):
        raise InputError(f"{path} has format version {version!r}; it needs a newer tflrun")
    if type(steps := settings.get("steps", 1)) is not int or steps < 1:
        raise InputError(f"{path}: steps must be a whole number from 1 up, not {steps!r}")
    return settings


def _as_json(settings: Mapping[str, Any]) -> bytes:
    text = json.dumps(settings, indent=1, ensure_ascii=False)
    return text.encode(errors="backslashreplace") + b"\n"  # which is JSON's escape too


def _model_of(folder: Path, facts: dict[str, Any]) -> Path:
    """Return the case's model. In version 1, `model` beside a model.tflite is a user's own key."""
    own = facts.pop("format_version", _OWN_MODEL) == _OWN_MODEL and (folder / MODEL).exists()
    if own or "model" not in facts:
        return folder / MODEL
    if not isinstance(shared := facts.pop("model"), str):
        raise InputError(f"{folder / SETTINGS}: model must be a path, not {shared!r}")
    return folder / shared.replace("\\", "/")


def _relative(model: Path, folder: Path) -> str:
    """Return the model's path from the folder, so that the two can move together."""
    real = model.parent.resolve() / model.name  # ".." follows links, but the file may stay one
    with suppress(ValueError):  # they are on different drives
        real = Path(os.path.relpath(real, folder.resolve()))
    return real.as_posix()


def _is_limit(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def read_numbered(path: Path) -> list[Array]:
    named = read_npz(path)
    if set(named) != set(map(str, range(len(named)))):
        raise InputError(f"{path}: the arrays must be named 0, 1, ..., not {', '.join(named)}")
    return [named[str(position)] for position in range(len(named))]


def _read_steps(path: Path, steps: int | None) -> Steps:
    arrays = read_numbered(path)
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
