"""An export of a real model, against onnxruntime."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import oprt
from tests.onnx.support import in_onnxruntime
from tests.support import plan_on_gpu, random, spec


@pytest.fixture(scope="module")
def export():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", etag_timeout=3)
    except OSError as error:
        pytest.skip(f"cannot reach the hub: {error}")


@pytest.fixture
def seeded():
    """The export with the data of its matrices cleared, for machines that cannot fetch 90 MB."""
    if "OPRT_TEST_MODELS" not in os.environ:
        pytest.skip("OPRT_TEST_MODELS names no folder")
    model = onnx.load(Path(os.environ["OPRT_TEST_MODELS"], "minilm_graph.onnx"))
    for seed, tensor in enumerate(model.graph.initializer):
        if not tensor.raw_data:
            matrix = 0.04 * random(*tensor.dims, seed=seed)
            tensor.CopyFrom(numpy_helper.from_array(matrix, tensor.name))
    return model


def sentences(batch, length):
    generator = np.random.default_rng(length)
    lengths = np.linspace(length, 2, batch).reshape(batch, 1)
    return {
        "input_ids": generator.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype("int64"),
        "token_type_ids": generator.integers(0, 2, (batch, length)),
    }


def assert_matches_onnxruntime(source, device):
    model = oprt.onnx.load(source)
    for feeds in (sentences(1, 7), sentences(3, 32)):
        with oprt.options(device=device):
            hidden = model(feeds)["last_hidden_state"]
        expected = in_onnxruntime(source, feeds)["last_hidden_state"]
        np.testing.assert_allclose(hidden, expected, rtol=0, atol=1e-4, strict=True)


def assert_norms_and_gelus_are_whole(steps):
    """Each is in one launch if every launch that has a part of one has all of it."""
    for count, whole, parts in [
        (13, ["ReduceMean", "Sub", "Pow", "ReduceMean", "Sqrt", "Div", "Mul", "Add"], {"Pow"}),
        (6, ["Div", "Erf", "Add", "Mul", "Mul"], {"Erf"}),
    ]:
        launches = [step.ops for step in steps if parts & set(step.ops)]
        assert len(launches) == count
        assert all(each.count(op) >= whole.count(op) for each in launches for op in whole)


def test_the_export_matches_onnxruntime(export):
    assert_matches_onnxruntime(export, "cpu")


@pytest.mark.parametrize("batch", [1, 256])
def test_each_norm_and_gelu_is_planned_into_one_launch(export, batch):
    model = oprt.onnx.load(export)
    plan = plan_on_gpu(
        lambda *inputs: model(dict(zip(model.input_names, inputs, strict=True))),
        *[spec(batch, 128, dtype="int64")] * 3,
    )
    assert_norms_and_gelus_are_whole(plan.steps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_graph_with_seeded_weights_matches_onnxruntime(seeded, device):
    assert_matches_onnxruntime(seeded, device)


@pytest.mark.gpu
def test_each_norm_and_gelu_runs_in_one_launch(seeded):
    assert_norms_and_gelus_are_whole(oprt.explain(oprt.onnx.load(seeded), sentences(8, 128)).steps)
