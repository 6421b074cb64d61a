"""`tflrun ops`."""

from typing import Annotated

from tflrun.backends.table import BACKENDS
from tflrun.cli.options import Json, ModelOptions, Plugins
from tflrun.cli.parameters import Option
from tflrun.cli.terminal import emit_json, say, table
from tflrun.devtools.support import as_markdown, supported, unsupported

EXAMPLES = """
tflrun ops | grep CONV
tflrun ops --plugin my_operators.py --json
"""


def command(
    plugin: Plugins = None,
    markdown: Annotated[bool, Option("--markdown", help="Print the table as Markdown.")] = False,
    as_json: Json = False,
) -> None:
    """List the operators, and the backends that run each."""
    ModelOptions(plugin=plugin).load_plugins()
    entries = supported()
    if as_json:
        emit_json({"operators": entries, "unsupported": unsupported()})
    elif markdown:
        print(as_markdown(), end="")
    else:
        rows = [
            (entry.op, *("yes" if name in entry.backends else "-" for name in BACKENDS), entry.note)
            for entry in entries
        ]
        table(rows, ("operator", *BACKENDS, "note"))
        say(
            f"{len(entries)} operators. `tflrun inspect MODEL` shows where each use runs.",
            "dim",
        )
