import gc

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import run_python


def chain(x):
    for _ in range(500):
        x = ops.elu(x)
    return x


def collections():
    return sum(generation["collections"] for generation in gc.get_stats())


@pytest.mark.parametrize(("is_enabled", "threshold"), [(True, 700), (False, 700), (True, 0)])
def test_planning_leaves_the_collector_as_the_user_set_it(is_enabled, threshold):
    thresholds = gc.get_threshold()
    try:
        (gc.enable if is_enabled else gc.disable)()
        gc.set_threshold(threshold)
        before = collections()
        oprt.explain(chain, np.ones(4, "float32"))
        assert gc.isenabled() == is_enabled
        assert (collections() > before) == (is_enabled and threshold > 0)
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()


def test_a_child_forked_while_another_thread_plans_still_collects():
    script = """
    import gc, os, threading, oprt

    inside, forked = threading.Event(), threading.Event()

    def slow(x):
        inside.set()
        forked.wait()
        return -x

    def plan():
        with oprt.options(device="cpu"):
            oprt.jit(slow)([1.0])

    threading.Thread(target=plan).start()
    inside.wait()
    if not os.fork():
        print(gc.isenabled(), flush=True)
        os._exit(0)
    os.wait()
    forked.set()
    """
    assert run_python(script, PYTHONWARNINGS="ignore::DeprecationWarning") == "True"
