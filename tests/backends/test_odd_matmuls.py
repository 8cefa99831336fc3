"""Large matmuls with an odd size, such as a vocabulary's: padded rows, and cuBLASLt's pieces."""

import ctypes

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends.cublaslt import pieces
from oprt.graph import primitives
from tests.support import assert_close_by_norm, halves, plan_on_gpu, random, spec, wide

M, K, WORDS = 16_384, 768, [50_257, 30_522]


def gradients(x, w, b, dy):
    return oprt.vjp(ops.linear, x, w, b)[1](dy)


def loss_gradients(x, w, b, labels):
    def loss(x, w, b):
        return ops.softmax_cross_entropy(ops.linear(x, w, b), labels).sum()

    return oprt.grad(loss, (0, 1, 2))(x, w, b)


def quick_share(step):
    """Of its multiplications, those in calls whose rows all start and end aligned."""
    calls = [piece.kernel for piece in getattr(step.kernel, "pieces", ())] or [step.kernel]
    work = {call: call.matmul.result.size * call.matmul.a.shape[-1] for call in calls}
    quick = [
        call
        for call in calls
        if all(
            (x.rows % 8, x.leading % 8, x.alignment) == (0, 0, 16)
            for x in call.geometry.matrices.values()
        )
    ]
    return sum(map(work.get, quick)) / sum(work.values())


def copies_beside_quick_matmuls(plan):
    assert all(quick_share(step) > 0.99 for step in plan.steps if step.backend == "cublaslt")
    return sum(node.op.name == "Identity" for step in plan.steps for node in step.nodes)


