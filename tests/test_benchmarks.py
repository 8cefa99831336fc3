"""The check that guards every race of tools/bench, and its tables of cases at small sizes."""

from dataclasses import replace
from functools import partial

import pytest

from oprt import ops
from tests.support import import_model_library

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tools.benchmarks import __main__ as bench  # noqa: E402
from tools.benchmarks import (  # noqa: E402
    arrays,
    cases,
    conv_epilogues,
    conv_training,
    convolutions,
    decoding,
    losses,
    programs,
    timing,
    training_steps,
    workloads,
)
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


def test_integers_must_be_equal():
    positions = torch.arange(5)
    assert_right(positions.int(), positions)
    with pytest.raises(AssertionError, match="errs in 4 elements"):
        assert_right(positions.flip(0), positions)


@pytest.fixture
def no_timing(monkeypatch):
    monkeypatch.setattr(timing, "_race", lambda contenders, **_: dict.fromkeys(contenders, 1.0))
    monkeypatch.setattr(cases, "wall_time", lambda contender, calls: 1.0)
    monkeypatch.setattr(arrays, "peak_mebibytes", lambda contender: 0.0)
    monkeypatch.setattr(workloads, "peak_mebibytes", lambda contender: 1.0)


def shrunk(case):
    """With small inputs, whose sizes are still equal, or halves, where they were."""
    sizes = {size for array in case.inputs for size in array.shape}
    limit = 32 if max(len(array.shape) for array in case.inputs) < 4 else 8

    def small(size):
        if size <= limit:
            return size
        return small(2 * size) // 2 if 2 * size in sizes else limit + size % 8

    def shrink(array):
        bound = array.bound and small(array.bound)
        return replace(array, shape=tuple(map(small, array.shape)), bound=bound)

    return replace(case, inputs=list(map(shrink, case.inputs)))


CASES = [part for suite in bench.SUITES.values() for part in suite if isinstance(part, cases.Case)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.work)
def test_a_case_agrees_with_torch(case, no_timing):
    *counts, race = shrunk(case)(compilers=False, device="cpu")
    assert race.work == case.work
    assert not any(count.missed for count in counts)


@pytest.mark.parametrize("program", programs.PROGRAMS, ids=lambda program: program.work)
def test_a_program_agrees_with_jax(program, no_timing, jax):
    (race,) = shrunk(program)(compilers=True, device="cpu")
    assert list(race.times) == ["oprt", "JAX"]


def shrunk_workload(workload):
    sizes = workload.make.keywords
    if "images" in sizes:
        _, channels, *sides = sizes["images"]
        small = {"images": (2, channels, *[32 if sides[0] == 224 else 6] * len(sides))}
        small |= {"name": "test_resnet"} if "name" in sizes else {}
    elif "shape" in sizes:
        small = {"shape": (8,) * (len(sizes["shape"]) - 1) + (16,), "outputs": 512}
    else:
        small = {"batch": 2, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64}
        small |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        small |= {"length": 16, "vocab_size": 99} if "length" in sizes else {"image_size": 48}
    return replace(workload, make=partial(workload.make, **small))


WORKLOADS = [p for suite in bench.SUITES.values() for p in suite if type(p) is workloads.Workload]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.work)
def test_a_workload_agrees_with_torch(workload, no_timing):
    if "shape" not in workload.make.keywords:
        is_timms = "timm" in workload.work or "images" in workload.make.keywords
        import_model_library("timm" if is_timms else "transformers")
    race, *_ = shrunk_workload(workload)(compilers=False, device="cpu")
    assert list(race.times)[:2] == ["oprt", "eager"]


@pytest.mark.parametrize(
    "part", training_steps.OPTIMIZERS + training_steps.STEPS, ids=lambda part: part.work
)
def test_training_in_oprt_alone_agrees_with_torch(part, no_timing, monkeypatch):
    monkeypatch.setattr(training_steps, "peak_mebibytes", lambda contender: 0.0)
    shared = 4 * part.model.shared_heads // part.model.heads
    small = type(part.model)(1, 32, 64, heads=4, shared_heads=shared, words=99, batch=2, length=16)
    race, *_ = replace(part, model=small)(compilers=False, device="cpu")
    assert race.peer in ("fused", "eager")


@pytest.mark.parametrize("part", conv_training.NORMS[::6], ids=lambda part: part.work)
def test_a_norm_with_mish_agrees_with_torch(part, no_timing):
    (race,) = replace(part, shape=(4, 8, 5, 5))(compilers=False, device="cpu")
    assert list(race.times) == ["oprt", "eager"]


def test_a_wrong_activation_fails_a_training_step():
    import_model_library("timm")
    right = shrunk_workload(conv_training.TRAINING[0])
    wrong = replace(right, make=partial(right.make, act_layer=torch.nn.SiLU))
    eager, other = (each.contender("eager", *each.built("cpu"))() for each in (right, wrong))
    with pytest.raises(AssertionError, match="errs"):
        assert_right(other, right.expected(*right.built("cpu")), eager)


def test_decoding_agrees_with_float32_and_plans_nothing_later(no_timing, transformers):
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 99, "initializer_range": 0.3}
    race, plans = decoding.Decoding(2, 6, sizes)(compilers=False, device="cpu")
    assert (list(race.times), plans.times["oprt"]) == (["oprt", "eager"], 0)


def test_the_convolution_with_psmish_agrees_with_torch(no_timing):
    part = conv_epilogues.ConvPsmish([conv_epilogues.Layer(2, 6, 8, 16, 3, 2)])
    assert [result.bar for result in part(compilers=False, device="cpu")] == [None, 1.1]


def test_a_write_is_planned_once_for_all_positions(no_timing):
    plans, *_ = arrays.traced_write(compilers=False, device="cpu", rows=16)
    assert plans.times["oprt"] == 1


def test_a_failing_case_is_reported_and_the_rest_still_run(no_timing, monkeypatch, capsys):
    x = [cases.f32(8)]
    table = [cases.Case("Wrong", x, ops.exp, torch.sin), cases.Case("Right", x, ops.exp, torch.exp)]
    monkeypatch.setitem(bench.SUITES, "table", table)
    monkeypatch.setattr(cases.Array, "draw", lambda self, device: torch.ones(self.shape))
    results, failed = bench.run_suite("table", compilers=False)
    assert ([result.work for result in results], failed) == (["Right"], ["Wrong"])
    assert "Wrong FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("is_transposed", [False, True])
def test_convolutions_agree_with_torch(is_transposed, no_timing):
    part = convolutions.Convolution("Small", (2, 4, 6, 6), 6, 3, 2, 2, is_transposed=is_transposed)
    assert [result.peer for result in part(compilers=False, device="cpu")] == ["torch"] * 3


@pytest.mark.parametrize("is_capped", [False, True])
def test_the_linear_loss_agrees_with_torch(is_capped, no_timing, monkeypatch):
    monkeypatch.setattr(losses, "peak_mebibytes", lambda contender: 1.0)
    results = losses.LinearLoss(48, 32, 99, is_capped=is_capped)(compilers=False, device="cpu")
    assert [result.peer for result in results] == ["matmuls", "matmuls", "1 GiB and gradients"]
