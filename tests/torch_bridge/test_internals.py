"""torch's private names are all in one file, and oprt works without them."""

import ast
import runpy
import sys
import types

import pytest

import oprt
from tests.support import ROOT
from tests.torch_bridge import test_autograd, test_compile, test_fast_path

torch = pytest.importorskip("torch")

from oprt.arrays import torch_internals  # noqa: E402

# Underscored, but torch's documented way for a module's subclass to load its older state dicts.
FOR_SUBCLASSES = {"_version", "_load_from_state_dict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


class PublicPart:
    """A module in which every private name has been renamed."""

    def __init__(self, module):
        self.module = module

    def __getattr__(self, name):
        if is_private(name):
            raise AttributeError(name)
        found = getattr(self.module, name)
        return PublicPart(found) if isinstance(found, types.ModuleType) else found


def loaded_without_private_names():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", PublicPart(torch))
        names = runpy.run_path(torch_internals.__file__)
    return {name: value for name, value in names.items() if not name.startswith("_")}


def test_this_torch_has_the_private_names():
    """Without a GPU, it lacks those for CUDA."""
    of_cuda = {"current_gpu", "current_stream_handle"}
    lacking = {
        name
        for name in loaded_without_private_names()
        if (value := getattr(torch_internals, name)) is None
        or getattr(value, "__module__", "") == torch_internals.__name__
    }
    wrappers = {"apply_to_plain_tensors", "is_recorded", "may_have_forward_hooks", "size_hint"}
    wrappers |= {"base_of", "release_saved_tensors", "decomposed", "parameters_of", "writes_to"}
    by_name = {"changes_state", "is_bookkeeping", "is_torchs_own"}
    by_name |= {"enters_transform", "leaves_transform", "has_autocast_rule"}
    assert lacking - of_cuda == {*wrappers, *by_name, "T"}
    assert torch_internals.dual_level() == -1
    assert not torch_internals.may_have_forward_hooks(torch.nn.Tanh())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (test_autograd.test_values_and_two_orders_of_gradients, ["an op"]),
        (test_autograd.test_vmap_and_func_grad, ["an op"]),
        (test_autograd.test_autocast_with_float32_parameters, [torch.bfloat16]),
        (test_autograd.test_what_would_lose_a_gradient_or_a_kernel_is_refused, []),
        (test_fast_path.test_a_transform_that_wraps_no_operand, []),
        (test_fast_path.test_a_tangent_is_never_dropped, []),
        (test_compile.test_one_graph_both_ways, ["jitted"]),
        (test_compile.test_func_grad_inside, []),
    ],
)
def test_without_private_names(device, monkeypatch, request, test, arguments):
    for name, value in loaded_without_private_names().items():
        monkeypatch.setattr(torch_internals, name, value)
    request.addfinalizer(oprt.graph.registry.announce_change)
    oprt.graph.registry.announce_change()
    torch.compiler.reset()
    test(device, *arguments)


def test_without_the_private_attributes_of_sizes_and_modules():
    class Size(int): ...

    assert torch_internals.size_hint(Size(3)) == 3
    assert torch_internals.may_have_forward_hooks(object())


def test_without_the_private_attributes_of_operators():
    square, x = torch.ops.aten.square.default, torch.tensor(3.0)
    assert torch_internals.decomposed(PublicPart(square), (x,), {}) == 9


def names_in(path):
    """The attributes that it reads, the parts of what it imports, and the words of its strings."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from node.value.split()


def test_no_other_file_names_a_private_one():
    owners = [torch.Tensor, torch.nn.Module(), torch.autograd.forward_ad, torch.autograd.Function]
    of_objects = {name for each in owners for name in dir(each) if is_private(name)}
    sources = [*(ROOT / "oprt").rglob("*.py")]
    sources.remove(ROOT / "oprt/arrays/torch_internals.py")
    found = set()
    for path in (each for each in sources if "torch" in each.read_text()):
        for name in names_in(path):
            first, *rest = name.lstrip(".").split(".")
            is_of_module = first == "torch" and any(map(is_private, rest))
            is_of_object = first != "self" and {first, *rest} & of_objects - FOR_SUBCLASSES
            if is_of_module or is_of_object or "_dynamo_" in first or ".node.hint" in name:
                found.add((path.name, name))
    assert found == set()
