"""Machines unlike the developers': wheels alone, old and new cards, and mixed CUDA packages."""

import ctypes
import os
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import oprt
from oprt import cuda, ops
from oprt.backends import DeviceInfo
from oprt.backends.nvrtc.cpp import HEADERS
from tests.support import ROOT, assert_close_by_norm, plan_on_gpu, random, run_python, spec, wide

pytest.importorskip("cuda.core")
from oprt.cuda import compiler, libraries

NVRTC_12_1 = [(7, 0), (7, 2), (7, 5), (8, 0), (8, 6), (8, 7), (8, 9), (9, 0)]
NVRTC_12_8 = [*NVRTC_12_1, (10, 0), (10, 1), (12, 0)]
TRIPLE = oprt.CudaKernel(
    """
    template <class T> __global__ void triple(const T* x, T* y, int n) {
      if (threadIdx.x < n) y[threadIdx.x] = T(3 * float(x[threadIdx.x]));
    }""",
    "triple",
)


def in_a_new_process(function):
    return run_python(f"from {__name__} import {function.__name__} as function; function()")


def check_a_users_kernel():
    x, y = oprt.asarray(np.arange(9, dtype=np.float16)), oprt.zeros(9, "float16")
    TRIPLE(1, 32, x, y, 9, stream=cuda.gpu("cuda:0").default_stream)
    assert y.numpy().tolist() == list(range(0, 27, 3))


# A card that is newer than NVRTC.


@pytest.mark.parametrize(
    ("known", "capability", "architecture"),
    [
        (NVRTC_12_1, (8, 6), "sm_86"),
        (NVRTC_12_1, (9, 0), "sm_90a"),
        (NVRTC_12_1, (12, 0), "compute_90"),
        (NVRTC_12_8, (10, 3), "sm_100"),
        (NVRTC_12_8, (11, 0), "compute_100"),
        (NVRTC_12_8, (12, 1), "sm_120"),
    ],
)
def test_the_architecture_is_one_that_the_card_runs(monkeypatch, known, capability, architecture):
    monkeypatch.setattr(compiler, "_known_capabilities", lambda: known)
    assert compiler._architecture(capability) == architecture


def of_each_kind(x, indices):
    gradient = oprt.grad(lambda x: x[indices].sum())(x)
    return ops.elu(x), ops.softmax(x, -1), x.sum(0), x.sum(), x[indices], gradient


def test_a_card_of_the_future_gets_ptx():
    card = DeviceInfo("cuda", "Future", (99, 0), 132)
    for step in plan_on_gpu(of_each_kind, spec(8, 40000), spec(3, dtype="int32"), info=card).steps:
        ptx = compiler.compile_cubin(step.kernel.source, card.capability, HEADERS)
        assert re.search(rb"\n\.target sm_\d+0\n.*\.entry ", ptx, re.DOTALL)
    parameters = TRIPLE.compile("float16", capability=card.capability)
    assert parameters == ["const __half*", "__half*", "int"]


def run_from_ptx():
    """The card is described as one generation newer than it is, and than NVRTC knows."""
    gpu = cuda.gpu("cuda:0")
    major = gpu.info.capability[0]
    gpu.info = replace(gpu.info, capability=(major + 1, 0))
    compiler._known_capabilities = lambda: [(major, 0)]
    loaded, module_of = [], compiler.module_of
    compiler.module_of = lambda code: loaded.append(code) or module_of(code)

    x, indices = random(8, 40000) + 1, np.int32([5, 0, 5])
    exact, grown = wide(x), np.exp(wide(x))
    expected = [
        np.where(exact > 0, exact, np.expm1(exact)),
        grown / grown.sum(-1, keepdims=True),
        exact.sum(0),
        exact.sum(),
        exact[indices],
        np.bincount(indices, minlength=8)[:, None] * np.ones_like(exact),
    ]
    for result, right in zip(oprt.jit(of_each_kind)(x, indices), expected, strict=True):
        assert_close_by_norm(result, right, "float32")
    check_a_users_kernel()
    print({f".target sm_{major}0\n".encode() in code for code in loaded})


@pytest.mark.gpu
def test_kernels_run_from_ptx():
    if cuda.gpu("cuda:0").info.capability < (9, 0):
        pytest.skip("plans for the next generation need Hopper's features")
    assert in_a_new_process(run_from_ptx) == "{True}"


# A card that is too old.


def test_a_card_older_than_nvrtc_is_named():
    with pytest.raises(oprt.OprtError, match=r"needs compute capability .* or later, got 3\.5"):
        TRIPLE.compile("float32", capability=(3, 5))


def test_an_old_card_has_its_matmuls_and_says_why_it_has_no_more():
    card = DeviceInfo("cuda", "Tesla T4", (7, 5), 40)
    assert len(plan_on_gpu(ops.matmul, spec(8, 8), spec(8, 8), info=card).steps) == 1
    with pytest.raises(oprt.OprtError, match=r"Tesla T4 has compute capability 7\.5, .* need 8\.0"):
        plan_on_gpu(lambda x: x + x, spec(8), info=card)


