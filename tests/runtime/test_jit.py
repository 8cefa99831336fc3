import functools
import gc
import re
import typing
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import oprt
from oprt import nn, ops
from tests.support import ROOT, assert_close_by_norm, plan_on_gpu, random, run_python, spec, wide


def counted(function):
    """The jitted function, and a list that grows each time it is traced."""
    traces = []
    return oprt.jit(lambda *args, **kwargs: traces.append(1) or function(*args, **kwargs)), traces


def test_nested_arguments_and_results(device):
    @oprt.jit
    def function(tree, *, scale):
        (a, b), rest = tree["pair"], tree["rest"]
        return {"sum": [a + b * scale], "rest": (rest, None, "text"), "scale": scale / 2}

    a, b = random(3), random(3, seed=1)
    for _ in range(2):
        result = function({"pair": (a, b), "rest": 7}, scale=2.0)
        np.testing.assert_array_equal(result["sum"], [a + b * 2])
        assert (result["rest"], result["scale"]) == ((7, None, "text"), 1.0)


def test_floats_never_trace_again_but_other_values_do(device):
    function, traces = counted(lambda x, rate, axis: (x * rate).sum(axis))
    x = np.ones((2, 3), np.float32)
    for rate in (0.5, 0.0, np.float64(2), np.float32(3)):
        np.testing.assert_array_equal(
            function(x, rate, 0), np.full(3, 2 * rate, np.float32), strict=True
        )
    before = len(traces)
    function(x, 9.0, 0), function(np.asfortranarray(x), 9.0, 0)
    assert len(traces) == before
    assert function(x, 1.0, 1).tolist() == [3, 3]


def test_settings_that_come_back_find_their_own_program(device):
    function = oprt.jit(lambda tree, name, by: tree[name] * by + isinstance(by, bool))
    tree = {"a": np.ones(2, "int32"), "b": np.full(2, 5, "int32")}
    calls = [("a", 1), ("b", 1), ("a", 3), ("a", True), ("b", [2, 3]), ("b", [4, 1])]
    for _ in range(3):
        results = [function(tree, *call).tolist() for call in calls]
        assert results == [[1, 1], [5, 5], [3, 3], [2, 2], [10, 15], [20, 5]]


def test_a_list_of_numbers_is_an_array(device):
    function = oprt.jit(lambda x: ops.relu(x).sum())
    assert [function([[1.0, -2.0], [3.0, 4.0]]), function([1, 2]), function([5, 2])] == [8, 3, 7]


def test_branching_points_at_the_users_line():
    def function(x):
        return x if x.sum() > 0 else -x

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(TypeError, match=f"{re.escape(__file__)}:{line}.*ops.where"):
        oprt.jit(function)(random(3))


def test_a_value_cannot_outlive_its_trace():
    leaked = []
    oprt.jit(lambda x: leaked.append(x))(random(3))
    with pytest.raises(TypeError, match="after its function returned"):
        leaked[0] + 1
    with pytest.raises(TypeError, match="function that has returned"):
        oprt.jit(lambda x: x + leaked[0])(random(3))


def test_closures_are_copied_once_and_go_with_the_function(device):
    table = np.ones(3, np.float32)
    function = oprt.jit(lambda x: x + table)
    function(random(3))
    table[:] = 5
    assert function(np.zeros((1, 3))).tolist() == [[1, 1, 1]]
    copy = weakref.ref(function._snapshots.of(table))
    del function
    gc.collect()
    assert copy() is None


def test_every_result_is_its_own_memory(device):
    x = oprt.asarray(np.ones(4, np.float32))
    results = oprt.jit(lambda x: (h := x * 2, h, h[:2], h + 1, x))(x)
    results[0][...] = x[...] = 0
    assert [each.numpy()[0] for each in results] == [0, 2, 2, 3, 1]


def test_results_come_back_in_kind(torch, device):
    x = torch.ones(2, 3, device=device)
    for function in (
        oprt.jit(lambda x: ops.softmax(x @ x.T)),
        oprt.vmap(ops.elu),
        oprt.grad(lambda x: x.sum()),
    ):
        assert function(x).device == x.device


def test_profile(device):
    function, x = oprt.jit(lambda x: ops.elu(x @ x)), oprt.asarray(random(64, 64))
    with oprt.profile() as profile:
        function(x), function(x), ops.neg(x)
    function(x)
    assert [(step.ops, step.calls, step.bytes) for step in profile.steps] == [
        (("MatMul",), 2, 32768),
        (("Elu",), 2, 32768),
        (("Neg",), 1, 32768),
    ]
    assert all(step.bandwidth == step.bytes / step.seconds for step in profile.steps)
    assert "GB/s" in str(profile)


