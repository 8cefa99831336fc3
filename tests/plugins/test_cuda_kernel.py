import re
import runpy

import numpy as np
import pytest

import oprt
from oprt import CudaKernel, ops
from tests.support import ROOT, random

pytest.importorskip("cuda.core")
REVERSE = """
template <class T, int Scale>
__global__ void reverse(const T* __restrict__ x, T* y, int n, double by) {
  extern __shared__ double held[];
  held[threadIdx.x + 8000] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = T(held[n - 1 - threadIdx.x + 8000] * Scale + by);
}
"""


def test_it_compiles_with_no_gpu():
    assert CudaKernel(REVERSE, "reverse").compile("bfloat16", 2, capability=(8, 0)) == [
        "const __nv_bfloat16*",
        "__nv_bfloat16*",
        "int",
        "double",
    ]
    assert CudaKernel('extern "C" __global__ void none() {}', "none").compile() == []
    assert (
        runpy.run_path(ROOT / "examples/elu_plugin.py")["kernel"].compile("float16")[0]
        == "const __half*"
    )


def test_a_compile_error_names_the_authors_line():
    source = """
    __global__ void broken(float* y) {
      y[0] = misspelt;
    }"""
    line = test_a_compile_error_names_the_authors_line.__code__.co_firstlineno + 3
    with pytest.raises(ValueError, match=rf'{re.escape(__file__)}\({line}\): error: .*"misspelt"'):
        CudaKernel(source, "broken").compile()


def test_ordinary_cuda_compiles_and_a_wrong_entry_is_named():
    source = "template <class T, int N> __global__ void f(T* y, int64_t n, T a) { *y = -INFINITY; }"
    assert CudaKernel(source, "f").compile("float32", np.int64(4))[1] == "long long"
    with pytest.raises(TypeError, match="parameter 2 must be"):
        CudaKernel(source, "f").compile("float16", 4)
    for name in "fg":
        with pytest.raises(ValueError, match=f"has no kernel {name}<float>"):
            CudaKernel(source, name).compile("float32")


@pytest.mark.parametrize("texts", [("", "f"), (None, "f"), (REVERSE, ""), (REVERSE, "f<int>")])
def test_it_needs_a_source_and_a_name(texts):
    with pytest.raises(oprt.OprtError, match="takes source text, and the name"):
        CudaKernel(*texts)


def as_neg(launch):
    kernel = CudaKernel(REVERSE, "reverse")
    options = {"template": ("float32", 2), "shared_bytes": 70_000}
    oprt.register_kernel("Neg", backend="mine")(
        lambda x, y, *, stream: kernel(1, (4, 1), *launch(x, y), stream=stream, **options)
    )
    return ops.neg(np.float32([1, 2, 3, 4]), backend="mine")


@pytest.mark.gpu
def test_templates_and_shared_memory():
    assert as_neg(lambda x, y: (x, y, 4, 1)).tolist() == [9, 7, 5, 3]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (
            lambda x, y: (x, y, 4),
            r"takes 4 arguments \(const float\*, float\*, int, double\), got 3",
        ),
        (lambda x, y: (y, x, 4, 1), r"argument 1 is float\*, got a read-only float32 tensor"),
        (lambda x, y: (x, y, 4.0, 1), "argument 2 is int, got float"),
        (lambda x, y: (x, y, 2**40, 1), "does not fit its type"),
    ],
)
def test_arguments_are_checked(launch, message):
    with pytest.raises(oprt.OprtError, match=message):
        as_neg(launch)


@pytest.mark.gpu
def test_a_kernel_function_can_use_its_operands_as_any_tensor():
    seen = []

    @oprt.register_kernel("Neg", backend="mine")
    def neg(x, y, *, stream):
        seen.append((x.size, x.dtype, x[1:].size, isinstance(x, oprt.Tensor)))
        with oprt.options(stream=stream):
            ops.mul(x, -1.0, out=y)

    x = oprt.asarray(np.float16([1, 2, 3]))
    for _ in range(4):
        assert ops.neg(x, backend="mine").numpy().tolist() == [-1, -2, -3]
    assert seen == [(3, np.float16, 2, True)] * 4


