"""The example language model, against transformers."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import scipy.stats

import oprt
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime import caches, cuda_graphs
from oprt.settings import Options
from tests.support import HOPPER, ROOT, import_model_library

tokenizers = pytest.importorskip("tokenizers")
gpt = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/gpt.py")))
SIZES = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 40, "vocab_size": 257}
PROMPTS = [[5, 200, 31], [77, 0, 256]]
TEXT = "Le cœur a ses raisons que la raison ne connaît point. " * 40


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """transformers' model, and the folder that it is saved in."""
    transformers, torch = import_model_library("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.GPT2Config(**SIZES, bos_token_id=None, eos_token_id=None)
    model, folder = transformers.GPT2LMHeadModel(config).eval(), tmp_path_factory.mktemp("gpt")
    for parameter in model.parameters():  # Large, or it would repeat one token whatever came first.
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], SIZES["vocab_size"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, str(folder)


@pytest.fixture(scope="module")
def distilgpt2():
    """Its folder in OPRT_TEST_MODELS, or else its name on the hub."""
    if (models := os.environ.get("OPRT_TEST_MODELS")) and Path(models, "distilgpt2").is_dir():
        return str(Path(models, "distilgpt2"))
    try:
        gpt.hf_hub_download(gpt.MODEL, "config.json", etag_timeout=3)
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")
    return gpt.MODEL


def greedy(model, prompts, count):
    """With no cache."""
    torch = pytest.importorskip("torch")
    tokens = torch.tensor(prompts)
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[:, -count:].numpy()


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpt.py", *map(str, arguments)])
    gpt.main()


def test_greedy_tokens_equal_transformers(seeded, device):
    theirs, folder = seeded
    expected = greedy(theirs, PROMPTS, 37)  # To the end of the context.
    assert len(np.unique(expected)) > 10
    ours = gpt.load(folder, "float32")[1]
    np.testing.assert_array_equal(gpt.generate(ours, PROMPTS, 37, top_k=1), expected)
    np.testing.assert_array_equal(gpt.generate(ours, PROMPTS, 37, temperature=0), expected)


def test_distilgpt2s_greedy_tokens_equal_transformers(distilgpt2, transformers, device):
    tokenizer, ours = gpt.load(distilgpt2, "float32")
    prompts = [tokenizer.encode("The capital of France is").ids]
    theirs = transformers.GPT2LMHeadModel.from_pretrained(distilgpt2)
    np.testing.assert_array_equal(
        gpt.generate(ours, prompts, 16, top_k=1), greedy(theirs, prompts, 16)
    )


@pytest.mark.parametrize("top_k", [None, 4])
def test_samples_follow_the_models_probabilities(top_k, seeded, device, torch):
    theirs, folder = seeded
    logits = theirs(torch.tensor([[5]])).logits[0, -1].detach().double().numpy() / 0.7
    order = np.argsort(-logits)[:top_k]
    ours, prompts = gpt.load(folder, "float32")[1], np.full((2000, 1), 5)
    tokens = gpt.generate(ours, prompts, 1, 0.7, top_k)
    assert np.isin(tokens, order).all()
    expected, counts = 2000 * scipy.special.softmax(logits[order])[:3], (tokens == order[:3]).sum(0)
    with_the_rest = [[*each, 2000 - each.sum()] for each in (counts, expected)]
    assert scipy.stats.chisquare(*with_the_rest).pvalue > 1e-3
    np.testing.assert_array_equal(gpt.generate(ours, prompts, 1, 0.7, top_k), tokens)
    assert (gpt.generate(ours, prompts, 1, 0.7, top_k, seed=1) != tokens).any()


def test_each_step_draws_anew(device):
    """An untrained model finds all tokens about as likely."""
    (tokens,) = gpt.generate(gpt.untrained(SIZES, "float32"), [[0]], 30)
    assert len(set(tokens)) > 20


@pytest.mark.parametrize("top_k", [1, 8, None])
@pytest.mark.parametrize("batch", [1, 16])
def test_hopper_would_replay_a_whole_step_of_8_launches_a_layer(batch, top_k, monkeypatch):
    def plan(layers):
        with oprt.options(device="cpu"), monkeypatch.context() as patch:
            model = gpt.untrained(SIZES | {"n_layer": layers, "n_embd": 256}, "bfloat16")
            calls = []
            patch.setitem(gpt.generate.__globals__, "advance", lambda *given: calls.append(given))
            gpt.generate(model, [[1]] * batch, 30, top_k=top_k)
        program, operands = gpt.advance._bind((calls[-1], {}))
        traced = program.trace(specs := [x._spec for x in operands])
        layouts = [each.layout for each in specs]
        return Plan(traced.graph, layouts, traced.layouts, Target(HOPPER), None, traced.in_place)

    fewer, more = plan(1), plan(2)
    assert len(more.steps) - len(fewer.steps) <= 8
    assert cuda_graphs.suits(more, Options())
    assert not any(scalar.varies for step in more.steps for scalar in step.kernel.scalars)
    assert not more.results  # So that no address changes.
    assert more.arena_bytes < 2 * (2 * batch * 31 * 256) + 1024  # One cache, which it never copies.


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "top_k"), [("float32", 1), ("bfloat16", 8)])
def test_later_steps_are_one_graph_and_plan_nothing(dtype, top_k, monkeypatch):
    from oprt.cuda.graphs import Graph

    model = gpt.untrained(SIZES | {"n_embd": 256}, dtype)
    with oprt.options(replay=False):
        expected = gpt.generate(model, PROMPTS, 30, top_k=top_k)
    events, launch, run_steps, plans = [], Graph.launch, Plan.run, set(caches.plans)
    monkeypatch.setattr(Graph, "launch", lambda *xs: events.append("graph") or launch(*xs))
    monkeypatch.setattr(Plan, "run", lambda *xs: events.append("steps") or run_steps(*xs))
    np.testing.assert_array_equal(gpt.generate(model, PROMPTS, 30, top_k=top_k), expected)
    assert events[events.index("graph") :] == ["graph"] * 28
    assert set(caches.plans) == plans


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_learns_a_repeated_text(dtype, device):
    model, cycle = (
        gpt.untrained(SIZES | {"n_layer": 1, "n_embd": 128}, dtype),
        [3, 141, 59, 26, 5, 35],
    )
    losses = [float(loss) for loss in gpt.train(model, cycle * 2, 50, batch=2)]
    assert losses[0] == pytest.approx(np.log(257), 0.1)
    assert losses[-1] < 1.5
    assert gpt.generate(model, [cycle], 6, top_k=1).tolist() == [cycle]


