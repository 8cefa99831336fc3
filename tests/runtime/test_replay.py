"""CUDA graphs change no result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random, run_python

pytestmark = pytest.mark.gpu
W = random(32, 32) / 6


def deep(x, w, scale=1.0):
    for _ in range(4):
        x = ops.tanh(x @ w)
    return x * scale


def expected(x, scale=1.0):
    for _ in range(4):
        x = np.tanh(x @ W)
    return x * scale


@pytest.fixture
def captures(monkeypatch):
    from oprt.cuda import graphs

    made, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


def test_new_addresses_work_and_earlier_results_stay(captures):
    function, w = oprt.jit(deep), oprt.asarray(W)
    inputs = [oprt.asarray(random(8, 32, seed=seed)) for seed in range(60)]
    for _ in range(5):
        first = function(inputs[0], w)
    steady = len(captures)
    results = [function(x, w) for x in inputs]
    assert 0 < steady < len(captures) < 8  # The launches between the first and the last replay.
    for x, result in zip([inputs[0], *inputs], [first, *results], strict=True):
        np.testing.assert_allclose(result.numpy(), expected(x.numpy()), 1e-3, 1e-5)


def test_replay_follows_the_caller_from_one_input_to_the_next(captures):
    function, w = oprt.jit(deep), oprt.asarray(W)
    for x in [oprt.asarray(random(8, 32, seed=seed)) for seed in range(10)]:
        for _ in range(20):
            function(x, w)
    assert len(captures) == 10


def test_a_new_float_needs_no_new_capture(captures):
    function, x, w = oprt.jit(deep), oprt.asarray(random(8, 32)), oprt.asarray(W)
    for scale in np.linspace(-1, 1, 21).tolist():
        np.testing.assert_allclose(
            function(x, w, scale).numpy(), expected(x.numpy(), scale), 1e-3, 1e-5
        )
    assert len(captures) == 1


def test_weights_are_read_where_they_are(captures):
    function, x, w = oprt.jit(deep), oprt.asarray(random(8, 32)), oprt.asarray(W)
    for _ in range(4):
        function(x, w)
    w[...] = 0
    assert captures
    assert not function(x, w).numpy().any()


def test_graphs_follow_the_arena_when_it_moves(captures):
    """These sums need a workspace, and nothing else in the arena."""
    function = oprt.jit(lambda *arrays: [each.sum() for each in arrays])
    arrays = [oprt.asarray(np.ones(n << 16, "float32")) for n in (3, 4, 5)]
    counts = []
    oprt.empty_cache()
    for _ in range(2):
        for _ in range(6):
            assert [each.item() for each in function(*arrays)] == [3 << 16, 4 << 16, 5 << 16]
        counts.append(len(captures))
        oprt.jit(deep)(oprt.asarray(random(1 << 16, 32)), oprt.asarray(W))
    assert 0 < counts[0] < counts[1]


def test_a_training_loop_settles_into_graphs(captures):
    step = oprt.jit(lambda w, x: w - 0.1 * oprt.grad(lambda w: (deep(x, w) ** 2).mean())(w))
    on_gpu, on_cpu = oprt.asarray(W), oprt.asarray(W, device="cpu")
    x = random(8, 32)
    for _ in range(30):
        on_gpu, on_cpu = step(on_gpu, x), step(on_cpu, x)
    np.testing.assert_allclose(on_gpu.numpy(), on_cpu.numpy(), 1e-3, 1e-5)
    assert 0 < len(captures) <= 8


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_no_scratch_memory(own_streams, torch):
    function, w = oprt.jit(deep), torch.tensor(W, device="cuda")

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            x = torch.tensor(random(8, 32, seed=seed), device="cuda")
            return [function(x, w).cpu().numpy() for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(work, range(8))):
            np.testing.assert_allclose(
                results, [expected(random(8, 32, seed=seed))] * 50, 1e-3, 1e-5
            )


def test_torch_can_capture_a_function_that_replays(torch):
    function, side = oprt.jit(lambda x: deep(x, W)), torch.cuda.Stream()
    x, graph = torch.zeros(8, 32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        for _ in range(4):
            function(x)
    with torch.cuda.graph(graph, stream=side):
        y = function(x)
    x.copy_(torch.tensor(random(8, 32)))
    graph.replay()
    np.testing.assert_allclose(y.cpu(), expected(random(8, 32)), 1e-3, 1e-5)


def test_exit_is_silent_while_a_graph_and_a_capsule_hold_memory():
    assert (
        run_python("""
        import oprt
        function, x = oprt.jit(lambda x: (x @ x + 1) @ x @ x), oprt.zeros((8, 8))
        for _ in range(5):
            capsule = function(x).__dlpack__()
        print("done")
    """)
        == "done"
    )
