import pytest

import oprt
from tests.numpy_code.idioms import EVERYDAY, VARIANTS
from tests.numpy_code.running import assert_runs_as_in_numpy


@pytest.mark.parametrize("line", EVERYDAY.strip().splitlines())
def test_an_everyday_idiom_runs_as_in_numpy(line, device):
    assert_runs_as_in_numpy(line, "float32")


@pytest.mark.parametrize("line", VARIANTS.strip().splitlines())
def test_other_arguments_run_as_in_numpy(line):
    with oprt.options(device="cpu"):
        assert_runs_as_in_numpy(line, "float64")