@pytest.mark.parametrize("n", WORDS)
def test_dense_logits_need_no_copy(n):
    plan = plan_on_gpu(ops.linear, *halves((16, M // 16, K), (n, K), (n,)))
    assert copies_beside_quick_matmuls(plan) == 0
    assert (len(plan.steps), plan.outputs[0][1][-2:]) == (1, (n, 1))


@pytest.mark.parametrize("n", WORDS)
def test_a_loss_writes_its_gradient_with_padded_rows(n):
    plan = plan_on_gpu(loss_gradients, *halves((M, K), (n, K), (n,)), spec(M, dtype="int64"))
    assert copies_beside_quick_matmuls(plan) == 0
    assert "with_edge(Input<bfloat16, 1, 8," in plan.steps[1].kernel.source
    assert plan.arena_bytes < 2**30 + 4 * n * K


@pytest.mark.parametrize("n", WORDS)
def test_both_gradients_share_one_copy_of_a_dense_cotangent(n):
    plan = plan_on_gpu(gradients, *halves((16, M // 16, K), (n, K), (n,), (16, M // 16, n)))
    assert copies_beside_quick_matmuls(plan) == 1


def test_a_padded_copy_stores_whole_packs():
    copy, _ = plan_on_gpu(ops.matmul, *halves((M, WORDS[0]), (WORDS[0], K))).steps
    assert "map_padded<128, 8," in copy.kernel.source


def test_a_small_matmul_is_left_alone():
    assert len(plan_on_gpu(ops.matmul, *halves((256, 255), (255, 257))).steps) == 1


def test_a_matmul_with_no_columns_launches_nothing():
    assert not plan_on_gpu(ops.matmul, *halves((M, K), (K, 0))).steps


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(primitives, "LARGE_MATMUL", 0)
    monkeypatch.setattr(primitives, "THIN_MATMUL", 24)
    monkeypatch.setattr(pieces, "INTERLEAVED_ROWS", 2)
    monkeypatch.setattr(pieces, "INTERLEAVED_SIZE", 0)


SIZES = pytest.mark.parametrize("sizes", [(67, 32, 41), (64, 40, 58), (72, 35, 48), (45, 37, 43)])


@SIZES
def test_values(device, all_are_large, sizes):
    m, k, n = sizes
    shapes = (m, k), (n, k), (n,), (m, n)
    x, w, b, dy = arrays = [random(*shape, dtype="bfloat16") for shape in shapes]
    results = oprt.jit(lambda x, w, b, dy: (ops.linear(x, w, b) + dy, *gradients(x, w, b, dy)))(
        *arrays
    )
    x, w, b, dy = map(wide, arrays)
    for result, expected in zip(
        results, [x @ w.T + b + dy, dy @ w, dy.T @ x, dy.sum(0)], strict=True
    ):
        assert_close_by_norm(result, expected, "bfloat16", 1)


def test_the_gradients_of_a_loss_over_long_odd_rows(device, all_are_large):
    m, k, n = 40, 32, 1029
    arrays = [random(*shape, dtype="bfloat16") for shape in [(m, k), (n, k), (n,)]]
    arrays[0] /= 8
    labels = np.arange(m) * 26
    results = oprt.jit(loss_gradients)(*arrays, labels)
    x, w, b = map(wide, arrays)
    grown = np.exp(x @ w.T + b)
    dy = grown / grown.sum(1, keepdims=True) - np.eye(n)[labels]
    for result, expected in zip(results, [dy @ w, dy.T @ x, dy.sum(0)], strict=True):
        assert_close_by_norm(result, expected, "bfloat16", 2)


@pytest.mark.parametrize("k", [1025, 2054, 4095])
def test_a_factor_that_is_computed_into_padded_rows(device, all_are_large, k):
    shapes = (3, 9, k), (3, 9, 1), (k,), (k, 24)
    x, *_, w = arrays = [random(*shape, dtype="float16") for shape in shapes]

    def function(x, column, row, w):
        return np.where(np.arange(k, like=x) % 3 == 0, row, x * column) @ w

    assert_close_by_norm(oprt.jit(function)(*arrays), function(*map(wide, arrays)), "float16", 1)
    assert_close_by_norm(oprt.jit(lambda x, w: x @ w)(x, w), wide(x) @ wide(w), "float16", 1)


def with_a_small_remainder(m, k, n):
    """The last nine terms of each sum come to 2**-12, which is less than half an ulp of most."""
    a, b = random(m, k, dtype="float16"), random(k, n, dtype="float16")
    a[:, -9:], b[-9:] = 2.0**-6, 2.0**-6 / 9
    return a, b


def assert_unbiased(result, a, b):
    assert abs((wide(result) - wide(a) @ wide(b)).mean()) < 2.0**-12 / 4


@pytest.mark.gpu
def test_a_small_remainder_is_not_rounded_away():
    a, b = with_a_small_remainder(4096, 4097, 1024)
    function = oprt.jit(lambda a, b: ops.matmul(a, b, backend="cublaslt"))
    *_, step = oprt.explain(function, a, b).steps
    assert step.source.startswith("2 calls")
    assert_unbiased(function(a, b), a, b)


class Imitation:
    """One of cuBLASLt's calls in NumPy, from the matrices that it would be told of."""

    def __init__(self, kernel):
        self.matmul, self.matrices = kernel.matmul, kernel.geometry.matrices

    def launch(self, addresses, *_):
        arrays = {}
        for (role, x), address in zip(self.matrices.items(), addresses, strict=False):
            assert address % x.alignment == 0
            stored = self.at(address, (x.columns, x.rows), (2 * x.leading, 2))
            arrays[role] = stored.T if x.transposed else stored
        a, b = wide(arrays["a"]), wide(arrays["b"])
        is_in_place = np.shares_memory(addend := arrays.get("addend", 0), arrays["result"])
        result = wide((a @ b).astype("float16") if is_in_place else a @ b) + wide(addend)
        if self.matmul.vector is not None:
            vector = self.at(addresses[-1], self.matmul.vector.shape, (2,))
            if (epilogue := self.matmul.epilogue.name) == "BIAS":
                assert addresses[-1] % 16 == 0
                result += vector
            else:
                vector[:] = b.sum(0) if epilogue == "BGRADA" else a.sum(1)
        arrays["result"][:] = result

    @staticmethod
    def at(address, shape, strides):
        first = np.ctypeslib.as_array((ctypes.c_uint16 * 1).from_address(address)).view("float16")
        return np.lib.stride_tricks.as_strided(first, shape, strides)


def in_aligned_rows(array):
    padded = np.full((*array.shape[:-1], -(-array.shape[-1] // 8) * 8), np.nan, "float16")
    padded[..., : array.shape[-1]] = array
    return padded[..., : array.shape[-1]]


def imitate(function, arrays, results):
    """Runs the pieces of the function's one kernel, and gives that kernel."""
    specs = [
        spec(*x.shape, dtype="float16", strides=tuple(n // 2 for n in x.strides)) for x in arrays
    ]
    (step,) = (plan := plan_on_gpu(function, *specs)).steps
    kernel, workspace = step.kernel, np.full(2**16, np.nan, "float16")
    kernel.pieces = [piece._replace(kernel=Imitation(piece.kernel)) for piece in kernel.pieces]
    kernel._copy = lambda target, source, size, _: ctypes.memmove(target, source, size)
    addresses = [x.ctypes.data for x in (*arrays, *results, workspace)]
    stream = type("Stream", (), {"handle": 0})
    kernel.launch(*plan.operands_of(0, addresses), (), workspace.ctypes.data, stream)
    return kernel


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: [x @ w.T + b], [(67, 32), (41, 32), (41,)]),
        (lambda x, w, b: [x @ w.T + b], [(64, 40), (58, 40), (58,)]),
        (lambda x, w, b: [x @ w + b], [(72, 35), (35, 48), (48,)]),
        (lambda dy, x: [dy.T @ x, dy.sum(0)], [(72, 41), (72, 32)]),
    ],
)
def test_the_pieces_make_up_the_whole(all_are_large, function, shapes):
    arrays = [random(*shape, dtype="float16") for shape in shapes]
    expected = function(*map(wide, arrays))
    results = [np.full(y.shape, np.nan, "float16") for y in expected]
    imitate(function, list(map(in_aligned_rows, arrays)), results)
    for result, exact in zip(results, expected, strict=True):
        assert_close_by_norm(result, exact, "float16", 1)


def test_the_pieces_may_add_in_place(all_are_large):
    dy = in_aligned_rows(random(72, 41))
    x, total = (random(size, 32, dtype="float16") for size in dy.shape)
    expected = wide(dy).T @ wide(x) + wide(total)
    kernel = imitate(lambda dy, x, total: dy.T @ x + total, [dy, x, total], [total])
    assert kernel.in_place == [(2, 3)]
    assert_close_by_norm(total, expected, "float16", 1)


def test_the_pieces_round_an_odd_sum_once(all_are_large):
    (a, b), result = with_a_small_remainder(256, 41, 64), np.empty((256, 64), "float16")
    imitate(ops.matmul, [in_aligned_rows(a), b], [result])
    assert_unbiased(result, a, b)


def test_an_odd_sum_takes_no_16_bit_addend():
    specs = halves((M, WORDS[0]), (WORDS[0], K), (M, K))
    for step in plan_on_gpu(lambda a, b, c: a @ b + c, *specs).steps:
        assert step.backend == "nvrtc" or len(step.nodes) == 1
