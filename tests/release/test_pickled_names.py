"""New pickles name public paths only, and whatever a release pickled by name is still found."""

import copy
import importlib
import inspect
import pickle
import pickletools
import pkgutil

import numpy as np
import pytest

import oprt
from tests.release import samples, surface
from tests.release.test_files import each_file
from tests.support import assert_close_by_norm, run_python

# The last is the entry point of torch.compile's backend.
FIXED_PATHS = {"oprt._new", "oprt._builtin", "oprt.torch.backend.compile_graph"}


def paths_in(data):
    """Of a pickle of protocol 3 or less, and of those that it holds as bytes."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL":
            yield argument.replace(" ", ".")
        elif isinstance(argument, bytes) and argument.startswith(b"\x80\x03"):
            yield from paths_in(argument)


@pytest.fixture
def private_paths_in(monkeypatch):
    import cloudpickle

    dumps = cloudpickle.dumps
    monkeypatch.setattr(cloudpickle, "dumps", lambda thing: dumps(thing, protocol=3))

    def is_public(path):
        module, _, name = path.rpartition(".")
        is_listed = module.removeprefix("oprt") in surface.MODULES
        return path in FIXED_PATHS or (is_listed and name in pkgutil.resolve_name(module).__all__)

    def private_paths_in(thing):
        ours = {path for path in paths_in(pickle.dumps(thing, 3)) if path.startswith("oprt.")}
        return {path for path in ours if not is_public(path)}

    return private_paths_in


@pytest.mark.parametrize("name", samples.PICKLES)
def test_a_new_pickle_names_only_public_paths(name, private_paths_in):
    if name.startswith("torch"):
        pytest.importorskip("torch")
    make, use, expected = samples.PICKLES[name]
    assert private_paths_in(make()) == set()
    for each in (pickle.loads(pickle.dumps(make(), 2)), copy.deepcopy(make())):
        for result, right in zip(use(each), expected, strict=True):
            assert_close_by_norm(result, np.asarray(right, np.float64), "float32")


def test_new_pickles_load_in_a_fresh_process(tmp_path, torch):
    for name, (make, _, _) in samples.PICKLES.items():
        (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps(make()))
    code = f"""
        import pathlib
        from tests.release.test_files import test_a_pickle_loads_and_gives_the_right_results as load
        print(len(list(map(load, pathlib.Path({str(tmp_path)!r}).iterdir()))))
    """
    assert run_python(code) == str(len(samples.PICKLES))


def test_a_compiled_module_pickles_by_public_paths(private_paths_in, torch):
    compiled = torch.compile(samples.trained_torch_modules(), backend="oprt")
    compiled(x := torch.tensor(samples.X)).sum().backward()
    assert private_paths_in(compiled) == set()
    y = pickle.loads(pickle.dumps(compiled))(x).detach()
    assert_close_by_norm(y, samples.torch_expected()[0], "float32")


def test_a_net_and_an_optimizer_take_their_lambdas_along():
    net = oprt.Net().add("Attention", ["x"] * 3, "y", score=lambda s, b, h, i, j: 0 * s)
    sgd = oprt.optim.SGD(lambda step: 0.5 + step, weight_decay=1, decays=lambda name, p: False)
    net, sgd = pickle.loads(pickle.dumps((net, sgd)))
    assert net.run({"x": np.float32([[1], [3]])})["y"].tolist() == [[2], [2]]
    sgd.step(params := [np.ones(1)], [np.ones(1)], sgd.init(params))
    assert params[0].tolist() == [0.5]


def test_the_error_of_a_traced_mask_can_leave_a_worker(private_paths_in):
    with pytest.raises(IndexError) as caught:
        oprt.jit(lambda x: x[x > 0])(samples.X)
    assert private_paths_in(caught.value) == {"oprt.errors.IndexingError"}
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_functions_and_ops_pickle_as_their_public_paths(private_paths_in):
    functions = [each for each in surface.by_name().values() if not inspect.isclass(each)]
    functions += [op for op in map(oprt.get_op, oprt.list_ops()) if op.builtin]
    assert private_paths_in(functions) == set()
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_results_pickle_by_public_paths(private_paths_in):
    report = oprt.testing.check("Neg", backend="numpy", dtypes="float32", only="plain")
    report.failures.append(oprt.testing.checking.Failure("plain", "float32", "wrong", ""))
    results = [report, oprt.explain("Neg", np.ones(2), device="cpu"), oprt.backends.Slack(0.5)]
    assert private_paths_in(results) == set()
    assert pickle.loads(pickle.dumps(results)) == results


def test_a_users_gradient_op_travels_by_public_paths(private_paths_in):
    import cloudpickle

    oprt.define_op("Thrice")(lambda x: 3 * x)
    data = cloudpickle.dumps(oprt.get_op("ThriceGradient"))
    assert b"autodiff" not in data
    assert private_paths_in(gradient := pickle.loads(data)) == set()
    assert gradient(np.ones(1), np.ones(1), device="cpu").tolist() == [3]


def test_a_private_path_is_seen_inside_an_op_that_travels_whole(private_paths_in):
    hint = oprt.errors.hint
    assert private_paths_in(oprt.jit(lambda x: hint(x, []))) == {"oprt.errors.hint"}


def test_sources_are_still_found():
    for each in (oprt.run_op, oprt.prefer, oprt.Net, oprt.ops.fused_linear, oprt.testing.check):
        assert f" {each.__name__}" in inspect.getsource(each)


class LabelledNet(oprt.Net):
    label = None


def test_a_subclass_keeps_its_class_and_attributes():
    net = LabelledNet().add("Neg", "x", "y")
    net.label = "mine"
    loaded = pickle.loads(pickle.dumps(net))
    assert (type(loaded), loaded.label) == (LabelledNet, "mine")
    assert loaded.run({"x": np.ones(1)})["y"].tolist() == [-1]


def test_an_onnx_model_loads_in_a_process_that_has_loaded_none(tmp_path):
    (path := tmp_path / "model").write_bytes(pickle.dumps(samples.onnx_model()))
    code = f"import pathlib, pickle; print(pickle.loads(pathlib.Path({str(path)!r}).read_bytes()))"
    assert run_python(code) == "<ONNX model (x) -> y>"


@each_file("public_names.pkl")
def test_what_a_release_pickled_by_name_is_found(path):
    found = pickle.loads(path.read_bytes())
    assert found == {name: pkgutil.resolve_name(name.replace(".", ":", 1)) for name in found}


@pytest.mark.parametrize(
    "module", ["ops.products", "ops.normalization", "ops.shapes", "ops.pieces", "backends.nest"]
)
def test_a_submodule_that_cloudpickle_may_have_named_can_be_imported(module):
    assert importlib.import_module(f"oprt.{module}").__name__ == f"oprt.{module}"
