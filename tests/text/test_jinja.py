"""A chat template is untrusted code."""

import sys

import pytest

import tflrun
from tflrun.text.jinja import JinjaTemplate

VARIABLES = {"messages": [{"role": "user", "content": "{{ 1 + 1 }} <é>"}]}
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has both limits")


@pytest.mark.parametrize(
    "source",
    [
        "{{ '' + messages[0].content }}",
        "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}",
    ],
    ids=["as a string", "as parts"],
)
def test_a_message_arrives_as_it_was_written(source):
    assert JinjaTemplate(source).render(VARIABLES) == "{{ 1 + 1 }} <é>"


def test_one_process_serves_until_an_error():
    template = JinjaTemplate("{{ messages[0].content }}{{ 6 // n }}")
    first = template._idle._process
    assert [template.render(VARIABLES | {"n": n})[-1] for n in (2, 3)] == ["3", "2"]
    assert template._idle._process is first
    with pytest.raises(tflrun.ModelError, match="by zero"):
        template.render(VARIABLES | {"n": 0})
    assert template.render(VARIABLES | {"n": 6})[-1] == "1"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages }}{{ 'a' * 2**21 }}", "it gave 2,097,"),
        pytest.param("{{ 'a' * 2**30 }}", "too much memory", marks=linux),
        pytest.param("{{ 9 ** (9 ** 9) }}", "too much time", marks=linux),
    ],
)
def test_a_template_that_fails_or_runs_away(monkeypatch, source, cause):
    monkeypatch.setattr("tflrun.text.jinja._PROCESSOR_SECONDS", 1 if "time" in cause else 5)
    with pytest.raises(tflrun.ModelError, match=f"chat template failed: .*{cause}"):
        JinjaTemplate(source).render(VARIABLES)
