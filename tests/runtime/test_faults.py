"""Forks, threads, interruptions and long runs."""

import gc
import itertools
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.graph import tracing
from tests.runtime.test_process import COMPILE, needs_nvrtc
from tests.support import ROOT, plan_on_gpu, random, run_python, spec

gpu = pytest.mark.gpu


@gpu
def test_a_fork_works_before_cuda_starts_and_says_spawn_after():
    printed = run_python("""
        import os, warnings, oprt
        warnings.simplefilter("ignore")
        def in_a_child():
            if os.fork():
                return os.wait()
            try:
                print(oprt.ops.neg([1.0], device="cuda"), flush=True)
            except oprt.OprtError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        oprt.list_backends(), in_a_child(), oprt.ops.neg([1.0]), in_a_child()
    """)
    assert printed == "[-1.]\nTrue"


@gpu
def test_many_threads_may_make_the_first_call():
    printed = run_python("""
        import concurrent.futures, oprt
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            print(sum(pool.map(oprt.ops.neg, [[1.0]] * 8)))
    """)
    assert printed == "[-8.]"


@needs_nvrtc
def test_sixteen_processes_fill_one_cache(tmp_path):
    forking = """
    import multiprocessing, oprt.cuda.compiler
    Child = multiprocessing.get_context("fork").Process
    children = [Child(target=exec, args=[%r, {}]) for _ in range(16)]
    [child.start() for child in children], [child.join() for child in children]
    """
    code = forking % textwrap.dedent(COMPILE % 9)
    printed = run_python(
        code, OPRT_CACHE_DIR=str(tmp_path), PYTHONUNBUFFERED="", PYTHONWARNINGS="ignore"
    ).splitlines()
    assert len(printed) == 16
    assert set(printed) <= {"0 True", "1 True"}
    assert run_python(COMPILE % 9, OPRT_CACHE_DIR=str(tmp_path)) == "0 True"


@needs_nvrtc
def test_a_read_only_cache_folder(tmp_path):
    tmp_path.chmod(0o555)
    assert run_python(COMPILE % 9, OPRT_CACHE_DIR=str(tmp_path)) == "1 True"


@gpu
@pytest.mark.parametrize("order", list(itertools.permutations(["oprt", "torch", "jax"])))
def test_any_order_of_imports_gives_one_cudnn(order, torch, jax):
    printed = run_python(f"""
        import numpy as np
        def use_oprt():
            import oprt
            q = np.ones((1, 1, 8, 8), "float16")
            with oprt.prefer("cudnn"):
                return oprt.ops.relu(oprt.ops.attention(q, q, q, backend="cudnn")).max()
        def use_torch():
            import torch
            return torch.conv2d(*torch.ones(2, 1, 1, 1, 1, device="cuda")).item()
        def use_jax():
            import jax
            return jax.numpy.ones(()).item()
        print([float(globals()["use_" + name]()) for name in {order} * 2] == [1] * 6)
        print(len({{row.split()[-1] for row in open("/proc/self/maps") if "libcudnn.so" in row}}))
    """, TF_CPP_MIN_LOG_LEVEL="3")  # fmt: skip
    assert printed == "True\n1"


@gpu
@pytest.mark.parametrize("kind", ["torch", "cupy", "oprt", "dlpack"])
def test_an_input_may_be_freed_while_our_kernel_waits(kind, torch, cupy):
    class Guest:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    full = {
        "torch": lambda n: torch.full((1 << 22,), n, device="cuda"),
        "cupy": lambda n: cupy.full(1 << 22, n, "float32"),
        "oprt": lambda n: oprt.zeros(1 << 22) + n,
        "dlpack": lambda n: Guest(torch.full((1 << 22,), n, device="cuda")),
    }[kind]
    side = torch.cuda.Stream()
    for _ in range(3):  # The first compiles, which gives the GPU time to catch up.
        x = full(1.0)
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
        with oprt.options(stream=side):
            y = ops.neg(x)
        del x
        others = [full(5.0) for _ in range(3)]
        oprt.synchronize()
        assert (float(y.min()), float(y.max()), len(others)) == (-1, -1, 3)


@gpu
def test_a_graph_outlives_its_thread_and_its_sibling():
    def deep(x, w):
        for _ in range(4):
            x = ops.tanh(x @ w)
        return x

    x, w = (oprt.asarray(random(32, 32, seed=seed) / 4) for seed in range(2))
    expected = deep(x, w).numpy()
    ours, sibling = oprt.jit(deep), oprt.jit(deep)
    thread = threading.Thread(
        target=lambda f=sibling: [(ours(x, w), f(x, w))[0].size for _ in range(9)]
    )
    thread.start()
    thread.join()
    del sibling, thread
    gc.collect()
    litter = [oprt.zeros((32, 32)) + np.nan for _ in range(64)]
    for _ in range(9):
        np.testing.assert_allclose(ours(x, w).numpy(), expected, atol=1e-5)
    assert all(np.isnan(each.numpy()).all() for each in litter)


