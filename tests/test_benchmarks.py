"""The check that guards every race of tools/bench."""

import pytest

from oprt import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tools.benchmarks import timing  # noqa: E402
from tools.benchmarks.checking import assert_right  # noqa: E402


@pytest.fixture
def x():
    return torch.randn(4096, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize("with_eager", [False, True])
def test_a_wrong_activation_fails_in_bfloat16(x, with_eager):
    expected, eager = F.gelu(x.float()), F.gelu(x) if with_eager else None
    assert_right(ops.gelu(x), expected, eager)
    with pytest.raises(AssertionError, match="output 0 errs"):
        assert_right(ops.fast_gelu(x), expected, eager)


@pytest.mark.parametrize("fault", [0.1, float("nan")])
def test_one_wrong_element_of_a_later_output_fails(x, fault):
    wrong = x.clone()
    wrong[x.abs().argmin()] += fault
    with pytest.raises(AssertionError, match="output 1 errs"):
        assert_right((x, wrong), [x.float()] * 2)


def test_every_output_needs_a_wide_reference_of_its_shape(x):
    with pytest.raises(ValueError, match="shorter"):
        assert_right((x, x), x.float())
    with pytest.raises(TypeError, match="float32 or float64"):
        assert_right(x, x)
    with pytest.raises(AssertionError, match="has shape"):
        assert_right(x[None], x.float())


def test_a_result_that_goes_wrong_during_the_race_fails(x, monkeypatch):
    expected = x.float()
    monkeypatch.setattr(timing, "_race", lambda contenders: x.neg_())
    with pytest.raises(AssertionError, match="oprt, after the race"):
        timing.checked_race({"oprt": lambda: x}, expected)
