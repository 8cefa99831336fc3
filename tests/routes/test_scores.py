"""Score formulas and masks with no array on cuDNN: their numbers, and why some are declined."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import oprt  # noqa: E402
from oprt import ops  # noqa: E402
from oprt.backends.cudnn import chunks, sequences  # noqa: E402
from tests.routes.attention import Case, swept  # noqa: E402
from tests.routes.scores import SCORES  # noqa: E402
from tests.support import AMPERE, HOPPER, plan_on_gpu, spec  # noqa: E402
from tools.benchmarks import attention_variants as variants  # noqa: E402
from tools.benchmarks.checking import assert_right  # noqa: E402

DENSE = Case(2, 4, 2, 200, 200, 64, 64, causal=True, deterministic=False)
CACHED = DENSE._replace(batch=4, queries=70, keys=300, lengths=(300, 0, 131, 40))
PACKED = DENSE._replace(starts=((0, 50, 50, 51, 180), (0, 0, 129, 200, 200)))
CASES = {
    "a window": DENSE._replace(window=20, deterministic=True),
    "lengths": CACHED,
    "lengths, not causal": CACHED._replace(causal=False, heads_inside=True, deterministic=True),
    "lengths, a window and ALiBi": CACHED._replace(window=20, score="alibi", deterministic=True),
    "lengths, and a score that needs them": CACHED._replace(score="waves"),
    "lengths, and an array for each item": CACHED._replace(score="by_item"),
    "lengths and dropout": CACHED._replace(dropout=True),
    "documents": PACKED,
    "documents, not causal": PACKED._replace(causal=False, heads_inside=True, dtype="float16"),
    "documents, a window and a cap": PACKED._replace(window=20, score="soft_cap"),
    "documents and dropout": PACKED._replace(dropout=True, deterministic=True),
    "a cap and dropout": DENSE._replace(score="soft_cap", dropout=True),
    "a slope that is NaN where masked": DENSE._replace(score="undefined_ahead"),
    "large scores past the last key": DENSE._replace(score="raised", causal=False),
    "a test that looks like a mask": DENSE._replace(score="branches", causal=False, keys=391),
    "a score that starts from an integer": DENSE._replace(score="waves", causal=False),
    "a table of distances": DENSE._replace(score="distances", causal=False, queries=77),
    "an array for each item": DENSE._replace(score="by_item", deterministic=True),
    "an array along the keys": DENSE._replace(score="by_key"),
    "an array along the queries": DENSE._replace(score="by_query", causal=False),
    "integers along both": DENSE._replace(score="documents"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_both_passes_run_on_cudnn(name):
    routes, faults = swept(CASES[name])
    assert (set(routes), faults) == ({"sdpa", "sdpa_backward"}, [])


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "heads_at_once"), [(PACKED, 3), (CACHED, 6)], ids=str)
def test_ragged_arrays_in_chunks(case, heads_at_once, monkeypatch):
    monkeypatch.setattr(chunks, "SCORES_LIMIT_BYTES", heads_at_once * 2 * 256**2)
    routes, faults = swept(case._replace(score="alibi", deterministic=True))
    assert (routes, faults) == (["sdpa", "sdpa_backward"], [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("score", "lengths", "routes"),
    [("soft_cap", None, ["sdpa"]), ("waves", None, []), ("by_item", (300, 77), ["sdpa"])],
)
def test_one_query_whose_heads_share_a_tile(score, lengths, routes):
    case = Case(2, 16, 1, 1, 300, 64, 64, causal=bool(lengths), score=score, lengths=lengths)
    assert swept(case) == (routes, [])


@pytest.mark.gpu
def test_a_new_float_builds_no_graph():
    from oprt.backends.cudnn.graph import built_graph

    q = torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.float16)
    built_graph.cache_clear()
    misses = []
    for cap in (2.0, 3.0):
        y = ops.attention(q, q, q, score=lambda s, *_: cap * ops.tanh(s / cap))  # noqa: B023
        expected = (cap * (q.float() @ q.float().mT / 8 / cap).tanh()).softmax(-1) @ q.float()
        torch.testing.assert_close(y.float(), expected, atol=3e-3, rtol=3e-3)
        misses.append(built_graph.cache_info().misses)
    assert misses == [1, 1]


def test_the_sweep_passes_on_the_cpu():
    small = Case(2, 2, 1, 9, 9, 8, 8, causal=True, dropout=True)
    assert swept(small._replace(score="alibi", window=3, lengths=(9, 4)), "cpu") == ([], [])
    assert swept(small._replace(score="waves", starts=((0, 4), (2, 9))), "cpu") == ([], [])


def steps_for(info=HOPPER, length=256, width=64, **options):
    def loss(q, k, v):
        return ops.attention(q, k, v, **options).sum()

    specs = [spec(2, 4, length, width, dtype="bfloat16")] * 3
    return plan_on_gpu(oprt.grad(loss, (0, 1, 2)), *specs, info=info).steps


def table(*shape, integers=False):
    numbers = np.random.default_rng(0).random(shape, np.float32) + 0.5
    return (3 * numbers).astype(np.int32) if integers else numbers


def interpreted(kernel, arrays, s, gradient):
    """What the kernel's program gives, if each of cuDNN's nodes does as its name says."""
    program, values = kernel._scoring.program, []
    on_host = [each.name for each in kernel._operands if each.is_on_host]
    given = arrays | {name: x.evaluate(()) for name, x in zip(on_host, kernel.scalars, strict=True)}
    names = {"max": "maximum", "cmp_neq": "ne", "identity": "clone"}
    for mode, operands, is_integer, source in program.steps:
        dtype = torch.int32 if is_integer else torch.float32
        inputs = [values[at].to(dtype) for at in operands]
        assert not operands or program.steps[operands[0]].mode != "operand"  # cuDNN refuses that.
        if mode == "gen_index":
            value = torch.from_numpy(np.indices(s.shape)[source])
        elif mode == "binary_select":
            value = torch.where(inputs[2] != 0, *inputs[:2])
        elif inputs:
            value = getattr(torch, names.get(mode, mode).removeprefix("cmp_"))(*inputs)
        else:
            value = torch.as_tensor(given[source] if source else {"score": s}.get(mode, gradient))
        values.append(value.to(dtype))
    return [values[at] for at in program.results]


@pytest.mark.parametrize("name", ["soft_cap", "blocks", "waves", "branches", "undefined_ahead"])
def test_a_formula_and_its_derivative_in_cudnns_nodes(name):
    *_, kernel = (
        step.kernel for step in steps_for(score=SCORES[name](ops, table)) if step.backend == "cudnn"
    )
    s = torch.randn(1, 1, 256, 256, generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = SCORES[name](torch, table)(s, *map(torch.from_numpy, np.indices(s.shape)))
    gradient = torch.rand(s.shape).where(expected.isfinite(), 0)
    slope = torch.autograd.grad(expected, s, gradient)[0].nan_to_num(0)
    results = interpreted(kernel, {}, s.detach(), gradient)
    torch.testing.assert_close(results, [expected, slope], equal_nan=True, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", SCORES)
def test_cudnn_is_given_both_passes_of_each_formula(name):
    steps = steps_for(score=SCORES[name](ops, table), causal=True)
    passes = ["sdpa"] * (1 + (name in ("distances", "by_key", "by_query"))) + ["sdpa_backward"]
    assert [step.kernel.source for step in steps if step.backend == "cudnn"] == [
        f"cuDNN graph, {each}, with score_mod" for each in passes
    ]


BY_POSITION, WIDE = table(256), np.arange(256)
DROPOUT = {"dropout": 0.1, "key": np.array([1, 2])}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"score": lambda s, *_: ops.atan(s)}, "no node for the score formula's Atan"),
        ({"score": lambda s, b, h, i, j: s + ops.floor(i / 3)}, "would approximate"),
        ({"score": lambda s, b, h, i, j: s + i // (j + 1)}, "by a positive constant"),
        ({"score": lambda s, b, h, i, j: s + BY_POSITION[i], **DROPOUT}, "can lose a row"),
        ({"score": lambda s, b, h, i, j: s + (WIDE[j] - i)}, "not int64"),
        ({"score": lambda s, b, h, i, j: s * BY_POSITION[j], "starts": [9]}, "along the heads"),
        ({"starts": [9], "lengths": [3, 4]}, "no lengths and no mask"),
        ({"starts": [9], "width": 40}, "multiples of 16"),
        ({"lengths": [3, 4], "info": AMPERE}, "only on Hopper"),
    ],
)
def test_explain_says_why_cudnn_declines(options, reason):
    assert any(reason in step.declined.get("cudnn", "") for step in steps_for(**options))


def test_a_finite_stand_in_for_minus_infinity_is_declined_by_the_gradient():
    def kernels(hidden):
        steps = steps_for(score=lambda s, b, h, i, j: ops.where(i > j, s, hidden))
        return [step.kernel for step in steps if step.backend == "cudnn"]

    def check(kernel):
        kernel.check([each.evaluate(()) for each in kernel.scalars])

    *sound, unsound = *kernels(-math.inf), *kernels(-1e9)
    list(map(check, sound))
    with pytest.raises(oprt.Unsupported, match="Mask with -inf"):
        check(unsound)


@pytest.mark.parametrize(
    ("name", "is_guarded"), [("soft_cap", False), ("undefined_ahead", True), ("by_item", True)]
)
def test_only_a_slope_that_may_be_nan_is_guarded(name, is_guarded):
    steps = steps_for(score=SCORES[name](ops, table), causal=True)
    *_, program = (step.kernel._scoring.program for step in steps if step.backend == "cudnn")
    assert (program.steps[-1].mode == "binary_select") == is_guarded


def test_documents_are_not_padded_to_the_whole_length():
    *_, backward = (s.kernel for s in steps_for(starts=[9, 50, 99]) if s.backend == "cudnn")
    assert backward._sequences.total_rows == 2 * 256


def test_the_kernels_around_ragged_arrays_compile():
    from oprt.cuda.compiler import compile_cubin

    assert compile_cubin(sequences.SOURCE, (9, 0), sequences.HEADERS).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", [each.name for each in variants.VARIANTS])
def test_each_benchmark_gives_what_its_reference_does(name):
    inputs = list(torch.randn(4, 2, 2, 16, 8))
    how = variants.variant(name, inputs[0].shape, "cpu")
    assert_right(variants.ours(how, inputs)(), variants.written_out(how, inputs))
