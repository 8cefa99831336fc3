"""A deleted function is freed with its weights, once no backward pass needs it."""

import collections
import gc
import pickle
import weakref

import numpy as np
import pytest

import oprt
from oprt.runtime.program import Snapshots
from tests.torch_bridge.test_autograd import leaves

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@pytest.fixture
def watched(monkeypatch):
    """Weak references to what a test adds, and to oprt's copies of the arrays closed over."""
    references, copy_of = [], Snapshots.of

    def watch(snapshots, array):
        references.append(weakref.ref(copy := copy_of(snapshots, array)))
        return copy

    monkeypatch.setattr(Snapshots, "of", watch)
    return references


def alive(references):
    gc.collect(), gc.collect()  # The first runs the finalizers that empty the caches.
    return [each() for each in references if each() is not None]


def weighted(declare, watched):
    weights = np.array([1.0, 2, 3])
    function = declare(lambda x: x * x * weights)
    watched += weakref.ref(function), weakref.ref(weights)
    return function


def run(function, x, backend):
    def model(x):
        return function(x + 1) * 2

    return torch.compile(model, fullgraph=True, backend=backend)(x) if backend else model(x)


def gradient_of(y, x):
    return torch.autograd.grad(y.sum(), x)[0]


def assert_right_gradient(y, x):
    torch.testing.assert_close(gradient_of(y, x), 4 * (x + 1) * x.new_tensor([1, 2, 3]))


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_after_inference(device, watched, backend):
    y = run(weighted(oprt.jit, watched), torch.ones(3, device=device).double(), backend)
    assert (y.tolist(), alive(watched)) == ([8, 16, 24], [])


@pytest.mark.gpu
def test_queued_work_keeps_no_snapshot_on_the_host(watched):
    function, x = weighted(oprt.jit, watched), torch.ones(3, device="cuda").double()
    function(x)
    torch.cuda._sleep(10**8)
    y = function(x)
    del function
    assert (alive(watched), y.tolist()) == ([], [1, 2, 3])


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
def test_only_after_the_backward_pass(device, watched, backend):
    if (device, backend) == ("cpu", "inductor"):
        pytest.skip("inductor is slow to compile for the CPU")
    (x,) = leaves(device, (3,))
    y = run(weighted(oprt.jit, watched), x, backend)
    assert alive(watched)
    assert_right_gradient(y, x)
    del y
    assert alive(watched) == []


def test_when_it_is_itself_compiled_for_any_size_and_gives_a_named_tuple(watched):
    kind, weights = collections.namedtuple("Result", "y"), np.array([1.0, 2, 3])
    function = oprt.jit(lambda x, kind=kind, weights=weights: kind(x * weights))
    watched += weakref.ref(function), weakref.ref(weights)
    (x,) = leaves("cpu", (5, 3))
    torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)(x).y.sum().backward()
    del function, weights
    assert alive(watched) == []


def test_a_backward_pass_that_has_lost_its_function_says_so(watched):
    (x,) = leaves("cpu", (3,))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = run(weighted(oprt.jit, watched), x, "aot_eager")
    assert alive(watched) == []
    with pytest.raises(oprt.OprtError, match=r"<lambda>: it was deleted .* Keep a reference"):
        gradient_of(y, x)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_users_op_that_has_been_replaced(watched, backend):
    (x,), define = leaves("cpu", (3,)), oprt.define_op("Weighted")
    op = weighted(define, watched)
    y = run(op, x, backend)
    assert pickle.loads(pickle.dumps(op))(np.ones(3)).tolist() == [1, 2, 3]
    del op
    define(lambda x: x)
    gc.collect()
    assert_right_gradient(y, x)
    del y
    define(lambda x: x)  # The backward pass has put the old op's plans back in the caches.
    assert alive(watched) == []
