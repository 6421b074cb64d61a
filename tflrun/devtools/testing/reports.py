"""Writes test results in the formats that CI systems read."""

import json
import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from tflrun.devtools.testing.suite import Result, tally

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit(results: Sequence[Result], title: str) -> bytes:
    """Return JUnit XML. A known failure counts as skipped, since JUnit has no status for it."""
    counts = tally(results)
    totals = {
        "name": title,
        "tests": str(len(results)),
        "failures": str(counts["failed"]),
        "errors": "0",
        "skipped": str(counts["skipped"] + counts["xfailed"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for result in results:
        about = {"classname": title, "name": result.name, "time": f"{result.seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", about)
        if result.status == "failed":
            failure = ElementTree.SubElement(case, "failure", message=result.message)
            failure.text = result.message + (f"\nrepeat: {result.repeat}" if result.repeat else "")
        elif result.status != "passed":
            prefix = "known failure: " if result.status == "xfailed" else ""
            ElementTree.SubElement(case, "skipped", message=prefix + result.message)
    ElementTree.indent(root)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


def tap(results: Sequence[Result]) -> Iterator[str]:
    """Yield the lines of TAP 13, where a known failure is a TODO."""
    yield "TAP version 13"
    yield f"1..{len(results)}"
    for number, result in enumerate(results, 1):
        verdict = "ok" if result.status in ("passed", "skipped") else "not ok"
        name = result.name.replace("\\", "\\\\").replace("#", "\\#")
        directive = {"skipped": "SKIP", "xfailed": "TODO"}.get(result.status)
        remark = f" # {directive} {result.message}" if directive else ""
        yield f"{verdict} {number} - {name}{remark}"
        if result.status == "failed":
            yield "  ---"
            yield f"  message: {json.dumps(result.message)}"
            if result.repeat:
                yield f"  repeat: {json.dumps(result.repeat)}"
            yield "  ..."