@pytest.mark.gpu
def test_the_example_runs_in_a_replayed_pipeline():
    runpy.run_path(ROOT / "examples/elu_plugin.py")
    w, x = oprt.asarray(random(8, 8)), oprt.asarray(random(3, 8))
    function = oprt.jit(lambda x, backend: ops.elu(x @ w, alpha=0.5, backend=backend) @ w)
    for _ in range(4):
        np.testing.assert_allclose(
            function(x, "mine").numpy(), function(x, None).numpy(), 1e-4, 1e-5
        )


def test_options_reach_the_compiler_and_the_cache_key():
    source = "__global__ void f(TYPE* y) {}"
    for name in ("float", "int"):
        assert CudaKernel(source, "f", options=[f"-DTYPE={name}"]).compile() == [f"{name}*"]
    with pytest.raises(ValueError, match="unrecognized option --quick"):
        CudaKernel(source, "f", options=["--quick"]).compile()
    with pytest.raises(TypeError, match="options is a list of flags"):
        CudaKernel(source, "f", options="-DTYPE=int")
    with pytest.raises(ValueError, match="has no kernel g"):  # After the warning of a second -std.
        CudaKernel(source, "g", options=["-DTYPE=int", "-std=c++20"]).compile()


@pytest.mark.parametrize("flags", [["-I{}"], ["-I", "{}"], ["--include-path={}"]])
def test_an_edited_header_is_compiled_again(flags, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/outer.h").write_text('#include "inner.h"')
    source = "#include <lib/outer.h>\n__global__ void f(Type* y) {}"
    for name in ("float", "int"):
        (tmp_path / "lib/inner.h").write_text(f"typedef {name} Type;")
        kernel = CudaKernel(source, "f", options=[flag.format(tmp_path) for flag in flags])
        assert kernel.compile() == [f"{name}*"]


USUAL = """
#include <assert.h>
#include <cfloat>
#include <cmath>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cstdint>
#include <cstdio>
#include <cub/block/block_scan.cuh>
#include <cuda.h>
#include <cuda/std/array>
#include <cuda_runtime.h>
#include <limits.h>
#include <limits>
#include <math.h>
#include <stdint.h>
#include <type_traits>
namespace cg = cooperative_groups;

template <class T> __global__ void shares(const T* x, T* y, std::int64_t n) {
  static_assert(!std::is_integral_v<T> && INT_MAX == std::numeric_limits<int>::max());
  static_assert(FLT_MAX == std::numeric_limits<float>::max() && M_PI > 3);
  static_assert(DBL_EPSILON == std::numeric_limits<double>::epsilon());
  assert(reinterpret_cast<uintptr_t>(x) % sizeof(T) == 0);
  __shared__ typename cub::BlockScan<float, 32>::TempStorage storage;
  const float own = threadIdx.x < n ? std::exp(float(x[threadIdx.x])) : expf(-INFINITY);
  float so_far;
  cub::BlockScan<float, 32>(storage).InclusiveSum(own, so_far);
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const float total = cg::reduce(warp, own, cg::plus<float>());
  if (threadIdx.x < n) y[threadIdx.x] = so_far / total;
}
"""


def test_cub_and_the_usual_headers_compile():
    assert CudaKernel(USUAL, "shares").compile("float16")[2] == "long long"


@pytest.mark.gpu
def test_cub_and_the_usual_headers_run():
    kernel = CudaKernel(USUAL, "shares")

    @oprt.register_kernel("Neg", backend="mine")
    def shares(x, y, *, stream):
        kernel(1, 32, x, y, x.size, stream=stream)

    x = random(20)
    np.testing.assert_allclose(
        ops.neg(x, backend="mine"), np.exp(x).cumsum() / np.exp(x).sum(), 1e-5
    )


def test_a_missing_header_is_named_with_the_way_out(monkeypatch):
    with pytest.raises(ValueError, match=r'holds absent\.h, as in options=\["-I'):
        CudaKernel('#include "absent.h"', "f").compile()
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda name: None)
    with pytest.raises(
        ValueError, match=r"scan\.cuh is in the package nvidia-cuda-cccl.* extra cu"
    ):
        CudaKernel("#include <cub/block/block_scan.cuh>", "f").compile()
