"""Our CUDA graphs, the user's, and other threads leave each other alone."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.runtime.test_replay import W, captures, deep, expected  # noqa: F401
from tests.support import random, run_python

pytestmark = pytest.mark.gpu
X = random(8, 32)


def assert_right(result, x=X):
    result = result.cpu() if hasattr(result, "cpu") else result
    np.testing.assert_allclose(np.asarray(result), expected(x), 1e-3, 1e-5)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def overwrite_what_is_free():
    oprt.define_op("Unrelated")(lambda x: x)
    gc.collect()
    oprt.empty_cache()
    return [oprt.zeros(size) + np.nan for size in (32, 256, 1024, 1 << 20) for _ in range(8)]


def test_a_failed_capture_falls_back_to_plain_launches(captures):  # noqa: F811
    from cuda.bindings import driver

    @oprt.register_kernel("Identity", backend="waiting", contiguous=True)
    def copy_and_wait(x, y, *, stream):
        source, target = (each.__cuda_array_interface__["data"][0] for each in (x, y))
        driver.cuMemcpyAsync(target, source, 4 * x.size, stream.handle)
        driver.cuStreamSynchronize(stream.handle)

    function = oprt.jit(lambda x: deep(ops.identity(x, backend="waiting"), W))
    x = oprt.asarray(X)
    for _ in range(30):
        assert_right(function(x))
    assert 0 < len(captures) <= 3
    sound = oprt.jit(lambda x: deep(x, W))
    for _ in range(6):
        assert_right(sound(x))


def test_replay_can_be_switched_off(captures, monkeypatch):  # noqa: F811
    def count(**options):
        function, x, before = oprt.jit(lambda x: deep(x, W)), oprt.asarray(X), len(captures)
        with oprt.options(**options):
            for _ in range(6):
                assert_right(function(x))
        return len(captures) - before

    assert (count(), count(replay=False)) == (1, 0)
    monkeypatch.setenv("OPRT_REPLAY", "0")
    assert (count(), count(replay=True)) == (0, 1)
    monkeypatch.setenv("OPRT_REPLAY", "never")
    with pytest.raises(ValueError, match="OPRT_REPLAY must be 0 or 1"):
        count()


def test_other_threads_may_wait_for_the_device_in_the_midst_of_our_capture(torch, monkeypatch):
    from oprt.cuda import graphs

    def capture_amid_waits(gpu, launch):
        def and_wait(stream):
            launch(stream)
            for wait in (torch.cuda.synchronize, oprt.synchronize, torch.cuda.empty_cache):
                pool.submit(wait).result()

        made.append(capture(gpu, and_wait))
        return made[-1]

    capture, made = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", capture_amid_waits)
    q = torch.randn(1, 2, 256, 64, dtype=torch.float16, device="cuda")
    w, x = torch.randn(64, 64).half().cuda() / 8, torch.tensor(X, device="cuda")
    function = oprt.jit(lambda x, q: (deep(x, W), ops.mish(ops.attention(q, q, q) @ w).sum(-1)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.cuda.synchronize).result()
        first = function(x, q)[1].cpu()
        for _ in range(8):
            y, total = function(x, q)
            assert_right(y)
            assert torch.equal(total.cpu(), first)
            del y, total
    assert made


def test_six_threads_mix_calls_waits_and_definitions(torch):
    from tools import stress

    assert stress.run(rounds=25) > 0


@pytest.mark.parametrize("where", [lambda work: work(), on_another_thread], ids=["here", "beside"])
def test_our_frees_and_waits_spoil_no_capture(where, torch):
    function, x = oprt.jit(lambda x: deep(x, W)), oprt.asarray(X)
    side, ones = torch.cuda.Stream(), torch.ones(4, device="cuda")
    for _ in range(5):
        function(x)
    with oprt.options(stream=side):
        doomed = [oprt.zeros(1 << 20), oprt.zeros(8)]
    doomed += [oprt.zeros(1 << 20), function]
    del function

    def work():
        doomed.clear()
        gc.collect()
        oprt.synchronize()
        oprt.empty_cache()
        assert_right(oprt.jit(lambda x: deep(x, W * 1))(X))

    oprt.empty_cache()
    before = oprt.memory_stats()["allocated"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        twos = ones + 1
        where(work)
    graph.replay()
    assert twos.tolist() == [2] * 4
    oprt.empty_cache()
    assert oprt.memory_stats()["allocated"] <= before - (8 << 20)


def test_a_wait_on_the_only_thread_spoils_no_capture(torch):
    assert run_python("""
        import torch, oprt
        x = oprt.ops.neg(torch.ones(1, device="cuda"))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = x + 3
            oprt.synchronize()
        graph.replay()
        print(y.item())
    """) == "2.0"  # fmt: skip


def test_a_free_spoils_no_capture_of_a_blocking_stream(cupy):
    doomed, x, stream = oprt.zeros(1 << 20), cupy.ones(4), cupy.cuda.Stream()
    x += 1
    with stream:
        stream.begin_capture()
        x += 1
        del doomed
        oprt.empty_cache()
        stream.end_capture().launch()
        assert x.tolist() == [3] * 4


@pytest.mark.parametrize("is_warm", [True, False])
def test_what_a_users_graph_reads_lives_as_long_as_it_does(is_warm, torch):
    large = random(1 << 20)
    function = oprt.jit(
        lambda x, w: deep(x, w) + (x @ W + ops.gather(large, x.astype("int32"))) * 0
    )
    x, w = torch.zeros(8, 32, device="cuda"), oprt.asarray(W)
    function(x, w)
    if not is_warm:
        overwrite_what_is_free()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x, w)
    del function, w
    litter = overwrite_what_is_free()
    x.copy_(torch.tensor(X))
    graph.replay()
    assert_right(y)

    del litter
    oprt.empty_cache()
    held = oprt.memory_stats()["allocated"]
    del graph
    for _ in range(500):  # CUDA says from a thread of its own that the graph is gone.
        torch.cuda.synchronize()
        if oprt.memory_stats()["allocated"] <= held - large.nbytes:
            return
        time.sleep(0.01)
    pytest.fail("the constants outlive the graph")


@pytest.mark.parametrize("kind", ["cupy", "oprt"])
def test_a_graph_keeps_the_memory_of_its_intermediates(kind, cupy):
    function, stream = oprt.jit(lambda x: deep(x, W)), cupy.cuda.Stream(non_blocking=True)
    with stream, oprt.options(stream=stream):
        x = cupy.asarray(X) if kind == "cupy" else oprt.asarray(X)
        function(x)
        stream.begin_capture()
        y = function(x)
        graph = stream.end_capture()
        size = oprt.explain(function, x).scratch_bytes // 4
        litter = [m.zeros(size, "float32") + 7 for m in (cupy, oprt) for _ in range(8)]
        graph.launch()
        assert_right(y.get() if kind == "cupy" else y)
        assert all(float(each.min()) == float(each.max()) == 7 for each in litter)


def test_an_upload_inside_a_capture_is_refused_and_spoils_nothing(torch):
    x = torch.ones(4, device="cuda")
    ops.add(x, np.ones(4, "float32"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(oprt.OprtError, match="while a CUDA graph is being captured"):
            ops.add(x, np.ones(4, "float32"))
        y = ops.neg(x)
    graph.replay()
    assert y.tolist() == [-1] * 4


def test_synchronize_waits_for_our_streams_beside_other_threads(torch, cupy):
    owned, lent, idle = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True), threading.Event()
    threading.Thread(target=idle.wait).start()
    try:
        for stream, given in ((owned, owned), (torch.cuda.ExternalStream(lent.ptr), lent.ptr)):
            with oprt.options(stream=given):
                x = ops.neg(oprt.zeros(4))
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(200_000_000)
                x = ops.neg(x)
            oprt.synchronize()
            assert stream.query()
            del x
            oprt.define_op("Unrelated")(lambda x: x)
            gc.collect()
    finally:
        idle.set()


def test_our_waits_spoil_no_capture_that_begins_beside_them(cupy):
    stream, stop = cupy.cuda.Stream(non_blocking=True), threading.Event()

    def wait():
        while not stop.is_set():
            oprt.synchronize()
            oprt.empty_cache()

    with stream, ThreadPoolExecutor(1) as pool:
        x = ops.neg(cupy.zeros(4))
        x += 1
        waiting = pool.submit(wait)
        try:
            for _ in range(300):
                stream.begin_capture()
                x += 1
                time.sleep(1e-4)
                stream.end_capture().launch()
        finally:
            stop.set()
        waiting.result()
        assert x.tolist() == [301] * 4


def test_our_own_threads_do_not_narrow_a_wait(torch):
    run_python("""
        import numpy as np, oprt, torch
        oprt.asarray(np.zeros(4 << 20, "float32"), device="cuda")
        with torch.cuda.stream(unmet := torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
        oprt.synchronize()
        assert unmet.query()
    """)
