"""Takes the files that a user names through decoding, binding and fitting."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from tflrun.errors import InputError
from tflrun.io.binding import Argument, bind, parse_arguments
from tflrun.io.decode.files import STANDARD_INPUT, Decoded, decode, is_literal
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.source import Source
from tflrun.io.fit.target import FitOptions, Preset, Target, picture_axes, picture_size
from tflrun.io.metadata import has_attachments, has_metadata, metadata_of
from tflrun.io.shapes import note_assumed_shape, sized
from tflrun.ir.types import Array
from tflrun.model import Model, introspect
from tflrun.runtime.ports import Port

if TYPE_CHECKING:
    from tflrun.loader.metadata import TensorMetadata

# For each kind of content, its source's module in `fit` and its class. Each is imported when used.
_SOURCES = {
    "Npy": ("arrays", "ArraySource"),
    "Raw": ("raw", "RawSource"),
    "Picture": ("pictures", "PictureSource"),
    "Video": ("pictures", "PictureSource"),
    "Sound": ("sounds", "SoundSource"),
    "Text": ("text", "TextSource"),
    "Values": ("text", "TextSource"),
}


def targets_of(model: Model, options: FitOptions) -> list[Target]:
    """Describe each of the model's inputs, with the options that apply to it."""
    options.check()
    ports = sized(model.inputs, options.shapes)
    metadata = metadata_of(model).inputs if has_metadata(model) else [None] * len(ports)
    targets = [
        Target(port, options, about, _preset(model, port), _vocabulary(model, about))
        for port, about in zip(ports, metadata, strict=True)
    ]
    if not options.normalizes:
        return targets
    real = [target for target in targets if target.holds_reals]
    if not real:
        raise InputError("--mean and --std do not apply: no input is float or quantized")
    # If the model takes a picture, its other inputs are not pixels.
    pixels = [target for target in real if target.picture_axes] or real
    plain = options._replace(mean=(), std=())
    return [t if t in pixels else t.changed(options=plain) for t in targets]


def open_sources(
    targets: Sequence[Target],
    arguments: Sequence[Argument],
    closing: ExitStack,
    complete: bool = True,
    quiet: bool = False,
) -> dict[int, Source]:
    """Open a source for each input that has a file, by position. No values are read yet.

    With `complete`, every input must have one. With `quiet`, the binding is not logged.
    """
    if any(target.takes_text for target in targets):
        _refuse_bare_text(arguments)
    decoded = [(argument, decode(argument.path, closing)) for argument in arguments]
    if share_one_text(targets) and any(_is_text(contents) for _, contents in decoded):
        if len(decoded) > 1:
            raise InputError("one text feeds all of the model's inputs. For several, add --stream")
        decoded, quiet = decoded * len(targets), True
    bound = bind(decoded, [target.port for target in targets], complete, quiet)
    return {at: _source(name, targets[at], content) for at, (name, content) in bound.items()}


def share_one_text(targets: Sequence[Target]) -> bool:
    """Say whether one text fills several inputs, as it does BERT's ids, mask and segments."""
    return len(targets) > 1 and all(target.vocabulary for target in targets)


def read_inputs(
    targets: Sequence[Target], arguments: Sequence[str], spare: Sequence[Array] | None = None
) -> tuple[list[Array], list[Source]]:
    """Read one run's arrays from `[NAME=]FILE` arguments. Return them with their sources.

    `spare` has an array for each input, which is used where no file is given.
    """
    arrays = dict(enumerate(spare or ()))
    with ExitStack() as closing:
        sources = open_sources(targets, parse_arguments(arguments), closing, spare is None)
        for position, target in enumerate(targets):
            if source := sources.get(position):
                with naming_errors(source.name):
                    arrays[position] = source.read()
            else:
                note_assumed_shape(target.port)
    return [arrays[position] for position in range(len(targets))], list(sources.values())


def _preset(model: Model, port: Port) -> Preset | None:
    could_be_yolo = has_attachments(model) or any(len(out.shape) == 3 for out in model.outputs)
    if not (could_be_yolo and len(picture_axes(port) or "") == 4):
        return None
    from tflrun.io.yolo import yolo_preset

    return yolo_preset(model, picture_size(port))


def _vocabulary(
    model: Model, about: TensorMetadata | None
) -> Callable[[], Mapping[str, int]] | None:
    """Return a function that reads the input's vocabulary when a text first needs it."""
    if not (about and (tokenizer := about.tokenizer)):
        return None

    @cache
    def read() -> Mapping[str, int]:
        from tflrun.io.decode.documents import as_text
        from tflrun.io.fit.tokens import read_vocabulary
        from tflrun.loader.metadata import attached_file

        text = as_text(attached_file(introspect(model).content, tokenizer.vocabulary))
        return read_vocabulary(text, numbered=tokenizer.delimiter is not None)

    return read


def _refuse_bare_text(arguments: Sequence[Argument]) -> None:
    for _, path in arguments:
        if not (path == STANDARD_INPUT or is_literal(path) or os.path.exists(path)):
            raise InputError(f"there is no file {path!r}. To give the text itself, use --text")


def _is_text(contents: Mapping[str, Decoded]) -> bool:
    from tflrun.io.decode.text import Text, Values

    content = contents.get("")
    return isinstance(content, Text) or (isinstance(content, Values) and content.array.dtype == "O")


def _source(name: str, target: Target, content: Decoded) -> Source:
    module, kind = _SOURCES[type(content).__name__]
    source: Source = getattr(import_module(f"tflrun.io.fit.{module}"), kind)(name, target, content)
    if target.options.hop and kind == "PictureSource":
        target.note("--hop applies only to sounds")
    return source
