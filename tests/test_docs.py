import re
from importlib.util import find_spec

import pytest

import oprt
from oprt.planner.explanation import Explanation
from tests.support import ROOT, plan_on_gpu, spec


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    blocks = re.findall(r"```python\n(.*?)```", text_of(page), re.S)
    assert blocks
    return [each for each in blocks if "import torch" not in each or find_spec("torch")]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/numpy.md",
        "docs/pipelines.md",
        "docs/random.md",
        "docs/attention.md",
        "docs/training.md",
        "docs/decoding.md",
        "docs/convolutions.md",
        "docs/porting.md",
        "docs/onnx.md",
        "docs/pytorch.md",
    ],
)
def test_the_code_on_a_page_runs(page, device, tmp_path, monkeypatch):
    if page == "docs/pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks_of(page)), page, "exec"), {})


def test_the_readme_shows_its_own_plan():
    exec("\n".join(blocks_of("README.md")), scope := {})
    plan = plan_on_gpu(scope["block"], *[spec(*scope["x"].shape, dtype="bfloat16")] * 2)
    assert f"```\n{Explanation.of(plan, 'cuda:0')}\n```" in text_of("README.md")


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_plugin_walk_runs(has_gpu):
    pytest.importorskip("cuda.core")
    first, on_gpu, *rest = blocks_of("docs/plugins.md")
    exec("\n".join([first, on_gpu * has_gpu, *rest]), scope := {})
    assert scope["scan"].compile("bfloat16")[2] == "int"
    for op, backend in [("Softmax", "rows"), ("RunningSum", "simple")][: 1 + has_gpu]:
        report = oprt.testing.check(op, backend=backend, dtypes=["float16", "bfloat16", "float32"])
        assert report, report
