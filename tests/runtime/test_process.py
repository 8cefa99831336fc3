"""What a process loads, compiles, allocates and keeps."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random, run_python

needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="needs a CUDA extra")


def test_importing_and_listing_load_nothing_heavy():
    loaded = run_python("""
        import sys, oprt
        # CUDA 12's bindings import their empty parent packages whenever Python starts.
        heavy = "cuda.bindings.driver", "cuda.core", "torch", "scipy", "ml_dtypes", "jax"
        heavy += "oprt.testing", "statistics"
        oprt.list_ops(), oprt.list_backends(), oprt.get_op("Gelu").formula
        print([m for m in heavy if m in sys.modules])
        print("libcu" in open("/proc/self/maps").read())
    """)
    assert loaded == "[]\nFalse"


COMPILE = """
    from oprt.cuda import compiler
    from oprt.backends.nvrtc.cpp import HEADERS
    compiled, run_nvrtc = [], compiler._run_nvrtc
    compiler._run_nvrtc = lambda *arguments: compiled.append(1) or run_nvrtc(*arguments)
    cubin = compiler.compile_cubin('extern "C" __global__ void nothing() {}', (%d, 0), HEADERS)
    print(len(compiled), cubin[:4] == b"\\x7fELF")
"""


@needs_nvrtc
def test_the_disk_cache_is_used_and_never_misread(tmp_path):
    def compiles(major=9, directory=tmp_path):
        return run_python(COMPILE % major, OPRT_CACHE_DIR=str(directory))

    assert [compiles(), compiles()] == ["1 True", "0 True"]
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-10])
    assert [compiles(), compiles(), compiles(major=8)] == ["1 True", "0 True", "1 True"]
    assert compiles(directory=entry / "not a folder") == "1 True"


@pytest.mark.gpu
def test_new_sizes_and_floats_compile_nothing():
    from oprt.cuda.compiler import load_module

    def calls(rows, columns, **attributes):
        ops.psmish(random(rows * columns), **attributes)
        ops.add(random(rows, columns), random(columns))
        ops.mul(random(columns), rows / 7)

    calls(4, 8)
    before = load_module.cache_info().misses
    for rows, columns in [(1, 8), (5, 7), (1000, 4099)]:
        calls(rows, columns, alpha=rows, beta=columns / 3)
    assert load_module.cache_info().misses == before


@pytest.mark.gpu
def test_a_pointwise_op_allocates_its_output_alone():
    x = oprt.zeros(1 << 20)
    oprt.empty_cache()
    before = oprt.memory_stats()["allocated"]
    y = ops.psmish(x)
    assert oprt.memory_stats()["peak_allocated"] - before == y.size * 4


@pytest.mark.gpu
def test_an_array_owns_all_of_its_last_sixteen_bytes():
    before = oprt.memory_stats()["allocated"]
    x = oprt.empty(400_001, "bfloat16")
    assert oprt.memory_stats()["allocated"] - before >= 2 * (x.size + 7)


def test_the_cpu_keeps_its_temporaries_small():
    import tracemalloc

    x = random(1 << 22)
    ops.mish(x, device="cpu")
    tracemalloc.start()
    ops.mish(x, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes


@pytest.mark.gpu
def test_the_memory_limit():
    oprt.empty_cache()
    oprt.set_memory_limit(oprt.memory_stats()["allocated"] + (1 << 30))
    try:
        oprt.empty(512 << 20, "bool")
        held = oprt.empty(768 << 20, "bool")
        with pytest.raises(MemoryError, match="the limit is"):
            oprt.empty(held.size, "bool")
    finally:
        oprt.set_memory_limit(None)
    with pytest.raises(MemoryError, match="the device is full"):
        oprt.empty(2**37, "float64")
    assert ops.neg([1.0]) == -1


def test_options_stay_on_their_thread():
    seen = []
    with oprt.options(allow_tf32=True), oprt.prefer("cudnn"):
        thread = threading.Thread(target=lambda: seen.append(oprt.settings.this_thread.options))
        thread.start()
        thread.join()
    assert seen == [oprt.settings.this_thread.options] == [oprt.settings.Options()]


@pytest.mark.gpu
def test_the_environment_picks_device_and_backends():
    code = "import oprt; step, = oprt.explain('Elu', [1.0]).steps; print(step.backend)"
    assert run_python(code, OPRT_DEVICE="cpu") == "numpy"
    assert run_python(code, OPRT_BACKENDS="cudnn,nvrtc") == "cudnn"


@pytest.mark.gpu
def test_a_gpu_without_its_packages_warns_once():
    output = run_python("""
        import sys, warnings, oprt
        sys.modules["cuda"] = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(oprt.ops.neg([1.0]), oprt.ops.abs([1.0]), len(caught), caught[0].message)
    """)
    assert output.startswith("[-1.] [1.] 1 oprt runs on the CPU")
    assert "the extra cu1" in output


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2_097_153, 20_000_003])
def test_large_host_arrays_go_in_chunks(size):
    x = np.arange(size, dtype=np.int32)
    np.testing.assert_array_equal(ops.neg(x), -x)


@pytest.mark.gpu
def test_a_warm_op_runs_on_new_threads(torch):
    for x in (oprt.asarray(np.ones(9, np.float32)), torch.ones(9, device="cuda")):
        ops.neg(x), ops.neg(x)
        with ThreadPoolExecutor(1) as pool:
            assert float(pool.submit(ops.neg, x).result()[-1]) == -1
