import re

import pytest

from tests.support import ROOT


def blocks_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert blocks
    return blocks


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/pipelines.md", "docs/onnx.md", "docs/pytorch.md"]
)
def test_the_code_on_a_page_runs(page, device, tmp_path, monkeypatch):
    if page == "docs/pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks_of(page)), page, "exec"), {})


@pytest.mark.parametrize("blocks", [[0, 2], pytest.param([0, 1], marks=pytest.mark.gpu)])
def test_the_plugin_walk_runs(blocks):
    pytest.importorskip("cuda.core")
    code = blocks_of("docs/plugins.md")
    scope = {}
    exec("\n".join(code[at] for at in blocks), scope)
    assert "simple" in scope["oprt"].list_backends()
