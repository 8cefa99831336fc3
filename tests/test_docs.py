"""The examples on the pages run and print what is shown, and what the pages point to exists."""

import re
from importlib.util import find_spec

import pytest

import oprt
from oprt.planner.explanation import Explanation
from tests.support import ROOT, plan_on_gpu, spec

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# Parts of these need a GPU. tests/plugins/test_whole_backend.py runs the second.
PLUGINS, CONTRACT = "docs/plugins.md", "docs/contract.md"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples_of(page):
    """Each block of code, with the output that is shown right after it, or else ""."""
    found = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text_of(page), re.S)
    return [each for each in found if "import torch" not in each[0] or find_spec("torch")]


def blocks_of(page):
    return [code for code, _ in examples_of(page)]


RUNNABLE = [page for page in PAGES if blocks_of(page) and page not in (PLUGINS, CONTRACT)]


@pytest.fixture
def run(page, tmp_path, monkeypatch):
    """Runs a block of the page, with the names that those before it have defined."""
    if page == "docs/pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    scope = {}
    return lambda code: exec(compile(code, page, "exec"), scope)


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_code_on_a_page_runs(page, run, device):
    for code in blocks_of(page):
        run(code)


def explain_on_hopper(function, *arrays):
    specs = [spec(*array.shape, dtype=array.dtype.name) for array in arrays]
    return Explanation.of(plan_on_gpu(function, *specs), "cuda:0")


@pytest.mark.parametrize("page", [p for p in RUNNABLE if any(dict(examples_of(p)).values())])
def test_a_page_shows_what_its_code_prints(page, run, monkeypatch, capsys):
    for code, shown in examples_of(page):
        with monkeypatch.context() as patch, oprt.options(device="cpu"):
            if "on cuda:0" in shown:
                patch.setattr(oprt, "explain", explain_on_hopper)
            run(code)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_plugin_walk_runs(has_gpu):
    pytest.importorskip("cuda.core")
    first, on_gpu, *rest = blocks_of(PLUGINS)
    exec("\n".join([first, on_gpu * has_gpu, *rest]), scope := {})
    assert scope["scan"].compile("bfloat16")[2] == "int"
    for op, backend in [("Softmax", "rows"), ("RunningSum", "simple")][: 1 + has_gpu]:
        report = oprt.testing.check(op, backend=backend, dtypes=["float16", "bfloat16", "float32"])
        assert report, report


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_on_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./]*)(?:#([\w-]+))?\)", prose_of(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_files_that_the_pages_name_exist():
    folders = "oprt", "tests", "tools", "examples"
    paths = [path.as_posix() for folder in folders for path in ROOT.glob(f"{folder}/**/*.*")]
    names = re.findall(r"`(\w[\w/]*(?:\.py|\.cuh|\.txt|/))`", "".join(map(prose_of, PAGES)))
    assert [name for name in names if not any(f"/{name}" in path for path in paths)] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []
