import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]


@pytest.fixture(autouse=True)
def forget_compiled_code(torch):
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def convolve_in_full_precision(torch, monkeypatch):
    """By default either side may use TF32, where the other does not."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
