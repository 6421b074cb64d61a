import signal
import time

from tflrun.devtools.testing.workers import Lost, run_isolated


def test_a_crash_loses_one_call():
    # Each item is a signal for the worker to send itself. SIGCHLD is harmless.
    items = [signal.SIGCHLD, signal.SIGKILL, signal.SIGCHLD]
    answers = [answer for _, answer, _ in run_isolated(signal.raise_signal, items, jobs=1)]
    assert answers == [None, Lost("the process crashed (Killed)"), None]


def test_a_hang_loses_one_call():
    answers = {item: answer for item, answer, _ in run_isolated(time.sleep, [600, 0], 1, limit=2)}
    assert answers == {600: Lost("no result within 2 s"), 0: None}


def test_every_item_gets_its_own_answer():
    finished = run_isolated(abs, range(-20, 0), jobs=2)
    assert sorted((item, answer) for item, answer, _ in finished) == [
        (n, -n) for n in range(-20, 0)
    ]
