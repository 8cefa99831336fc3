"""A plan's kernels compile at once, while refusals and errors mean what they otherwise do."""

import threading

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends import Backend
from oprt.backends.numpy import NumpyBackend
from tests.support import random, wide

X = random(8, 8)


class Wrapper(Backend):
    """NumPy's kernels for the regions that start with one of `names`, with hooks around them."""

    device_type = "cpu"

    def __init__(self, name, names, *, task=None, load=lambda: None):
        self.name, self._names, self._task, self._load = name, names, task, load
        oprt.register_backend(self)

    def prepare(self, region, device):
        if region.graph.nodes[0].op.name not in self._names:
            raise oprt.Unsupported("not its op")
        kernel = NumpyBackend().prepare(region, device)
        load = kernel.load
        kernel.load = lambda device: (self._load(), load(device))
        return kernel

    def compile_task(self, kernel, device):
        return self._task


def layers(x):
    return ops.sin(ops.sort(ops.cumsum(ops.exp(x), 0), 1))


def run_layers():
    with oprt.options(device="cpu"), oprt.prefer("compiler", "library"):
        steps = oprt.explain(jitted := oprt.jit(layers), X).steps
        expected = np.sin(np.sort(np.exp(wide(X)).cumsum(0), 1))
        np.testing.assert_allclose(jitted(X), expected, atol=1e-4)
    return steps


@pytest.fixture(autouse=True)
def no_thread_outlives_a_plan():
    yield
    assert not [each for each in threading.enumerate() if each.name.startswith("oprt-compile")]


def test_two_kernels_compile_while_a_library_loads():
    all_three, events = threading.Barrier(3, timeout=30), []

    def task():
        all_three.wait()
        events.append("compiled")

    Wrapper("compiler", ("Exp", "Sin"), task=task, load=lambda: events.append("loaded"))
    Wrapper("library", ("SortWithPositions",), load=all_three.wait)
    assert [step.backend for step in run_layers()] == ["compiler", "numpy", "library", "compiler"]
    assert events[:4] == ["compiled", "compiled", "loaded", "loaded"]


def test_a_late_refusal_goes_to_the_next_backend():
    def refuse():
        raise oprt.Unsupported("it has no plan")

    Wrapper("compiler", ("Exp", "Sin"), task=lambda: None)
    Wrapper("library", ("SortWithPositions",), load=refuse)
    steps = run_layers()
    assert [step.backend for step in steps] == ["compiler", "numpy", "numpy", "compiler"]
    assert steps[2].declined["library"] == "it has no plan"


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("place", ["task", "load"])
def test_an_error_reaches_the_caller_and_is_not_remembered(place, error):
    errors = [error]

    def fail_once():
        if errors:
            raise errors.pop()

    Wrapper("compiler", ("Exp",), **{"task": lambda: None, place: fail_once})
    Wrapper("library", ())
    with pytest.raises(error):
        run_layers()
    assert run_layers()[0].backend == "compiler"
