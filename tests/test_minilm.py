"""The example model, on its real weights."""

import runpy

import numpy as np
import pytest

from tests.support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/minilm.py"))
SENTENCES = ["A cat sleeps on the mat.", "The kitten is napping.", "Shares fell sharply, " * 6]


@pytest.fixture(scope="module")
def exported():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")


def test_hidden_states_match_onnxruntime(exported, device):
    session = pytest.importorskip("onnxruntime").InferenceSession(exported)
    tokenize, hidden_states = EXAMPLE["load"](EXAMPLE["MODEL"], "float32")
    ids, mask = tokenize(SENTENCES)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    states = hidden_states(ids, mask)
    np.testing.assert_allclose(states, session.run(None, feeds)[0], 0, 1e-4)
    cat, kitten, shares = EXAMPLE["pooled"](states, mask)
    assert cat @ cat == pytest.approx(1)
    assert cat @ kitten > 0.4 > cat @ shares
