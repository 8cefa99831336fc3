"""Stock models, through torch.compile and from ONNX."""

import copy
from dataclasses import replace
from unittest import mock

import pytest

from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime.signature import Signature, trace_of
from tests.patterns.support import assert_near, form_of
from tests.support import HOPPER, import_model_library

torch = pytest.importorskip("torch")

from tests.torch_backend.support import compiled  # noqa: E402
from tools.benchmarks import exports  # noqa: E402

B, L = 2, 24
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


@pytest.fixture
def cudnn_nodes(monkeypatch):
    """Gains the nodes that cuDNN would run on a GPU, for each call that is planned."""
    found, prepare = [], Signature.prepare

    def spy(signature, vetoes):
        traced = trace_of(signature.program, signature.types)
        layouts = [
            each.layout for each in (*(x._spec for x in traced.constants), *signature.inputs)
        ]
        plan = Plan(traced.graph, layouts, None, Target(HOPPER), None, None, traced.constants)
        found.extend(n for step in plan.steps if step.backend == "cudnn" for n in step.nodes)
        return prepare(signature, vetoes)

    monkeypatch.setattr(Signature, "prepare", spy)
    torch.compiler.reset()
    return found


def llama(**config):
    transformers = import_model_library("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, initializer_range=0.1, **config)
    return exports.HiddenStates(transformers.LlamaModel(config)).half()


def inputs(pads):
    return [torch.randint(50, (B, L)), (torch.arange(L) < torch.tensor([[L], [9]])).long()][
        : 1 + pads
    ]


@pytest.mark.parametrize(
    ("spelling", "pads", "form"),
    [
        ("sdpa", False, (True, None, 2)),
        ("sdpa", True, (True, (B, 1, 1, L), 2)),
        ("eager", False, (True, None, 2)),
    ],
)
def test_llama_under_torch_compile(spelling, pads, form, cudnn_nodes):
    ours, given, dy = (
        llama(attn_implementation=spelling),
        inputs(pads),
        torch.randn(B, L, 64).half(),
    )
    exact = copy.deepcopy(ours).double()
    results = compiled(ours)(*given), exact(*given)
    for y in results:
        y.backward(dy.to(y.dtype))
    assert [node.op.name for node in cudnn_nodes] == ["SDPA", "SDPABackward"]
    assert form_of(cudnn_nodes[0]) == form
    assert_near(results[0].detach(), results[1])
    for a, b in zip(ours.parameters(), exact.parameters(), strict=True):
        assert_near(a.grad, b.grad)


GEMMA = {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 0.5}
SMALL = {"vocab_size": 50, "use_cache": False}


@pytest.mark.parametrize(
    ("name", "config", "pads", "window", "formula", "bias"),
    [
        ("Gemma2", SIZES | GEMMA | {"attn_implementation": "eager"}, False, 8, "Tanh, Mul", None),
        ("Mistral", SIZES | {"sliding_window": 8}, True, 8, None, (B, 1, 1, L)),
        ("Bloom", SMALL | {"hidden_size": 64, "n_layer": 1, "n_head": 4}, False, None, "Add", None),
        (
            "Mpt",
            SMALL | {"d_model": 64, "n_layers": 1, "n_heads": 4},
            True,
            None,
            "Add",
            (B, 1, 1, L),
        ),
    ],
)
def test_scores_and_windows_of_stock_models(name, config, pads, window, formula, bias, cudnn_nodes):
    transformers = import_model_library("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**config, initializer_range=0.1)
    ours = exports.HiddenStates(getattr(transformers, f"{name}Model")(config)).half()
    given = inputs(pads)
    with torch.no_grad():
        assert_near(compiled(ours)(*given), copy.deepcopy(ours).double()(*given))
    (node,) = cudnn_nodes
    assert form_of(node)[:2] == (True, bias)
    assert node.attributes["window"] == window
    assert str(node.attributes["score"]) == (f"<formula of {formula}>" if formula else "None")


def test_both_passes_drop_the_same_weights_with_or_without_gradients(cudnn_nodes):
    @compiled
    def attend(q, k, v):
        return torch.nn.functional.dropout((q @ k.mT / 4).softmax(-1), 0.5) @ v

    q, k = torch.randn(2, B, 16, 16).half()
    v, dy = torch.eye(16).repeat(B, 1, 1).half().requires_grad_(), torch.randn(B, 16, 16).half()
    torch.manual_seed(0)
    weights = attend(q, k, v)
    weights.backward(dy)
    torch.manual_seed(0)
    with torch.no_grad():
        assert torch.equal(attend(q, k, v) == 0, weights == 0)
    assert [node.op.name for node in cudnn_nodes] == ["SDPA", "SDPABackward", "SDPA"]
    assert 0.35 < (weights == 0).float().mean() < 0.65
    assert_near(weights.detach(), (q.double() @ k.double().mT / 4).softmax(-1) * 2 * (weights != 0))
    assert_near(v.grad, weights.double().mT @ dy.double())


def test_both_onnx_exports_of_llama_are_right_and_alike(cudnn_nodes):
    """Through the benchmark, which checks them against torch."""
    pytest.importorskip("onnxscript")
    import_model_library("transformers")
    small = replace(exports.EXPORTS[-1], config=SIZES, batch=B, length=L)
    with mock.patch("tools.benchmarks.timing._race", lambda each, **_: dict.fromkeys(each, 1.0)):
        list(small(compilers=False, device="cpu"))
    assert list(map(form_of, cudnn_nodes)) == [(True, (B, 1, 1, L), 2)] * 2
