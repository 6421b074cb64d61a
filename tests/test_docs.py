"""The examples in the docs run, and their listings and the table of limits are true."""

import re
import typing
from pathlib import Path

import pytest

from tflrun.cli import main
from tflrun.limits import Limit, limit
from tflrun.ops import registry

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["python.md", "limits.md"])
def test_examples_run(monkeypatch, page):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(registry, "_operations", dict(registry.operations()))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    assert examples
    exec("\n".join(examples), {})


def test_the_stated_limits_are_the_defaults():
    page, units = (ROOT / "docs/limits.md").read_text("utf-8"), {"": 1, "MiB": 2**20, "GiB": 2**30}
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*) \|", page, re.M)
    stated = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert stated == {name: limit(name) for name in typing.get_args(Limit)}


def test_the_listings_of_the_ir_are_real(monkeypatch, capsys):
    """The last listing, after the CPU's own passes, depends on the processor."""
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    listings = re.findall(r"```text\n\$ tflrun ([^\n]* --ir [^\n]+)\n(.*?)```", page, re.S)
    assert len(listings) == 3
    for command, listing in listings:
        assert main(command.split()) == 0
        printed = capsys.readouterr().out
        assert [part for part in listing.split("  ...\n") if part not in printed] == []
