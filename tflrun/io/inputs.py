"""Takes the files that a user names through decoding, binding and fitting."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from tflrun.errors import InputError
from tflrun.io.binding import Argument, bind, parse_arguments
from tflrun.io.decode.arrays import Npy, Raw
from tflrun.io.decode.files import Decoded, decode
from tflrun.io.decode.reading import naming_errors
from tflrun.io.fit.arrays import ArraySource
from tflrun.io.fit.source import Source
from tflrun.io.fit.target import FitOptions, Preset, Target, picture_axes, picture_size
from tflrun.io.metadata import has_attachments, has_metadata, metadata_of
from tflrun.io.shapes import note_assumed_shape, sized
from tflrun.ir.types import Array
from tflrun.model import Model
from tflrun.runtime.ports import Port


def targets_of(model: Model, options: FitOptions) -> list[Target]:
    """Describe each of the model's inputs, with the options that apply to it."""
    options.check()
    ports = sized(model.inputs, options.shapes)
    metadata = metadata_of(model).inputs if has_metadata(model) else [None] * len(ports)
    targets = [
        Target(port, options, about, _preset(model, port))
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
    return [t if t in pixels else Target(t.port, plain, t.metadata, t.preset) for t in targets]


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
    decoded = [(argument, decode(argument.path, closing)) for argument in arguments]
    bound = bind(decoded, [target.port for target in targets], complete, quiet)
    return {at: _source(name, targets[at], content) for at, (name, content) in bound.items()}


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


def _source(name: str, target: Target, content: Decoded) -> Source:
    """Pair a decoded file with its input. Only the code for that kind of file is imported."""
    if isinstance(content, Npy):
        return ArraySource(name, target, content)
    if isinstance(content, Raw):
        from tflrun.io.fit.raw import RawSource

        return RawSource(name, target, content)
    from tflrun.io.decode.sounds import Sound

    if isinstance(content, Sound):
        from tflrun.io.fit.sounds import SoundSource

        return SoundSource(name, target, content)
    from tflrun.io.fit.pictures import PictureSource

    return PictureSource(name, target, content)