def test_a_trained_model_is_saved_for_transformers_too(transformers, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(gpt.SMALL, "n_layer", 1)
    monkeypatch.setitem(gpt.SMALL, "n_positions", 16)
    (file := tmp_path / "text").write_text(TEXT, "utf-8")
    run(monkeypatch, "train", file, "--steps", 3, "--save", folder := tmp_path / "model")
    assert "loss" in capsys.readouterr().out
    run(monkeypatch, "generate", "Le cœur", "--model", folder, "--count", 4, "--temperature", 0)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder)
    (expected,) = greedy(theirs, [tokenizer.encode("Le cœur").ids], 4)
    assert capsys.readouterr().out == f"Le cœur{tokenizer.decode(expected)}\n"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"\xef\xbb\xbf word", "too short"),
        (b"caf\xe9 noir", "not UTF-8"),
    ],
)
def test_a_bad_text_is_refused(contents, message, tmp_path, monkeypatch):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        run(monkeypatch, "train", tmp_path / "text", "--save", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["", "--count", 1], "has 0 tokens"),
        (["x" * 38, "--count", 3], "has 38 tokens.* 3 new ones .* context of 40"),
        (["x", "--count", 0], "must be positive"),
        (["x", "--count", 1, "--top-k", 0], "must be positive"),
        (["x", "--count", 1, "--temperature", "nan"], "not negative"),
    ],
)
def test_a_bad_request_is_refused(arguments, message, seeded, monkeypatch):
    with pytest.raises(SystemExit, match=message):
        run(monkeypatch, "generate", *arguments, "--model", seeded[1])


def test_no_steps_are_refused(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="--steps must be at least 1"):
        run(monkeypatch, "train", tmp_path / "text", "--steps", 0)


def test_a_bad_folder_is_refused(seeded, tmp_path, monkeypatch):
    folder = shutil.copytree(seeded[1], tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SystemExit, match=r"No such file.*tokenizer\.json"):
        run(monkeypatch, "generate", "x", "--model", folder)
    (folder / "tokenizer.json").write_text("x")
    with pytest.raises(SystemExit, match="Tokenizer"):
        run(monkeypatch, "generate", "x", "--model", folder)
    (folder / "config.json").write_text("{}")
    with pytest.raises(SystemExit, match="lacks n_embd, n_head"):
        run(monkeypatch, "generate", "x", "--model", folder)
    (folder / "config.json").write_text(json.dumps(SIZES | {"activation_function": "relu"}))
    with pytest.raises(SystemExit, match="activation_function=relu, but this code needs gelu_new"):
        run(monkeypatch, "generate", "x", "--model", folder)
    with pytest.raises(SystemExit, match="is no folder"):
        run(monkeypatch, "generate", "x", "--model", tmp_path / "missing")
