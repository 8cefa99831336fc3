"""LeNet learns, and the example's ResNet gives timm's logits."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import oprt
from tests.support import ROOT, import_model_library, run_python

datasets = pytest.importorskip("sklearn.datasets")
PAGODA = Path(datasets.__file__).parent / "images/china.jpg"


def test_lenet_reaches_97_percent(device):
    output = run_python((ROOT / "examples/lenet.py").read_text(), OPRT_DEVICE=device)
    assert float(re.search(rf"accuracy on {device}.*: ([\d.]+)%", output)[1]) >= 97


@pytest.fixture(scope="module")
def example():
    for name in ("huggingface_hub", "PIL", "safetensors"):
        pytest.importorskip(name)
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/resnet.py")))


@pytest.fixture(scope="module")
def trained(example):
    try:
        return example.load_file(example.path_in(example.MODEL, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")


@pytest.mark.parametrize("weights", ["seeded", "trained"])
def test_resnet_gives_timms_logits(example, weights, request, device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = import_model_library("timm").create_model("resnet18", zero_init_last=False)
    settings = model.pretrained_cfg
    images = example.prepared(PAGODA, settings)[None]
    if weights == "trained":
        stored = request.getfixturevalue("trained")
        model.load_state_dict({name: torch.tensor(array) for name, array in stored.items()})
    else:
        model(torch.randn(4, 3, 64, 64))  # Moves the running statistics.
    logits = example.resnet({k: x.numpy() for k, x in model.state_dict().items()}, "float32")
    expected = model.eval().double()(torch.tensor(images).double()).detach()
    result = logits(oprt.asarray(images, device=device))
    np.testing.assert_allclose(result.numpy(), expected, rtol=0, atol=1e-4)


def test_resnet_names_a_pagoda(example, trained, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["resnet.py", str(PAGODA)])
    example.main()
    assert re.search(r"\d% (palace|stupa|monastery)", capsys.readouterr().out)
    monkeypatch.setattr(sys, "argv", ["resnet.py", __file__])
    with pytest.raises(SystemExit):
        example.main()
    assert "cannot identify image file" in capsys.readouterr().err
