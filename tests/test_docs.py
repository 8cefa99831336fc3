import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/pipelines.md"])
def test_the_code_on_a_page_runs(page, device):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
