"""The options that commands share. A group's docstring is its heading in the help."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

from tflrun.backends.table import BACKENDS
from tflrun.cli.parameters import Argument, Option
from tflrun.cli.waiting import working
from tflrun.errors import InputError
from tflrun.io.fit.source import Source
from tflrun.io.fit.target import RESIZINGS, FitOptions, Target
from tflrun.io.inputs import read_inputs, targets_of
from tflrun.ir.types import Array
from tflrun.model import Model, introspect, load
from tflrun.runtime.ports import Port


def _one_of(*choices: str) -> dict[str, Any]:
    return {"metavar": "|".join(choices), "autocompletion": lambda: list(choices)}


_picture, _sound = partial(Option, heading="Pictures"), partial(Option, heading="Sounds")

# The paths of a plain run are strings, since importing pathlib takes several milliseconds.
ModelPath = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A .tflite file, a .litertlm or .task bundle, or BUNDLE:MEMBER.",
        show_default=False,
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON value instead of text.")]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="FILE.py|MODULE", help="Import code that registers operators."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]1,320,320,3", help="Set an input's free or unknown axes."),
]


class ModelOptions(NamedTuple):
    """Model and backend."""

    backend: Annotated[
        str,
        Option(
            "--backend",
            "-b",
            help="The preferred backend. An operator that it cannot run falls back to the next.",
            **_one_of("auto", *BACKENDS),
        ),
    ] = "auto"
    op_backend: Annotated[
        list[str] | None,
        Option(metavar="KEY=BACKEND", help="Place operators by type or index: CONV_2D=cpu, 3=cpu."),
    ] = None
    strict: Annotated[bool, Option("--strict", help="Fail instead of falling back.")] = False
    device: Annotated[
        str | None, Option(metavar="INDEX|NAME", help="The OpenCL device, from `tflrun devices`.")
    ] = None
    threads: Annotated[
        int | None, Option(metavar="N", help="The number of threads on the cpu backend.")
    ] = None
    precision: Annotated[
        str, Option(help="The precision of float tensors.", **_one_of("float32", "float16"))
    ] = "float32"
    no_winograd: Annotated[
        bool, Option("--no-winograd", help="Use only direct products on the cpu backend.")
    ] = False
    signature: Annotated[
        str | None, Option(metavar="NAME", help="Run this signature instead of the default one.")
    ] = None
    carry: Annotated[
        list[str] | None,
        Option(metavar="OUTPUT=INPUT", help="Feed this output to that input of the next run."),
    ] = None
    plugin: Plugins = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments of `tflrun.load`."""
        return {
            "backend": self.backend,
            "op_backends": _overrides(self.op_backend or ()),
            "strict": self.strict,
            "device": None if self.device is None else _index_or_name(self.device),
            "threads": self.threads,
            "precision": self.precision,
            "signature": self.signature,
            "winograd": not self.no_winograd,
            "carry": _carried(self.carry or ()),
        }

    @property
    def decoder_keywords(self) -> dict[str, Any]:
        """The arguments of `tflrun.LanguageModel`."""
        if self.carry:
            raise InputError("a language model's cache is carried already: leave out --carry")
        return {name: value for name, value in self.keywords.items() if name != "carry"}

    def refuse_carry(self) -> None:
        if self.carry:
            raise InputError("a case holds all of a model's inputs and outputs: leave out --carry")

    def load_plugins(self) -> None:
        for name in self.plugin or ():
            from tflrun.plugins import load_plugin

            load_plugin(name)

    def load(self, path: str | os.PathLike[str], **changes: Any) -> Model:
        self.load_plugins()
        with working(f"Loading {os.path.basename(path)}"):
            return load(path, **{**self.keywords, **changes})


