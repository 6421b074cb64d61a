"""`tflrun devices`, `tflrun ops`, and help."""

import subprocess
import sys
from pathlib import Path

import pytest

import tflrun
from tflrun.backends import acl_cl
from tflrun.cli import commands

COMMANDS = [file.stem for file in Path(commands.__file__).parent.glob("[a-z]*.py")]


@pytest.mark.opencl
def test_devices_are_listed_as_device_takes_them(shell):
    found = shell("devices --json").json
    first = found["acl_cl"][0]
    assert found["cpu"] and found["advice"] is None
    assert first["name"] in shell("devices").out
    for device in (first["index"], first["name"]):
        report = shell(f"inspect digits.tflite -b acl_cl --device '{device}' --json").json
        assert report["devices"] == {"acl_cl": first["name"]}


def test_with_no_driver_it_says_what_to_install(shell, monkeypatch):
    monkeypatch.setattr(acl_cl, "list_devices", list)
    ending = shell("devices")
    assert ending.status == 0
    assert "pocl-opencl-icd" in ending.out


def test_ops_says_where_each_operator_runs(shell):
    assert "CONV_2D yes yes yes" in shell("ops").rows
    listed = shell("ops --json").json
    assert {entry["op"]: entry["backends"] for entry in listed["operators"]}["SKIP_GRAM"] == [
        "reference"
    ]


def test_the_page_of_operators_is_current():
    # Another process, since tests register operators of their own in this one.
    page = subprocess.check_output([sys.executable, "-m", "tflrun", "ops", "--markdown"], text=True)
    written = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    assert written == page, "run: tflrun ops --markdown > docs/operators.md"


def test_the_version(shell):
    assert shell("--version").out == f"tflrun {tflrun.__version__}\n"


def test_help_lists_every_command(shell):
    assert set(COMMANDS) <= {row.partition(" ")[0] for row in shell("").rows}


def test_help_names_the_arguments_plainly(shell):
    rows = shell("compare --help").rows
    assert rows[0] == "Usage: tflrun compare [OPTIONS] MODEL [OTHER]"
    assert "[OTHER] A quantized or re-exported MODEL." in rows


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples_json_and_a_section_in_the_docs(command, shell):
    text = shell(f"{command} --help").out
    assert "Examples:" in text
    assert "--json" in text
    assert f"`tflrun {command}" in (Path(__file__).parents[2] / "docs/commands.md").read_text()
