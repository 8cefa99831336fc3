"""The short run. tools/differential.py is the long one."""

import statistics

import pytest

pytest.importorskip("torch")

import oprt
from tests.differential.checking import check
from tests.differential.drawing import FAMILIES, FOR_TENSOR_CORES, consistency, draw
from tests.differential.routes import routes
from tests.differential.shrinking import report
from tests.differential.table import LEFT_OUT, OPS

CHUNK = len(FAMILIES)
SEEDS = range(4 * CHUNK)

# The `device` fixture would compile every plan for two GPUs.
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def assert_all_pass(programs, device):
    tight_shares, failures = [], []
    for seed, program in programs:
        try:
            counts = check(program, device)
            tight_shares.append(counts["tight"] / counts["elements"] if counts["elements"] else 1)
        except Exception as error:
            failures.append(report(seed, program, error, device))
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert statistics.mean(tight_shares) > 0.8


def test_the_table_has_every_op():
    built_in = {name for name in oprt.list_ops() if oprt.get_op(name).builtin}
    assert built_in - set(OPS) == LEFT_OUT


@on_each_device
@pytest.mark.parametrize("start", range(0, len(OPS), CHUNK))
def test_each_op(start, device):
    names = list(OPS)[start : start + CHUNK]
    assert_all_pass([(f"0 of {name}", draw(0, name)) for name in names], device)


@on_each_device
@pytest.mark.parametrize("start", SEEDS[::CHUNK])
def test_random_programs(start, device):
    assert_all_pass([(seed, draw(seed)) for seed in range(start, start + CHUNK)], device)


@on_each_device
def test_values_with_several_readers(device):
    """These are quick, and few of them make a plan that both stores and recomputes the value."""
    seeds = [seed for seed in range(SEEDS.stop, 324) if FAMILIES[seed % CHUNK] is consistency]
    assert_all_pass([(seed, draw(seed)) for seed in seeds], device)


@on_each_device
def test_some_program_reaches_each_route(device):
    epilogues = ["DEFAULT", "BIAS", "RELU_BIAS", "GELU", "GELU_AUX_BIAS", "DGELU", "BGRADB"]
    missing = {f"cublasLtMatmul, epilogue {name}" for name in epilogues}
    graphs = ["sdpa", "sdpa_backward", "conv_fprop, bias", "conv_dgrad", "conv_wgrad"]
    missing |= {f"cuDNN graph, {name}" for name in graphs}
    if device == "cpu" or oprt.cuda.gpu("cuda:0").info.capability == (9, 0):
        missing |= {"generated matmul", "generated matmul, gated", "generated convolution"}
    firsts = []
    for seed in range(4 * SEEDS.stop):
        if missing and FAMILIES[seed % CHUNK] in FOR_TENSOR_CORES:
            reached = missing.intersection(routes(program := draw(seed), device))
            firsts += [(seed, program)] * bool(reached)
            missing -= reached
    assert not missing
    assert_all_pass(firsts, device)
