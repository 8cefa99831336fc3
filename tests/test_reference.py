"""docs/operators.md follows the registry."""

import oprt
from tools import generate_reference


def committed_page():
    return generate_reference.PAGE.read_text(encoding="utf-8")


def test_the_page_is_current():
    assert committed_page() == generate_reference.render(), "run tools/generate_reference.py"


def test_the_page_names_every_built_in_op():
    built_in = [name for name in oprt.list_ops() if oprt.get_op(name).builtin]
    assert [name for name in built_in if f"`{name}`" not in committed_page()] == []