class InputOptions(NamedTuple):
    """Inputs."""

    given: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="[NAME=]FILE...",
            help="Read an array (.npy, .npz, .csv, .json, raw .bin), a picture, a sound, a video,"
            " a value such as '[0.5]', or - for standard input.",
        ),
    ] = None
    text: Annotated[
        str | None, Option(metavar="TEXT", help="Give this text to a model that takes text.")
    ] = None
    random: Annotated[
        bool, Option("--random", help="Use random values for inputs without a file.")
    ] = False
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of random inputs.")] = 0
    shape: Shapes = None
    layout: Annotated[
        str, Option(help="The axis order of 4-D array files.", **_one_of("nhwc", "nchw"))
    ] = "nhwc"
    dtype: Annotated[
        str | None,
        Option(metavar="TYPE", help="The element type of raw files, or of numbers in text."),
    ] = None
    mean: Annotated[
        str | None, _picture(metavar="M|R,G,B", help="Normalize pixels as (pixel - mean) / std.")
    ] = None
    std: Annotated[str | None, _picture(metavar="S|R,G,B", help="The divisor for --mean.")] = None
    resize: Annotated[
        str | None, _picture(help="How a picture gets the input's size.", **_one_of(*RESIZINGS))
    ] = None
    bgr: Annotated[bool, _picture("--bgr", help="Give the channels as blue, green, red.")] = False
    alpha: Annotated[
        int | None, _picture(metavar="0..255", help="The pixel value of a fourth channel.")
    ] = None
    rate: Annotated[
        int | None,
        _sound(min=1, metavar="HZ", help="The sample rate of the waveform that the model takes."),
    ] = None
    hop: Annotated[
        float | None,
        _sound(metavar="SECONDS", help="The step between windows. Default: a window's length."),
    ] = None

    @property
    def files(self) -> list[str]:
        """The `[NAME=]FILE` arguments, with --text as a JSON string."""
        if self.text is None:
            return self.given or []
        import json

        return [*(self.given or ()), json.dumps(self.text, ensure_ascii=False)]

    def targets(self, model: Model, keep_pictures: bool = False) -> list[Target]:
        mean, std = _numbers(self.mean, "mean"), _numbers(self.std, "std")
        layout, shapes = self.layout.lower(), tuple(self.shape or ())
        options = FitOptions(
            layout=layout,
            mean=mean,
            std=std,
            rate=self.rate,
            alpha=self.alpha,
            dtype=self.dtype,
            shapes=shapes,
            resize=self.resize,
            bgr=self.bgr,
            hop=self.hop,
            keep_pictures=keep_pictures,
        )
        return targets_of(model, options)

    def without_carried(self, model: Model) -> "InputOptions":
        """Give the model the files for its carried inputs, and return the options for the rest."""
        if not introspect(model).interface.carried:
            return self
        from tflrun.cli.carry import give_carried

        return give_carried(model, self)

    def ports(self, model: Model) -> list[Port]:
        """Return the model's inputs, sized by --shape."""
        return [target.port for target in self.targets(model)]

    def arrays(self, model: Model, random_by_default: bool = False) -> list[Array]:
        """Return an array for each of the model's inputs, in order."""
        return self.read(model, random_by_default)[0]

    def read(
        self, model: Model, random_by_default: bool = False, keep_pictures: bool = False
    ) -> tuple[list[Array], list[Source]]:
        targets, spare = self.targets(model, keep_pictures), None
        if self.random or (random_by_default and not self.files):
            from tflrun.io.random import random_inputs

            spare = random_inputs([target.port for target in targets], self.seed)
        return read_inputs(targets, self.files, spare)


class StreamOptions(NamedTuple):
    """Streams."""

    stream: Annotated[
        bool,
        Option("--stream", help="Run on each row, window or frame, or each file of a folder."),
    ] = False
    batch: Annotated[
        int, Option(min=1, metavar="N", help="Run N samples at once, if the model allows.")
    ] = 1
    reset_each: Annotated[
        bool, Option("--reset-each", help="Reset the model's state before each sample.")
    ] = False
    events: Annotated[
        bool, Option("--events", help="List when each class is present in a sound or a video.")
    ] = False
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the stream over a Dask cluster.")
    ] = None

    def check(self) -> None:
        if not self.stream and (self.batch > 1 or self.reset_each or self.events or self.cluster):
            raise InputError("--batch, --reset-each, --events and --cluster go with --stream")


class ToleranceOptions(NamedTuple):
    """Tolerances. They replace the default for each type, or a case's own."""

    rtol: Annotated[
        float | None, Option(metavar="R", help="The relative error allowed in floats.")
    ] = None
    atol: Annotated[
        float | None,
        Option(metavar="A", help="The absolute error allowed; in steps, for integers."),
    ] = None

    def check(self) -> None:
        if self != (None, None):
            from tflrun.devtools.tolerance import Tolerance

            Tolerance().overridden(self.rtol, self.atol)


def _index_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _overrides(pairs: Sequence[str]) -> dict[str | int, str]:
    overrides = {}
    for pair in (part for text in pairs for part in text.split(",")):
        key, _, backend = (part.strip() for part in pair.partition("="))
        if not key or not backend:
            raise InputError(f"--op-backend takes KEY=BACKEND, such as CONV_2D=cpu, not {pair!r}")
        overrides[_index_or_name(key)] = backend
    return overrides


def _carried(pairs: Sequence[str]) -> dict[str, str]:
    carried: dict[str, str] = {}
    for pair in pairs:
        output, _, target = pair.partition("=")
        if not output or not target:
            raise InputError(f"--carry takes OUTPUT=INPUT, such as state_out=state, not {pair!r}")
        if carried.setdefault(output, target) != target:
            raise InputError(f"--carry names the output {output!r} twice")
    return carried


def _numbers(text: str | None, option: str) -> tuple[float, ...]:
    try:
        return () if text is None else tuple(float(part) for part in text.split(","))
    except ValueError:
        raise InputError(
            f"--{option} takes a number, or one for each channel, not {text!r}"
        ) from None
