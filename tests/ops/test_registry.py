"""Families of operators are imported on demand."""

import importlib
import pkgutil
import subprocess
import sys

import tflrun.ops


def in_a_new_process(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_every_family_is_listed():
    for module in pkgutil.walk_packages(tflrun.ops.__path__, "tflrun.ops."):
        importlib.import_module(module.name)
    listed = in_a_new_process("from tflrun.ops import operations; print(*operations())")
    assert sorted(listed) == sorted(tflrun.ops.operations())


def test_a_common_operator_does_not_import_rare_families():
    modules = in_a_new_process(
        "import sys; from tflrun.ops.registry import find_operation;"
        "assert find_operation('SOFTMAX').lowering; print(*sys.modules)"
    )
    assert "tflrun.ops.softmax" in modules
    assert "tflrun.ops.recurrent" not in modules
