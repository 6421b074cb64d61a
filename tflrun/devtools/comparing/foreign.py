"""Reads tensors that another runtime dumped: an .npz, or a folder of .npy or raw files."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.arrays import Npy, Raw
from tflrun.io.decode.files import RAW_SUFFIXES, decode
from tflrun.io.decode.reading import naming_errors
from tflrun.io.quantization import quantization_of, quantized
from tflrun.ir.graph import Tensor
from tflrun.ir.types import UINT8, Array, Shape
from tflrun.log import note
from tflrun.model import Model, introspect
from tflrun.runtime.ports import ports

_SUFFIXES = (".npy", *RAW_SUFFIXES)
# "12", "012", "tensor_12", "t12", "12_conv1", or the "conv1#12" that --dump writes.
_INDEX = re.compile(r"(?:tensor|t)?[_ -]?(\d{1,9})(?:[_ -](.+))?|.*#(\d{1,9})", re.I | re.S)


@dataclass(frozen=True)
class Dumped:
    """One tensor of a dump. A raw file's `array` is its bytes."""

    place: str
    array: Array
    raw: bool = False
    nchw: bool = False

    def fitted(self, tensor: Tensor, shape: Shape) -> Array:
        """Return the values in the tensor's type and in this shape, or say why they do not fit."""
        array, size = self.array, math.prod(shape)
        wanted = f"tensor {tensor.index} ({tensor.name!r}) is {tensor.dtype}{list(shape)}"
        if self.raw:
            if array.size != size * tensor.dtype.itemsize:
                sizes = f"{size * tensor.dtype.itemsize} bytes, but the file has {array.size}"
                raise InputError(f"{self.place}: {wanted}, which takes {sizes}")
            array = array.view(tensor.dtype.newbyteorder("<"))
        turned = self.nchw and len(shape) == 4
        stored = tuple(shape[axis] for axis in (0, 3, 1, 2)) if turned else shape
        if array.size != size or _squeezed(array.shape) not in ((size,), _squeezed(stored)):
            could_turn = array.size == size and array.ndim == 4 and not turned
            hint = ". If its channels come first, add --layout nchw" * could_turn
            raise InputError(f"{self.place}: {wanted}, but this is {list(array.shape)}{hint}")
        array = array.reshape(stored).transpose(0, 2, 3, 1) if turned else array.reshape(shape)
        if (converted := _converted(array, tensor)) is None:
            raise InputError(f"{self.place}: {wanted}, but this holds {array.dtype} values")
        return converted


def read_dump(path: Path, model: Model, layout: str = "nhwc") -> dict[Tensor, Dumped]:
    """Read a dump, and find the tensor that each array is named after."""
    entries = _read(path, layout == "nchw")
    found: dict[Tensor, Dumped] = {}
    tensors = _identified(entries, model)
    for name, tensor in tensors.items():
        if tensor in found:
            both = f"{found[tensor].place} and {entries[name].place}"
            raise InputError(f"{both} both hold tensor {tensor.index}: keep one")
        found[tensor] = entries[name]
    strays = [name for name in entries if name not in tensors]
    listed = ", ".join(map(repr, strays[:5])) + f" and {len(strays) - 5} more" * (len(strays) > 5)
    if not found:
        held = f"it holds {listed}" if strays else f"it has no {', '.join(_SUFFIXES)} file"
        raise InputError(f"nothing in {path} has the name or the index of a tensor: {held}")
    if strays:
        note(f"{path}: ignoring {listed}, which no single tensor has as its name or index")
    return found


def _read(path: Path, nchw: bool) -> dict[str, Dumped]:
    """Read each array under its name. A tensor's name may have slashes, so subfolders count."""
    files = {path: Path(path.name)}
    if path.is_dir():
        relative = {file: file.relative_to(path) for file in sorted(path.rglob("*"))}
        visible = {f: name for f, name in relative.items() if not name.name.startswith(".")}
        kept = (*_SUFFIXES, "")
        files = {f: n for f, n in visible.items() if f.is_file() and f.suffix.lower() in kept}
    entries: dict[str, Dumped] = {}
    for file, name in files.items():
        with ExitStack() as closing:
            for member, content in decode(str(file), closing).items():
                place = f"{file}, array {member!r}" if member else str(file)
                with naming_errors(place):
                    if isinstance(content, Raw):
                        array = next(content.rows(UINT8, (content.size(),), 1, 1))[0]
                    elif isinstance(content, Npy):
                        array = content.read()
                    else:
                        raise InputError("a dump holds only .npz, .npy and raw files")
                if (key := member or name.with_suffix("").as_posix()) in entries:
                    raise InputError(f"{entries[key].place} and {place} have one name: keep one")
                entries[key] = Dumped(place, array, isinstance(content, Raw), nchw)
    return entries


def _identified(keys: Iterable[str], model: Model) -> dict[str, Tensor]:
    """Match keys with tensors. Where tensors are named by numbers, the fuller match wins."""
    graph = introspect(model).graph
    ends = zip((*model.inputs, *model.outputs), (*graph.inputs, *graph.outputs), strict=False)
    names = [*((t.name, t) for t in graph.tensors), *((port.name, t) for port, t in ends)]
    named: dict[str, set[Tensor]] = defaultdict(set)
    spelled: dict[str, set[Tensor]] = defaultdict(set)
    for name, tensor in names:
        named[name].add(tensor)
        spelled[_as_file_name(name)].add(tensor)
    by_name: dict[str, Tensor] = {}
    by_index: dict[str, Tensor] = {}
    for key in keys:
        if len(candidates := named.get(key) or spelled.get(_as_file_name(key), set())) == 1:
            (by_name[key],) = candidates
        if indexed := _indexed(key, graph.tensors):
            by_index[key] = indexed
    return by_index | by_name if len(by_name) >= len(by_index) else by_name | by_index


def _indexed(key: str, tensors: Sequence[Tensor]) -> Tensor | None:
    """Return the tensor whose index a key has. Text after the index must start its name."""
    parts = _INDEX.fullmatch(key)
    if not parts or (index := int(parts[1] or parts[3])) >= len(tensors):
        return None
    tensor = tensors[index]
    return tensor if _as_file_name(tensor.name).startswith(_as_file_name(parts[2] or "")) else None


def _as_file_name(name: str) -> str:
    """Drop the punctuation, which each dumping script replaces in its own way."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _converted(array: Array, tensor: Tensor) -> Array | None:
    """Convert to the tensor's type, if that keeps the values. Fractions are real values."""
    if array.dtype.kind not in "biufc" or tensor.dtype.kind not in "biufc":
        return array if array.dtype.kind == "S" and tensor.dtype.hasobject else None
    (port,) = ports([tensor], {}, "tensor")
    quantization = quantization_of(port)
    if array.dtype.kind == "f" and quantization and not np.array_equal(array, np.rint(array)):
        note("the dump has real values for quantized tensors, so they are quantized first")
        return quantized(np.nan_to_num(array), port, quantization)[0]
    if tensor.dtype.kind in "fc":
        return array.astype(tensor.dtype) if array.dtype.kind == tensor.dtype.kind else None
    with np.errstate(invalid="ignore"):
        cast: Array = array.real.astype(tensor.dtype)
    return cast if np.array_equal(cast, array) else None