def test_layers_are_trees_of_their_parameters(device):
    model = nn.Sequential(
        nn.FusedLinear(4, 3, "relu", rng=0), nn.Elu(0.5), ops.tanh, nn.LayerNorm(3)
    )
    assert list(model.parameters()) == [
        "layers.0.weight",
        "layers.0.bias",
        "layers.3.weight",
        "layers.3.bias",
    ]
    x, (w, b, *_) = random(5, 4), map(wide, model.parameters().values())
    np.testing.assert_allclose(
        model(x), ops.layer_norm(np.tanh(np.maximum(x @ w.T + b, 0))), 1e-3, 1e-5
    )
    assert_close_by_norm(oprt.vmap(model)(x), wide(oprt.jit(model)(x)), factor=64)
    gradient = oprt.grad(lambda model: model(x).sum())(model)
    assert gradient.layers[1].alpha == 0.5
    assert model.map(lambda p, g: p - g, gradient).layers[3].bias.numpy().tolist() == [-5] * 3
    with pytest.raises(TypeError, match="Elu: has no attribute 'beta'"):
        nn.Elu(beta=1)


def test_the_digits_example_learns(device):
    pytest.importorskip("sklearn")
    output = run_python((ROOT / "examples/digits.py").read_text(), OPRT_DEVICE=device)
    assert float(re.search(rf"accuracy on {device}\S*: ([\d.]+)%", output)[1]) >= 95


def test_the_net_example_learns(device):
    output = run_python((ROOT / "examples/net_pipeline.py").read_text(), OPRT_DEVICE=device)
    assert float(output.split()[-1]) < 0.01


def test_the_k_means_example_agrees_with_numpy(device):
    output = run_python((ROOT / "examples/k_means.py").read_text(), OPRT_DEVICE=device)
    from_numpy, from_the_truth = (float(line.split()[-1]) for line in output.splitlines()[-2:])
    assert from_numpy < 1e-3
    assert from_the_truth < 0.2


def test_a_buffer_that_is_refilled_while_tracing(device):
    def diagonal(x):
        mask, total = np.zeros(3), 0
        for at in range(3):
            mask[:] = np.arange(3) == at
            total += x * mask * (at + 1)
        return total

    assert oprt.jit(diagonal)(np.ones(3)).tolist() == [1, 2, 3]
    assert oprt.grad(lambda x: diagonal(x).sum())(np.ones(3)).tolist() == [1, 2, 3]


def test_the_order_of_a_dict_counts(device):
    joined, a, b = oprt.jit(lambda parts: ops.concat([*parts.values()])), np.zeros(1), np.ones(1)
    assert [joined({"a": a, "b": b}).tolist(), joined({"b": b, "a": a}).tolist()] == [
        [0, 1],
        [1, 0],
    ]
    assert oprt.vmap(lambda p: p["a"], ({"b": None, "a": 0},))({"a": a, "b": b}).shape == (1,)


def test_arrays_hidden_in_other_objects_are_refused():
    with pytest.raises(TypeError, match="arrays inside a SimpleNamespace"):
        oprt.jit(lambda holder: holder)(SimpleNamespace(w=random(3)))
    with pytest.raises(TypeError, match="arrays inside a SimpleNamespace"):
        oprt.jit(lambda x: SimpleNamespace(w=x))(random(3))

    class Slotted:
        __slots__ = ("inner", "itself")

    outer = Slotted()
    outer.inner, outer.itself = [SimpleNamespace(w=random(3))], outer
    with pytest.raises(TypeError, match="arrays inside a Slotted"):
        oprt.jit(lambda holder: holder.inner[0].w)(outer)


def test_a_layer_may_be_generic_and_keep_a_dtype():
    class Typed(oprt.nn.Layer, typing.Generic[typing.AnyStr]):
        def __init__(self):
            self.dtype, self.w = np.dtype("float32"), np.ones(2)

    assert repr(Typed[str]()).startswith("Typed(dtype=dtype('float32'), w=float64[2]")


def test_a_transform_sees_the_same_snapshots(device):
    w, x = np.ones(3), oprt.asarray(np.ones(3))
    function = oprt.jit(lambda x: (x * w).sum())
    function(x)
    w[:] = 0
    assert float(oprt.value_and_grad(function)(x)[0]) == 3


def test_an_object_that_jits_its_own_method_is_freed(device):
    class Model:
        def forward(self, x):
            return x + 1

    model = Model()
    model.run, alive = oprt.jit(model.forward), weakref.ref(model)
    assert model.run([1.0]) == 2
    del model
    gc.collect()
    assert alive() is None


def test_an_attribute_written_in_a_function_is_not_compiled_in():
    plans = [plan_on_gpu(functools.partial(ops.elu, alpha=alpha), spec(8)) for alpha in (0.1, 0.2)]
    assert plans[0].steps[0].kernel.source == plans[1].steps[0].kernel.source
