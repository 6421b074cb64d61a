"""A device is given a prompt's calls ahead of time, and one that fails is repeated."""

import numpy as np
import pytest

import tflrun
from tests.decoders import bundle, decoder, successors
from tflrun.model import introspect

pytestmark = pytest.mark.opencl


def read(driver, prompt):
    driver.reset()
    driver.rewind_for(prompt)
    return driver.prefill(prompt)


def program_of(driver, length):
    return introspect(driver._calls[length][0]).steps[0].program


@pytest.fixture
def driver():
    """Its cache holds the tokens. It has run often enough for both signatures to be bound."""
    content = bundle(decoder(successors(5, 6, 7), prefills=[8]))
    driver = tflrun.LanguageModel(content, backend="acl_cl", strict=True)._decoder
    for _ in range(3):
        read(driver, [9] * 18)
    return driver


def cached(driver):
    (held,) = introspect(driver.model).state.values()
    return held.download().tolist()


@pytest.mark.parametrize("length", [1, 2, 9, 18, 30, 64])
def test_only_the_last_call_is_waited_for_at_once(driver, length, monkeypatch):
    waited = []
    for program in (program_of(driver, 8), program_of(driver, 1)):
        execute = program._execute
        monkeypatch.setattr(program, "_execute", lambda *a, f=execute: waited.append(a) or f(*a))
    prompt = [*range(10, 9 + length), 5]
    assert read(driver, prompt).argmax() == 6
    assert (driver.tokens, cached(driver)[:length], len(waited)) == (prompt, prompt, 1)


@pytest.mark.parametrize("length", [9, 30])
def test_a_prefill_that_stalled_is_repeated(driver, length, caplog):
    program = program_of(driver, 8)
    program._write(program._layout.stall_flag, np.ones(1, np.uint32))
    prompt = [*range(10, 9 + length), 5]
    assert read(driver, prompt).argmax() == 6
    assert (driver.tokens, cached(driver)[:length]) == (prompt, prompt)
    assert caplog.text.count("one by one") == 1
