"""Runs the case generators and `tflrun test` in processes of their own."""

import json
import subprocess
import sys

from tests.processes import ROOT


def run_module(*arguments, **options):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, **options)


def assert_cases_pass(root, backend, count, *options):
    """`tflrun test` uses worker processes, so a crash is reported as one case's failure."""
    command = ["tflrun", "test", root, "--backend", backend, "--exact", "--json", *options]
    report = json.loads(run_module(*command, stdout=subprocess.PIPE).stdout)
    assert {c["name"]: c["message"] for c in report["cases"] if c["status"] != "passed"} == {}
    assert report["passed"] == count