def test_a_trace_stays_on_its_thread(device):
    def function(x):
        with oprt.prefer("cudnn"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(ops.neg, [1.0]).result().tolist() == [-1]
            assert pool.submit(oprt.explain, "Elu", [1.0]).result().steps[0].backend != "cudnn"
        return x + 1

    assert oprt.jit(function)([1.0]) == 2


def pipeline(x, w):
    for _ in range(3):
        x = ops.elu(x @ w)
    return x


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize(
    "place",
    [
        "oprt.graph.tracing.Trace.record",
        "oprt.planner.plan.Arena",
        pytest.param("oprt.cuda.compiler._run_nvrtc", marks=gpu),
        pytest.param("oprt.cuda.timing.timed", marks=gpu),
        pytest.param("capture", marks=gpu),
    ],
)
def test_an_interruption_leaves_the_runtime_usable(place, error, monkeypatch, tmp_path):
    def interrupt(*_, **__):
        raise error

    def run_until_captured(plan, addresses, numbers, stream, steps=None):
        run(plan, addresses, numbers, stream, steps)
        if stream.is_capturing() or error is ZeroDivisionError:  # A capture alone may just fail.
            raise error

    x, w = (oprt.asarray(random(16, 16, seed=seed) / 4) for seed in range(2))
    expected, jitted, run = pipeline(x, w).numpy(), oprt.jit(pipeline), oprt.planner.plan.Plan.run
    if "cuda" in place:
        monkeypatch.setenv("OPRT_CACHE_DIR", str(tmp_path))
        oprt.cuda.compiler.load_module.cache_clear()
    with monkeypatch.context() as patch:
        if place == "capture":
            patch.setattr(oprt.planner.plan.Plan, "run", run_until_captured)
        else:
            patch.setattr(place, interrupt)
        with pytest.raises(error), oprt.options(tune="timing" in place):
            [jitted(x, w).size for _ in range(9)]
    assert gc.isenabled()
    assert (oprt.settings.this_thread.trace, oprt.settings.this_thread.options.tune) == (
        None,
        False,
    )
    with oprt.options(tune="timing" in place):
        for _ in range(9):
            np.testing.assert_allclose(jitted(x, w).numpy(), expected, atol=1e-5)


def test_debug_names_the_first_step_that_makes_a_nan(device):
    function, x = oprt.jit(lambda x: ops.exp(ops.sqrt(x @ x.T - 9) @ x)), np.ones((2, 2), "float32")
    assert np.isnan(function(x)).all()
    with oprt.options(debug=True):
        with pytest.raises(FloatingPointError, match=r"step 2 \(Sub, Sqrt on \w+\) made a NaN"):
            function(x)
        np.testing.assert_allclose(function(3 * x), np.exp(18 * x), 1e-5)
        assert np.isnan(function(np.nan * x)).all()  # No step made this one.


def test_debug_checks_the_work_that_is_done_once(device):
    weight, x = np.array([-1, 2], "float32"), np.ones(2, "float32")
    function = oprt.jit(lambda x: x + ops.log(weight))
    assert np.isnan(function(x)[0])
    for _ in range(2):
        with oprt.options(debug=True), pytest.raises(FloatingPointError, match=r"\(Log on \w+\)"):
            function(x)


@gpu
def test_a_cuda_error_names_the_op():
    printed = run_python("""
        import oprt
        kernel = oprt.CudaKernel("__global__ void stray() { *(volatile int*)8 = 0; }", "stray")
        @oprt.register_kernel("Relu", backend="stray")
        def relu(x, y, *, stream):
            kernel(1, 1, stream=stream)
        x = oprt.zeros(4)
        y = oprt.ops.elu(x)
        for debug, op, backend in [(True, "Relu", "stray"), (False, "Elu", None)]:
            try:
                with oprt.options(debug=debug):
                    oprt.run_op(op, x, backend=backend, out=y)
            except oprt.OprtError as error:
                print(error, flush=True)
        import os; os._exit(0)
    """)  # fmt: skip
    first, second = printed.splitlines()
    assert first.startswith("step 1 (Relu on stray): CUDA reported CUDA_ERROR_")
    assert second.startswith("Elu")


def test_names_reach_source_only_as_identifiers(device):
    def formula(x, *, größe: float = 2.0, mode: str = '*/ "\n#error'):
        return x * größe * len(mode)

    op, blob = oprt.define_op("名前_é")(formula), '../"; #error \n'
    net = oprt.Net().add("名前_é", blob, f"{blob}!")
    assert net.run({blob: [1.0]})[f"{blob}!"] == 22
    source = plan_on_gpu(op, spec(4)).steps[0].kernel.source
    assert source.isascii()
    assert "error" not in source


def test_nothing_on_disk_is_unpickled():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "oprt").rglob("*.py")]
    reading = r"\bpickle\.(?!dumps\b)\w|from pickle import|import pickle as|allow_pickle"
    assert not any(re.search(reading, text) for text in sources)


def test_a_trace_past_the_limit_is_refused_as_it_gets_there():
    def endless(x):
        while True:
            x = -x

    with pytest.raises(ValueError, match=f"past the limit of {tracing.MAX_NODES:,} ops"):
        oprt.jit(endless)([1.0])


@gpu
def test_a_short_soak():
    command = [sys.executable, "-m", "tools.soak", "--share", "0.02"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
