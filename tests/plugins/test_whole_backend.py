"""The backend on the contract's page, and what that page promises it."""

from types import SimpleNamespace

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends import Backend, Kernel
from oprt.planner.explanation import Explanation
from tests.support import assert_close, plan_on_gpu, random, spec, wide
from tests.test_docs import CONTRACT, blocks_of, examples_of

X, W, B = random(2, 8, 5, 3), random(8, 8), random(8)


@pytest.fixture
def page():
    exec(blocks_of(CONTRACT)[0], scope := {})
    return scope


@pytest.fixture
def conv(page, device):
    """The page's op. On the CPU its backend stays, and NumPy does what its CUDA kernels do."""

    def in_memory(array):
        return np.lib.stride_tricks.as_strided(array, (array.size,), (array.itemsize,))

    class OnCpu(page["ConvKernel"]):
        def launch(self, inputs, outputs, scalars, workspace, stream):
            x, w, bias, y = map(self.region.arrays(inputs, outputs, stream).get, self.values)
            sums = (
                scalars[0] * in_memory(x).reshape(-1, w.shape[1]) @ in_memory(w).reshape(w.shape).T
            )
            sums += 0 if bias is None else in_memory(bias)
            in_memory(y)[:] = (sums.clip(0) if self.relu else sums).ravel()

    if device == "cpu":
        page["ConvKernel"], page["ConvBackend"].device_type = OnCpu, "cpu"
    with oprt.prefer("convs"):
        yield page["conv1x1"]


def expected(x=X, w=W):
    return (wide(x).transpose(0, 2, 3, 1) @ wide(w).T).transpose(0, 3, 1, 2)


def ours(function, *inputs):
    return [step.ops for step in oprt.explain(function, *inputs).steps if step.backend == "convs"]


def test_the_page_compiles_and_shows_its_own_plan(page):
    pytest.importorskip("cuda.core")
    assert (len(page["pack"].compile()), len(page["conv"].compile())) == (5, 7)
    exec(blocks_of(CONTRACT)[1].partition("print")[0], page)
    plan = plan_on_gpu(page["layers"], *(spec(*page[name].shape) for name in "xwb"))
    assert repr(Explanation.of(plan, "cuda:0")) == examples_of(CONTRACT)[1][1].strip()


@pytest.mark.gpu
def test_the_page_runs(page):
    exec(blocks_of(CONTRACT)[1], page)
    assert (page["layers"](page["x"], page["w"], page["b"]) == 21).all()


def test_layers_take_their_epilogues_after_one_copy(conv):
    @oprt.jit
    def layers(x, w, b, scale):
        for _ in range(3):
            x = ops.relu(conv(x, w, scale=scale) + b[:, None, None])
        return x

    for scale in (0.5, 0.25, 0.25, 0.25):
        right = X
        for _ in range(3):
            right = (scale * expected(right) + B[:, None, None]).clip(0)
        assert_close(layers(X, W, B, scale), right, "float32")
    assert len(oprt.explain(layers, X, W, B, 0.5).steps) == 4
    assert ours(layers, X, W, B, 0.5) == [("Conv1x1", "Add", "Relu")] * 3


def test_a_producer_writes_the_order_that_is_wanted(conv):
    function = oprt.jit(lambda x, w: conv(ops.tanh(x), w))
    assert_close(function(X, W), expected(np.tanh(wide(X))), "float32")
    assert len(oprt.explain(function, X, W).steps) == 2


def test_a_declined_epilogue_is_offered_again_shorter(conv):
    function = oprt.jit(lambda x, w, b: ops.tanh(conv(x, w.T) + b[::-1, None, None]))
    right = np.tanh(expected(w=W.T) + B[::-1, None, None])
    np.testing.assert_allclose(function(X, W, B), right, atol=1e-5)
    assert ours(function, X, W, B) == [("Conv1x1", "Add")]
    assert "not convs: its epilogue is a bias and then Relu" in str(oprt.explain(function, X, W, B))


def test_a_result_that_is_also_read_elsewhere_is_stored(conv):
    before, after = oprt.jit(lambda x, w: (y := conv(x, w), ops.relu(y)))(X, W)
    assert_close(before, expected(), "float32")
    assert_close(after, expected().clip(0), "float32")


@pytest.mark.parametrize("shape", [(2, 8, 5, 3), (1, 8, 1, 1), (3, 1, 2, 1)])
def test_it_passes_check_and_fills_any_out(conv, shape):
    report = oprt.testing.check(
        conv, backend="convs", dtypes="float32", shapes=[shape, (3, shape[1])]
    )
    assert (report.ok, report.declined) == (True, {}), report


class Onlooker(Backend):
    """Takes Softmax whole with whatever follows, and keeps the regions that it was offered."""

    name, device_type = "mine", "cpu"

    def __init__(self):
        self.offered = []

    def claims(self, node):
        return node.builtin == "Softmax"

    takes_epilogue = claims

    def prepare(self, region, device):
        self.offered.append([node.builtin for node in region.graph.nodes])
        raise oprt.Unsupported("it only looks")


def test_a_claimed_composite_is_offered_with_its_epilogue_only_if_the_backend_is_wanted():
    oprt.register_backend(backend := Onlooker())
    function = oprt.jit(lambda x: ops.exp(ops.softmax(x) * 2))
    with oprt.options(device="cpu"):
        plain = function(W)
        assert backend.offered == []
        with oprt.prefer("mine"):
            np.testing.assert_array_equal(function(W), plain)
    assert backend.offered[:3] == [["Softmax", "Mul", "Exp"], ["Softmax", "Mul"], ["Softmax"]]


def as_neg(launch):
    """Runs a whole backend on [1, 2, 3], whose CudaKernel gets the arguments `launch(call)`."""
    kernel = oprt.CudaKernel(
        "__global__ void f(const float* x, float* y) { y[threadIdx.x] = -x[threadIdx.x]; }", "f"
    )

    class Negation(Kernel):
        def __init__(self, region):
            self.region = region

        def launch(self, inputs, outputs, scalars, workspace, stream):
            x, y = self.region.arrays(inputs, outputs, stream).values()
            call = SimpleNamespace(x=x, y=y, addresses=(*inputs, *outputs))
            kernel(1, 3, *launch(call), stream=stream)

    class Mine(Backend):
        name, device_type = "mine", "cuda"

        def prepare(self, region, device):
            return Negation(region)

    oprt.register_backend(Mine())
    return ops.neg(np.float32([1, 2, 3]), backend="mine").tolist()


@pytest.mark.gpu
def test_a_cuda_kernel_takes_addresses_and_checks_tensors():
    assert (
        as_neg(lambda call: call.addresses) == as_neg(lambda call: (call.x, call.y)) == [-1, -2, -3]
    )
    with pytest.raises(oprt.OprtError, match=r"argument 1 is float\*, got a read-only"):
        as_neg(lambda call: (call.y, call.x))
    with pytest.raises(oprt.OprtError, match=r"argument 0 is const float\*, got float"):
        as_neg(lambda call: (1.5, call.y))
