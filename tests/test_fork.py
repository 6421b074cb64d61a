"""The child of a fork works, or raises at once with the remedy. It never hangs."""

import sys

import pytest

from tests import graphs, processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")

PRELUDE = f"""
    import faulthandler, gc, os, sys, threading, warnings
    import numpy as np, tflrun
    warnings.simplefilter("ignore", DeprecationWarning)
    content, x = {graphs.with_free_batch()!r}, np.ones((1, {graphs.WIDTH}), "float32")

    def in_child(action):
        if not (child := os.fork()):
            faulthandler.dump_traceback_later(30, exit=True)
            action()
            gc.collect()
            sys.exit()  # not os._exit, so that destructors run too
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.opencl
def test_a_child_falls_back_from_opencl_or_is_told_the_remedy():
    script = """
        model, strict = (tflrun.load(content, "acl_cl", strict=s) for s in (False, True))
        model.run(x), strict.run(x)

        def child():
            print((model.run(x)[0] == x).all(), model.placement[0].backend)
            for attempt in (lambda: strict.run(x), lambda: tflrun.load(content, "acl_cl")):
                try:
                    attempt()
                except tflrun.BackendError as error:
                    print("spawn" in str(error))

        in_child(child)
        print((model.run(x)[0] == x).all(), model.placement[0].backend)
    """
    status, out, errors = processes.run(PRELUDE, script)
    assert (status, out.split()) == (0, "True cpu True True True acl_cl".split()), errors
    assert "spawn" in errors


@pytest.mark.opencl
def test_a_child_may_start_opencl_if_its_parent_has_not():
    script = """
        tflrun.load(content, "cpu").run(x)
        in_child(lambda: print(tflrun.load(content, "acl_cl", strict=True).run(x)[0].sum()))
    """
    status, out, errors = processes.run(PRELUDE, script)
    assert (status, float(out)) == (0, graphs.WIDTH), errors


@pytest.mark.parametrize("rows", ["1", "count"], ids=["running", "compiling"])
def test_a_child_runs_a_model_that_another_thread_was_using(rows):
    script = f"""
        model, done = tflrun.load(content, "cpu", threads=2), threading.Event()

        def keep_running(count=0):
            while not done.is_set():
                count += 1
                model.run(x.repeat({rows}, axis=0))

        thread = threading.Thread(target=keep_running, daemon=True)
        thread.start()
        for _ in range(6):
            in_child(lambda: print(model.run(x.repeat(999, axis=0))[0].sum()))
        done.set()
        thread.join()
    """
    status, out, errors = processes.run(PRELUDE, script)
    assert (status, out.split()) == (0, [f"{999.0 * graphs.WIDTH}"] * 6), errors
