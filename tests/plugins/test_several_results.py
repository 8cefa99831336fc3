"""A declared op with several results works wherever one with a single result does."""

import pickle

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random

SOURCE = """
template <class T>
__global__ void peak(const T* x, T* top, long long* at, int rows, int width, double scale) {
  const int row = blockIdx.x * 64 + threadIdx.x;
  if (row >= rows) return;
  const T* own = x + row * (long long)width;
  int best = 0;
  for (int column = 1; column < width; ++column) best = own[column] > own[best] ? column : best;
  top[row] = T(scale * double(own[best]));
  at[row] = best;
}
"""


@pytest.fixture
def peak(device):
    """The largest of each row, times `scale`, and its place. The kernel is on `mine`."""

    @oprt.declare_op(
        "Peak", reference=lambda x, *, scale: (scale * x.max(-1), x.argmax(-1)), batches=True
    )
    def op(x, *, scale=1.0):
        return (x.shape[:-1], x.dtype), (x.shape[:-1], "int64")

    @op.define_gradient
    def _(x, dtop, dat, *, scale):
        is_best = op(x, scale=scale)[1][..., None] == np.arange(x.shape[-1])
        return ops.where(is_best, scale * dtop[..., None], 0)

    kernel = oprt.CudaKernel(SOURCE, "peak")

    def on_gpu(x, top, at, *, stream, scale):
        kernel(-(-at.size // 64), 64, x, top, at, at.size, x.shape[-1], scale, stream=stream)

    def on_cpu(x, top, at, *, scale):
        top[...], at[...] = scale * x.astype(float).max(-1), x.argmax(-1)

    register = oprt.register_kernel(op, backend="mine", device=device, contiguous=True)
    register(on_cpu if device == "cpu" else on_gpu)
    with oprt.prefer("mine"):
        yield op


X = random(5, 7)


def assert_peaks(results, x, scale=1):
    assert isinstance(results, tuple)
    np.testing.assert_array_equal(results[0], scale * x.max(-1), strict=True)
    np.testing.assert_array_equal(results[1], x.argmax(-1), strict=True)


def test_the_kernel_and_the_reference_give_both(peak):
    assert_peaks(peak(X, scale=2), X, 2)
    assert_peaks(peak(X, backend="reference", device="cpu"), X)
    assert_peaks(peak(X[:0]), X[:0])
    assert pickle.loads(pickle.dumps(peak)) is peak


def test_out(peak):
    outs = oprt.empty(10)[::2], oprt.empty(5, "int64")
    peak(X, out=outs)
    assert_peaks(tuple(each.numpy() for each in outs), X)


@pytest.mark.parametrize("used", [0, 1])
def test_a_result_may_go_unused(peak, used):
    function = oprt.jit(lambda x: peak(x)[used] + 1)
    for _ in range(3):
        np.testing.assert_array_equal(function(X), (X.max(-1), X.argmax(-1))[used] + 1)
    assert oprt.explain(function, X).steps[0].backend == "mine"


def test_vmap_and_grad(peak):
    batch = random(3, 5, 7)
    assert_peaks(oprt.vmap(lambda x: peak(x, scale=2.0))(batch), batch, 2)
    slopes = oprt.vmap(oprt.grad(lambda x: peak(x, scale=2.0)[0].sum()))(batch)
    np.testing.assert_array_equal(slopes, 2 * (batch == batch.max(-1, keepdims=True)))


def test_torch_autograd(peak, device, torch):
    x = torch.tensor(X, device=device, requires_grad=True)
    top, at = peak(x, scale=2.0)
    top.sum().backward()
    assert (at.tolist(), at.requires_grad) == (X.argmax(-1).tolist(), False)
    assert x.grad.tolist() == (2 * (X.max(-1, keepdims=True) == X)).tolist()


def test_check(peak):
    report = oprt.testing.check(peak, backend="mine", dtypes=["bfloat16", "float32"])
    assert report, report


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_bench(peak):
    race = oprt.testing.bench(peak, shapes=[(256, 64)])
    assert [timing.backend for timing in race.timings] == ["mine"]


def test_each_floating_result_has_its_own_dy_and_zeros_if_it_is_unused():
    wave = oprt.declare_op("Wave", reference=lambda x: (np.sin(x), np.cos(x)))(lambda x: (x, x))
    wave.define_gradient(lambda x, dsin, dcos: dsin * ops.cos(x) - dcos * ops.sin(x))
    x = X.astype(float)
    with oprt.options(device="cpu"):
        np.testing.assert_allclose(oprt.grad(lambda x: wave(x)[1].sum())(x), -np.sin(x))
        both = oprt.run_op("WaveGradient", x, 2.0, 3.0)
    np.testing.assert_allclose(both, 2 * np.cos(x) - 3 * np.sin(x))
    assert oprt.testing.check(wave, backend="reference", dtypes="float32", only="gradient")
    wave.define_gradient(lambda x, dcos, dsin: dsin * ops.cos(x) - dcos * ops.sin(x))
    assert not oprt.testing.check(wave, backend="reference", dtypes="float32", only="gradient")


def test_an_empty_result_beside_a_full_one_and_mixed_floats():
    @oprt.declare_op("Cut", reference=lambda x, w: (x[:0], w * x))
    def cut(x, w):
        return ((0, x.shape[1]), x.dtype), w

    nothing, product = cut(X.astype("float16"), X, device="cpu")
    assert nothing.shape == (0, 7)
    np.testing.assert_array_equal(product, X * X.astype("float16"), strict=True)


@pytest.mark.parametrize("returned", [None, (), [(3,), "float32"], (((3,), "int32"), (3,))])
def test_a_rule_that_returns_something_else_is_told_the_forms(returned):
    with pytest.raises(oprt.OprtError, match=r"an input or \(shape, dtype\), or a tuple of them"):
        oprt.declare_op("Odd")(lambda x: returned)(X)


def test_a_reference_with_too_few_results_is_named():
    with pytest.raises(oprt.OprtError, match="the shape rule has 2 results, and the reference 1"):
        oprt.declare_op("Odd", reference=abs)(lambda x: (x, x))(X, device="cpu")
