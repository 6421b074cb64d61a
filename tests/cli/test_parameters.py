"""The quick parser must agree with typer, or leave the line to it."""

import shlex

import pytest

from tflrun.cli.command import Command, command_names, normalized
from tflrun.cli.parameters import parse_quickly
from tflrun.cli.parser import parse_and_run


def quickly(words):
    name, *rest = normalized(words)
    return parse_quickly(Command(name).parameters, rest)


@pytest.mark.parametrize("name", command_names())
def test_it_reads_the_examples_as_typer_does(name, monkeypatch, workspace):
    seen = []
    monkeypatch.setattr(Command, "run", lambda _, values: seen.append(values) or 0)
    for example in Command(name).examples.strip().splitlines():
        words = shlex.split(example.split(" | ")[0].split(" > ")[0])[1:]
        assert parse_and_run(words) == 0, example
        if (values := quickly(words)) is not None or name == "run":
            assert values == seen[-1], example


@pytest.mark.parametrize(
    "line",
    ["m --help", "m --top", "m --top 0", "m --top x", "m --top=1", "m other", "--json", "m -- x"],
)
def test_it_leaves_the_rest_to_typer(line):
    assert quickly(line.split()) is None


def test_typer_runs_what_is_left_to_it(shell):
    assert shell("digits.tflite --input=seven.npy --top=1").rows[-1] == "1.0000 7 seven"