def run_on_a_card_that_is_too_old():
    cuda.OLDEST_CAPABILITY = (99, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (ops.neg([1.0]), ops.abs([1.0]), oprt.zeros(2).device) == (-1, 1, "cpu")
        x = oprt.asarray(np.eye(8, dtype=np.float32) * 2, device="cuda")
        np.testing.assert_array_equal((x @ x).numpy(), np.eye(8) * 4)
        with pytest.raises(oprt.OprtError, match=re.escape(cuda.gpu("cuda:0").info.name)):
            x + x
    print(*(each.message for each in caught), sep="\n")


@pytest.mark.gpu
def test_an_old_card_is_not_the_default_device():
    (warning,) = in_a_new_process(run_on_a_card_that_is_too_old).splitlines()
    assert re.fullmatch(r"oprt runs on the CPU .* need 99\.0 or later\.", warning)


# Packages of two CUDA generations.


@pytest.fixture
def other_major():
    return {12: 13, 13: 12}[libraries.CUDA_MAJOR]


def test_both_cudnn_wheels_are_reported(tmp_path, monkeypatch):
    for major in (12, 13):
        (tmp_path / f"nvidia_cudnn_cu{major}-9.0.dist-info").mkdir()
    assert libraries.conflict() == ""
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="pip uninstall nvidia-cudnn-cu12 nvidia-cudnn-cu13"):
        assert cuda._obstacle_in_packages(13) == ""


def test_a_torch_of_the_other_generation_is_blamed(monkeypatch, other_major):
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=f"{other_major}.0"))
    message = f"torch is built for CUDA {other_major}, .* or oprt with the extra cu{other_major}"
    with pytest.warns(UserWarning, match=message):
        assert cuda._obstacle_in_packages(13) == ""
    monkeypatch.setattr(libraries, "nvrtc_version", lambda: (other_major, 0))  # As torch loads it.
    assert re.fullmatch(message, cuda._obstacle_in_packages(13))


# Wheels alone.

WITHOUT_FRAMEWORKS = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *where):
        return None if name in ("torch", "cupy", "jax") else super().find_spec(name, *where)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""


def mapped_files(pattern):
    paths = {
        Path(line.split(None, 5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()
    }
    return {path for path in paths if re.match(pattern, path.name)}


def with_wheels_alone(function, folder):
    """Runs it where the loader finds the driver and the system's own libraries, but no toolkit."""
    pytest.importorskip("nvidia.cudnn", reason="the CUDA libraries are not from wheels")
    offered = {path.name: path for path in mapped_files(r"libpython")}
    for driver in mapped_files(r"libcuda\.so"):
        offered |= {path.name: path for path in driver.parent.glob("libnvidia-*")}
        offered |= {"libcuda.so": driver, "libcuda.so.1": driver}
    for name, library in offered.items():
        (folder / name).symlink_to(library)
    hints = "CUDA_HOME", "CUDA_PATH", "CUDNN_PATH", "CONDA_PREFIX", "LD_LIBRARY_PATH"
    environment = {name: value for name, value in os.environ.items() if name not in hints}
    (loader,) = mapped_files(r"ld-(linux|\d)")
    code = f"{WITHOUT_FRAMEWORKS}from {__name__} import {function.__name__} as function; function()"
    done = subprocess.run(
        [loader, "--inhibit-cache", "--library-path", folder, sys.executable, "-c", code],
        env=environment | {"OPRT_CACHE_DIR": str(folder / "cache")},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def print_libraries_from_wheels():
    from cuda.pathfinder import find_nvidia_header_directory

    wheels = {Path(folder, "nvidia").resolve() for folder in sys.path}
    found = mapped_files(r"lib(cudart|cublas|cudnn|nvrtc|nvJitLink|nvvm)")
    for path in (*found, Path(find_nvidia_header_directory("cudart"))):
        assert wheels & set(path.resolve().parents), f"{path} is from no wheel"
    assert not {"torch", "cupy", "jax"} & sys.modules.keys()
    print(*{path.name.partition(".")[0] for path in found})


def load_every_library():
    from oprt.backends.cudnn.graph import frontend

    libraries.load_nvrtc()
    libraries.load("cublasLt")
    assert str(frontend().backend_version()) == libraries.version_of("cudnn")
    ctypes.CDLL(f"libcudart.so.{libraries.CUDA_MAJOR}")  # As cuDNN's frontend opens it.
    assert TRIPLE.compile("float16")[0] == "const __half*"
    print_libraries_from_wheels()


def run_every_backend():
    x = random(16, 16)
    for backend in ("nvrtc", "cudnn"):
        np.testing.assert_array_equal(ops.relu(x, backend=backend), np.maximum(x, 0))
    assert_close_by_norm(ops.matmul(x, x, backend="cublaslt"), wide(x) @ wide(x))

    q, k, v, dy = (random(1, 2, 128, 64, dtype="float16", seed=seed) for seed in range(4))
    weights = np.exp(wide(q) @ wide(k).mT / 8)
    weights /= weights.sum(-1, keepdims=True)
    assert_close_by_norm(ops.attention(q, k, v, backend="cudnn"), weights @ wide(v))
    dv = oprt.jit(oprt.grad(lambda v, q, k, dy: (ops.attention(q, k, v) * dy).sum()))
    assert_close_by_norm(dv(v, q, k, dy), weights.mT @ wide(dy))
    explanation = oprt.explain(dv, v, q, k, dy)
    assert any("sdpa_backward" in (step.source or "") for step in explanation.steps), explanation

    check_a_users_kernel()
    print_libraries_from_wheels()


@pytest.mark.parametrize(
    "function", [load_every_library, pytest.param(run_every_backend, marks=pytest.mark.gpu)]
)
def test_wheels_alone_are_enough(function, tmp_path):
    loaded = with_wheels_alone(function, tmp_path)
    assert {"libnvrtc", "libcublasLt", "libcudnn", "libcudart"} <= set(loaded)
