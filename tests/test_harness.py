"""The plugins that the other tests rely on."""

import os
import subprocess
import sys

import pytest

import oprt
from oprt import cuda, ops
from tests.cards import CARDS
from tests.support import ROOT

PLANTED = """
import pytest
from oprt import ops
from tests.support import plan_on_gpu, spec

SOURCE = plan_on_gpu(ops.neg, spec(8)).steps[0].kernel.source

def test_right(compile_later):
    compile_later(SOURCE, (9, 0))

def test_misspelt(compile_later):  # It has no new feature, so only the front end sees it.
    compile_later(SOURCE.replace("-x0", "-misspelt"), (9, 0))

def test_too_new(compile_later):  # Only the assembler sees this.
    compile_later(SOURCE.replace("follow_previous_kernel()", 'asm("griddepcontrol.wait;")'), (8, 0))

@pytest.mark.parametrize("number", range(3))
def test_skipped(number):
    pytest.skip("for one reason")
"""


def test_a_kernel_that_does_not_compile_fails_the_test_that_made_it(tmp_path):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("xdist")
    (tmp_path / "test_planted.py").write_text(PLANTED)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-n1", "-p", "tests.conftest"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    lines = done.stdout.splitlines()
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    assert {line.split()[1] for line in lines if line.startswith("ERROR test")} == {
        "test_planted.py::test_misspelt",
        "test_planted.py::test_too_new",
    }
    assert {"3 kernels checked, 2 to machine code", "3 skipped: for one reason"} <= set(lines)


@pytest.fixture
def card(request):
    if not request.config.option.card:
        pytest.skip("needs --card")
    return CARDS[request.config.option.card]


@pytest.mark.gpu
def test_a_described_card_gets_its_own_plans(card):
    assert cuda.gpu("cuda:0").info == card[0]
    x = oprt.empty((128, 128), "bfloat16")
    steps = oprt.explain(oprt.jit(lambda x: ops.mish(x @ x)), x).steps
    assert [step.backend for step in steps] == ["cublaslt", "nvrtc"]


@pytest.mark.gpu
def test_a_described_card_has_only_its_own_shared_memory(card):
    kernel = oprt.CudaKernel("__global__ void idle(int) {}", "idle")
    stream = cuda.gpu("cuda:0").default_stream
    with stream.gpu.current():
        kernel(1, 1, 0, stream=stream, shared_bytes=card[1] - 1024)
        with pytest.raises(pytest.fail.Exception, match="bytes of shared memory"):
            kernel(1, 1, 0, stream=stream, shared_bytes=card[1] + 1)
    stream.synchronize()
