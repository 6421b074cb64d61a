"""Fits an array's axes to an input: adds or drops axes of 1, or transposes NCHW on request."""

from __future__ import annotations

import math

from tflrun.errors import InputError
from tflrun.io.fit.target import Target
from tflrun.ir.types import Array, Shape


def fit_axes(samples: Array, target: Target, streaming: bool = False) -> Array:
    """Return a view of the samples along the first axis, each in the input's shape."""
    if not target.port.has_rank:
        return samples
    found, wanted = samples.shape[1:], target.port.shape_signature
    transposing = needs_transpose(target)
    stored = to_nchw(wanted) if transposing else wanted
    for shape, change in _candidates(found, stored, channels_last=not transposing):
        if _fits(shape, stored):
            if change and not streaming:
                target.note(f"{change}: {list(found)} is now {list(shape)}")
            samples = samples.reshape(len(samples), *shape)
            return samples.transpose(0, 1, 3, 4, 2) if transposing else samples
    subject = "each sample along the first axis" if streaming else "the array"
    remedy = _remedy(found, wanted, transposing, streaming)
    raise InputError(f"{target}, but {subject} has shape {list(found)}. {remedy}")


def needs_transpose(target: Target) -> bool:
    """Say whether the user gives NCHW arrays for an input that is NHWC."""
    four_axes = len(target.port.shape) == 4
    return target.options.layout == "nchw" and four_axes and target.picture_axes != "nchw"


def stored_shape(target: Target, shape: Shape) -> Shape:
    """Put one of the input's shapes in the order of the user's arrays."""
    return to_nchw(shape) if needs_transpose(target) else shape


def to_nchw(shape: Shape) -> Shape:
    return shape[0], shape[3], shape[1], shape[2]


def _candidates(found: Shape, wanted: Shape, channels_last: bool = True) -> list[tuple[Shape, str]]:
    """List the shapes that differ from `found` only by outer axes of 1, each with its note."""
    candidates = [(found, ""), ((1, *found), "added the batch axis")]
    if found[:1] == (1,):
        candidates.append((found[1:], "dropped the first axis"))
    if channels_last and len(wanted) == 4 and len(found) in (2, 3):
        candidates.append(((1, *found, 1)[-4:], "added the channel axis"))
    return candidates


def _fits(shape: Shape, wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(
        w in (-1, n) for n, w in zip(shape, wanted, strict=True)
    )


def _remedy(found: Shape, wanted: Shape, transposing: bool, streaming: bool) -> str:
    """Advise on the likeliest cause of a shape that does not fit."""

    def could_be(shape: Shape, other: Shape) -> bool:
        return any(_fits(each, other) for each, _ in _candidates(shape, other))

    if transposing and could_be(found, wanted):
        return "That is NHWC already: leave out --layout nchw"
    if len(wanted) == 4:
        if not transposing and could_be(found, to_nchw(wanted)):
            return "That looks like NCHW: add --layout nchw"
        if could_be(found, (wanted[0], *wanted[2:], wanted[1])) and wanted[1] in (1, 3, 4):
            return "The model itself takes NCHW: transpose the array"
        if not (transposing or streaming) and found and could_be(found[1:], to_nchw(wanted)):
            return f"To run on each of these {found[0]} NCHW samples, add --stream --layout nchw"
    stored = to_nchw(wanted) if transposing else wanted
    if not streaming and found and could_be(found[1:], stored):
        return f"To run on each of these {found[0]} samples, add --stream"
    if streaming and any(could_be((count, *found), stored) for count in stored[:2]):
        grouped = f", or add --batch {stored[0]} if it has that batch" if stored[0] > 1 else ""
        return f"If the file is one sample, leave out --stream{grouped}"
    if math.prod(found) == abs(math.prod(wanted)):
        return "Only the count of values matches: reshape or transpose the array"
    return "Resize the array to fit"
