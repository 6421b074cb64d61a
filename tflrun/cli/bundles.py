"""What the commands need to know of a bundle, and the list of its members for `inspect`."""

import os
from typing import Any

from tflrun.bundles import open_source
from tflrun.bundles.bundle import DECODER
from tflrun.cli.terminal import say, table
from tflrun.cli.units import amount


def is_language_model(path: str) -> bool:
    """Whether a path means a whole bundle that has a decoder."""
    if not path.lower().endswith((".litertlm", ".task")):
        return False
    _, bundle, member = open_source(path)
    return bool(bundle and member is None and bundle.find("model", DECODER))


def describe_bundle(path: str) -> dict[str, Any]:
    """Return what a bundle adds to the report of `inspect`. A plain model adds nothing.

    `model` is the member that the path means. It is None if the user has yet to name one.
    """
    _, bundle, name = open_source(path)
    if bundle is None:
        return {}
    model = bundle.main_model if name is None else bundle.model(name)
    bundle_report = {
        "file": bundle.path,
        "format": bundle.format,
        "members": [{"name": m.name, "kind": m.kind, "bytes": len(m.span)} for m in bundle.members],
        "model": model.name if model else None,
    }
    return {"bundle": bundle_report}


def show_bundle(bundle: dict[str, Any]) -> None:
    say(f"{os.path.basename(bundle['file'])}: a {bundle['format']} bundle", "bold")
    members, shown = bundle["members"], bundle["model"]
    rows = [
        (m["name"], m["kind"], amount(m["bytes"], "B"), "shown below" * (m["name"] == shown))
        for m in members
    ]
    table(rows, ("member", "kind", "size", ""), right=[2], indent=2)
    if shown:
        say()
    elif first := next((m["name"] for m in members if m["kind"] == "model"), None):
        say(f"Name a model to inspect or run it: {bundle['file']}:{first}")
