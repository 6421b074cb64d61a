"""Builds the commands in typer, for help, completion and usage errors."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand, TyperGroup

from tflrun import __version__
from tflrun.cli.command import Command, command_names, normalized
from tflrun.cli.parameters import Argument, Option

_HELP = """Run, time, debug and regression-test .tflite models on OpenCL and the CPU.

`tflrun MODEL` is short for `tflrun run MODEL`, or with --prompt for `tflrun generate MODEL`."""
_EXAMPLES = """
tflrun model.tflite --input x.npy --output y.npz
tflrun classifier.tflite --input cat.jpg
tflrun inspect model.tflite
tflrun bench model.tflite --profile
"""
_STYLE: dict[str, Any] = {
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
}


def parse_and_run(words: Sequence[str]) -> int:
    app = typer.Typer(cls=_Commands, help=_HELP, epilog=_epilog(_EXAMPLES), **_STYLE)
    app.callback()(_root)
    try:
        typer.main.get_command(app).main(list(words) or ["--help"], prog_name="tflrun")
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return command_names()

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in command_names():
            return None
        command = Command(cmd_name)

        def run(**values: Any) -> None:
            raise typer.Exit(command.run(values))

        declared = [
            p.replace(kind=p.KEYWORD_ONLY, annotation=_for_typer(p.annotation))
            for p in command.parameters
        ]
        run.__annotations__ = {p.name: p.annotation for p in declared}
        run.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
        app = typer.Typer(add_completion=False, **_STYLE)
        app.command(cmd_name, cls=_Sectioned, help=command.help, epilog=_epilog(command.examples))(
            run
        )
        built: Any = typer.main.get_command(app)
        built.headings = command.headings
        return built

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, normalized(args))


class _Sectioned(TyperCommand):
    """Lists each group of options under its own heading. Typer's panels need rich markup.

    An argument is shown by its name alone, to which typer would add braces and a Python type.
    """

    headings: Mapping[str, str]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(p.metavar) for p in self.params if _is_argument(p))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record and _is_argument(parameter):
                sections["Arguments"].append((str(parameter.metavar), record[1]))
            elif record:
                heading = self.headings.get(parameter.name or "", "Options")
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _for_typer(annotation: Any) -> Any:
    kind, about = get_args(annotation)
    if not isinstance(about, Option):
        return annotation
    declare: Any = typer.Argument if isinstance(about, Argument) else typer.Option
    return Annotated[kind, declare(*about.flags, **about.details)]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tflrun {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


def _epilog(examples: str) -> str:
    lines = [f"  {line}" for line in examples.strip().splitlines()]
    return "\n".join(["\b\nExamples:", *lines]) if lines else ""  # \b keeps the line breaks
