"""A short sweep of the libraries' routes, and each fault that a long one has found."""

import pytest

pytest.importorskip("torch")

import oprt
from oprt import ops
from oprt.backends.cudnn import chunks
from oprt.backends.cudnn.attention_limits import require_version
from tests.routes import attention, matmul
from tests.support import AMPERE, HOPPER, plan_on_gpu, spec

gpu = pytest.mark.gpu

MATMUL_FAULTS = [
    matmul.Case("RELU_BIAS", 2, 2, 2, transposed="b"),
    matmul.Case("RELU_BIAS", 256, 100, 256, transposed="b"),
    matmul.Case("RELU_BIAS", 256, 100, 256, "bfloat16", transposed="b"),
    matmul.Case("RELU_BIAS", 2048, 128, 2048, transposed="b", shifted="bias", batch=(3,)),
    matmul.Case("RELU", 7, 64, 3, transposed="a"),
    matmul.Case("BGRADB", 72, 2048, 1, transposed="a"),
    matmul.Case("BGRADA", 1, 2048, 72, transposed="a"),
    matmul.Case("DGELU", 64, 100, 16, "bfloat16", transposed="a"),
    matmul.Case("DGELU", 33, 33, 72, "float32", transposed="a"),
]
ATTENTION_FAULTS = [
    attention.Case(1, 2, 2, 256, 256, 160, 128),
    attention.Case(2, 4, 2, 64, 2, 136, 72, "float16", "bool row"),
    attention.Case(1, 2, 2, 1, 128, 64, 64, mask="bool"),
    attention.Case(3, 3, 3, 65, 1, 32, 32, "float16", "bool row"),
    attention.Case(2, 4, 1, 256, 1, 8, 40, mask="float32", causal=True),
    attention.Case(3, 4, 2, 256, 64, 72, 72, "float16", deterministic=False),
    attention.Case(1, 2, 2, 130, 128, 64, 64, mask="additive row", causal=True),
    attention.Case(2, 2, 2, 17, 200, 32, 32, "float16", "float32"),
]


@gpu
@pytest.mark.parametrize("case", MATMUL_FAULTS, ids=str)
def test_a_matmul_that_cublaslt_gets_wrong(case):
    assert matmul.swept(case)[1] == []


@gpu
@pytest.mark.parametrize("case", ATTENTION_FAULTS, ids=str)
def test_attention_that_cudnn_gets_wrong(case):
    assert attention.swept(case)[1] == []


@gpu
@pytest.mark.parametrize("first", range(0, 320, 80))
def test_matmuls(first):
    outcomes = {case: matmul.swept(case) for case in map(matmul.drawn, range(first, first + 80))}
    assert {case: faults for case, (_, faults) in outcomes.items() if faults} == {}
    assert len({route for routes, _ in outcomes.values() for route in routes}) >= 6


@gpu
@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    assert attention.swept(attention.drawn(seed))[1] == []


@gpu
@pytest.mark.parametrize(
    ("case", "heads_at_once"),
    [
        (attention.Case(5, 2, 2, 65, 63, 32, 32, mask="additive"), 4),
        (attention.Case(2, 6, 3, 17, 127, 64, 64, "float16", "bool row", True), 5),
        (attention.Case(2, 4, 1, 65, 7, 40, 40, mask="bool", heads_inside=True), 1),
    ],
    ids=str,
)
def test_attention_in_chunks(case, heads_at_once, monkeypatch):
    monkeypatch.setattr(chunks, "SCORES_LIMIT_BYTES", heads_at_once * 2 * 128**2)
    assert attention.swept(case) == (["sdpa", "sdpa_backward"], [])


def test_the_sweeps_pass_on_the_cpu_and_see_a_lost_nan(monkeypatch):
    relu = matmul.Case("RELU_BIAS", 7, 16, 3)
    assert matmul.swept(relu, "cpu") == ([], [])
    case = attention.Case(1, 4, 2, 3, 7, 8, 8, mask="additive", causal=True)
    assert attention.swept(case, "cpu") == ([], [])
    lossy = matmul.program(lambda z: ops.where(z > 0, z, 0), None, None)
    monkeypatch.setattr(matmul, "OURS", lossy)
    assert "NaN in a: result 0: lost a NaN" in matmul.swept(relu, "cpu")[1]


def reasons(backend, function, *shapes, dtype="bfloat16", info=HOPPER):
    steps = plan_on_gpu(function, *(spec(*shape, dtype=dtype) for shape in shapes), info=info).steps
    return " ".join(step.declined.get(backend, "") for step in steps)


@pytest.mark.parametrize(
    ("queries", "keys", "widths", "info", "reason"),
    [
        (256, 256, (160, 128), HOPPER, "unequal widths above 128"),
        (1, 128, (64, 64), HOPPER, "with one query"),
        (64, 1, (64, 64), HOPPER, "with one key"),
        (64, 192, (64, 64), HOPPER, "this many keys"),
        (64, 128, (256, 256), AMPERE, "up to 128 wide"),
    ],
)
def test_explain_says_why_cudnn_has_no_gradient(queries, keys, widths, info, reason):
    shapes = (2, queries, widths[0]), (2, keys, widths[0]), (2, keys, widths[1]), (queries, keys)
    gradient = oprt.grad(lambda q, k, v, mask: ops.attention(q, k, v, mask > 0).sum())
    assert reason in reasons("cudnn", gradient, *shapes, info=info)


def test_an_old_cudnn_has_no_gradient_for_some_lengths():
    shapes = {"dy": (1, 1, 128, 64), "k": (1, 1, 200, 64)}
    with pytest.raises(oprt.Unsupported, match=r"before 9\.15\.1"):
        require_version(91002, shapes)
    require_version(91501, shapes)
    require_version(91002, shapes | {"k": (1, 1, 256, 64)})


def test_explain_says_why_cublaslt_has_no_epilogue():
    def stepped(a, b):
        return ops.floor(matmul.our_gelu(a @ b))

    def reason(function, m, n):
        return reasons("cublaslt", function, (m, 64), (64, n), (n,), (m, n), info=AMPERE)

    assert "one row or column" in reason(matmul.OURS["BGRADB"], 72, 1)
    assert "NaN at inputs past" in reason(matmul.OURS["DGELU"], 64, 64)
    steps = plan_on_gpu(stepped, spec(64, 64), spec(64, 64), info=AMPERE).steps
    assert steps[0].kernel.source.endswith("DEFAULT")


@gpu
def test_a_sound_relu_stays_in_cublaslt_and_another_says_why_not():
    def step(k):
        x = oprt.zeros((256, k), "float16")
        return oprt.explain(lambda x, w, b: ops.relu(ops.linear(x, w, b)), x, x, x[:, 0] + 0).steps

    assert [each.source.split()[-1] for each in step(128)] == ["RELU_BIAS"]
    assert "turns NaN into 0" in step(100)[-1].declined["cublaslt"]
