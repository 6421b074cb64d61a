"""`import tflrun` is lazy, and its names behave as if it were not."""

import pytest

import tflrun
from tests.processes import run


def test_importing_the_package_imports_nothing_else():
    script = "import sys; old = set(sys.modules); import tflrun; print(set(sys.modules) - old)"
    assert run(script) == (0, "{'tflrun'}\n", "")


@pytest.mark.parametrize("name", ["Interpreter", "custom_op", "load", "set_limits", "errors.Error"])
def test_any_name_may_be_used_first(name):
    assert run(f"import tflrun; print(callable(tflrun.{name}))") == (0, "True\n", "")


def test_every_name_is_listed_before_it_is_used():
    script = """
    import tflrun
    assert set(tflrun.__all__) <= set(dir(tflrun))
    from tflrun import *
    """
    assert run(script) == (0, "", "")


@pytest.mark.parametrize("name", ["lod", "__main__", "a.b"])
def test_an_unknown_name_is_an_attribute_error(name):
    assert not hasattr(tflrun, name)
