"""docs/operators.md, the stubs, the exports and the layers follow the registry."""

import pytest

import oprt
from oprt.ops.activations import ACTIVATIONS
from tests.ops import references
from tools import generate_reference


def committed_page():
    return generate_reference.PAGE.read_text(encoding="utf-8")


def test_the_generated_files_are_current():
    for path, text in generate_reference.files().items():
        assert path.read_text(encoding="utf-8") == text, "run tools/generate_reference.py"


def test_the_page_names_every_built_in_op():
    built_in = [name for name in oprt.list_ops() if oprt.get_op(name).builtin]
    assert [name for name in built_in if f"`{name}`" not in committed_page()] == []


def test_each_built_in_op_has_one_function():
    built_in = {op for op in map(oprt.get_op, oprt.list_ops()) if op.builtin}
    built_in -= {op for op in built_in if op.function.__module__ == "oprt.ops.caffe2"}
    functions = [getattr(oprt.ops, name) for name in oprt.ops.__all__]
    assert [op for op in built_in if functions.count(op) != 1] == []


def test_each_activation_has_a_reference():
    assert {op.name for op in ACTIVATIONS} == {each.op for each in references.ACTIVATIONS}


@pytest.mark.parametrize("module", ["nn", "torch"])
def test_each_activation_is_a_documented_layer(module):
    module, names = pytest.importorskip(f"oprt.{module}"), {}
    exec(f"from {module.__name__} import *", names)
    for op in ACTIVATIONS:
        assert op.name in dir(module)
        assert (names[op.name].__name__, names[op.name].__doc__) == (op.name, op.doc)
