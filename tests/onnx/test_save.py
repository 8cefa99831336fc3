import os

import numpy as np
import onnx
import pytest

import oprt
from oprt import ops
from oprt.graph.op import Primitive
from oprt.graph.primitives import Pointwise
from oprt.graph.registry import builtins
from oprt.onnx import exporting
from tests.onnx.support import in_onnxruntime
from tests.support import assert_close_by_norm, random, wide
from tests.transforms.test_every_op import every_sample, inputs_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.onnx"


def launched(*call, **inputs):
    return [step.ops for step in oprt.explain(*call, **inputs).steps]


def assert_round_trip(function, path, *inputs, factor=32):
    """The file gives the function's results, in onnxruntime and when it is loaded."""
    oprt.onnx.save(function, path, *inputs)
    onnx.checker.check_model(path, full_check=True)
    model = oprt.onnx.load(path)
    feeds = dict(zip(model.input_names, inputs, strict=True))
    for results in (in_onnxruntime(path, feeds), model(feeds)):
        for result, expected in zip(results.values(), oprt.jit(function)(*inputs), strict=True):
            if expected.dtype.kind == "f":
                assert_close_by_norm(result, wide(expected), expected.dtype, factor)
            else:
                np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@every_sample
def test_each_op_and_its_gradient_run_in_onnxruntime_and_come_back(sample, dtype, path):
    def with_gradients(*inputs):
        result, pullback = oprt.vjp(sample.call, *inputs)
        return result, *pullback(ops.cos(result))

    assert_round_trip(with_gradients, path, *inputs_of(sample, dtype))


def test_each_primitive_has_a_spelling():
    spelled = {*exporting._STANDARD, *exporting._OUR_OWN, *exporting.FORMULAS}
    spelled |= {"ReduceByKey", "ReduceRuns"}  # Only planning makes these.
    for name, op in builtins.items():
        if isinstance(op, Primitive) and name not in spelled:
            assert isinstance(op, Pointwise)
            assert callable(op.onnx) or onnx.defs.has(op.onnx, 21)


def test_integers_masks_and_mixed_dtypes(path):
    def function(x, counts, mask):
        rows = oprt.vmap(lambda row, at: row[at])(x, ops.minimum(counts, 3))
        return (
            *(x * counts, counts / 2, counts.sum(), mask.max(0), mask + mask, counts != 2),
            *(ops.where(mask, mask, counts > 1), 0.1 * mask, ops.argmax(x, 1), rows, x, x[:0]),
            ops.matmul(x, x.T, dtype="float32"),
        )

    counts = np.arange(12, dtype="int32").reshape(3, 4)
    x = random(3, 4, dtype="float16")
    assert_round_trip(function, path, x, counts, x > 0)


def test_a_number_that_float16_cannot_hold_is_not_rounded(path):
    assert_round_trip(lambda x: [x * 1e5], path, random(8, dtype="float16") / 100, factor=1)


def test_ops_come_back_under_their_names(path, device):
    @oprt.define_op("Serf")
    def serf(x, *, beta: float = 1.0):
        return x * ops.erf(ops.softplus(beta * x))

    w, x = random(8, 4), random(3, 4)

    def function(x):
        return {"y": ops.layer_norm(ops.elu(serf(ops.linear(x, w), beta=0.7), alpha=0.5))}

    oprt.onnx.save(function, path, x)
    names = [node.op_type for node in onnx.load(path).graph.node]
    assert names == ["Linear", "Serf", "Elu", "LayerNormalization", "Identity"]
    expected, steps = oprt.jit(function)(x)["y"], launched(function, x)
    unrelated = oprt.define_op("Serf")(lambda x: -x)
    model = oprt.onnx.load(path)
    assert launched(model, x=x) == steps
    np.testing.assert_array_equal(model(x=x)["y"], expected)
    assert oprt.get_op("Serf") is unrelated


def test_a_built_in_op_keeps_its_own_gradient(path):
    x = np.float32([-1, 0, 1])
    oprt.onnx.save(lambda x: ops.relu(x), path, x)
    model = oprt.onnx.load(path)
    assert oprt.grad(lambda x: model(x=x)["output"].sum())(x).tolist() == [0, 0, 1]


def test_floats_and_nested_arguments_become_named_inputs(path, device):
    def function(p, x, alpha, times):
        return ops.elu(x * p["scale"], alpha=alpha) * times, x * alpha

    x, scale = random(5, dtype="float16"), random(5, dtype="float16", seed=1)
    oprt.onnx.save(function, path, {"scale": scale}, x, 1.0, 2)
    feeds = {"p.scale": scale, "x": x, "alpha": np.array(0.25, "float32")}
    z = wide(x) * wide(scale)
    for results in (in_onnxruntime(path, feeds), oprt.onnx.load(path)(feeds, alpha=0.25)):
        assert_close_by_norm(results["output.0"], np.where(z > 0, z, np.expm1(z) / 4) * 2, "f2")
        assert_close_by_norm(results["output.1"], wide(x) / 4, "f2")


@pytest.mark.parametrize(
    "transform", [oprt.grad, oprt.vmap, lambda f: oprt.jit(oprt.vmap(oprt.grad(f)))]
)
def test_a_transformed_function_keeps_its_parameters_names(transform, path):
    function, x = transform(lambda rows: ops.tanh(rows).sum()), random(3, 4)
    oprt.onnx.save(function, path, x)
    assert_close_by_norm(oprt.onnx.load(path)(rows=x)["output"], wide(function(x)), "float32")


def test_a_private_file_stays_private(path):
    path.touch(0o600)
    oprt.onnx.save(ops.relu, path, random(3))
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_net_keeps_its_blobs_names_and_its_gradients(path, device):
    net = oprt.Net().add("FC", ["x", "w", "b"], "h").add("PSmish", "h", "y", beta=0.7)
    net.add_gradient_ops("y")
    feeds = {"x": random(3, 4), "w": random(5, 4), "b": random(5)}
    oprt.onnx.save(net, path, feeds)
    expected = net.run(feeds)
    for results in (in_onnxruntime(path, feeds), oprt.onnx.load(path)(feeds)):
        assert list(results) == list(expected)
        for name, result in results.items():
            assert_close_by_norm(result, wide(expected[name]), "float32", 16)
    oprt.onnx.save(net, path, feeds, ["h"])
    assert oprt.onnx.load(path).output_names == ("h",)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    opaque = oprt.declare_op("Opaque")(lambda x: x)
    for function, message in [
        (opaque, "Opaque has no formula"),
        (lambda x: None, "returns no array"),
        (lambda x, y: x, "missing a required argument: 'y'"),
        (lambda x: ops.celu(x, alpha=0.0), "alpha must not be 0"),
    ]:
        with pytest.raises(oprt.OprtError, match=message):
            oprt.onnx.save(function, path, random(3))
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(oprt.OprtError, match="No space left"):
        oprt.onnx.save(ops.relu, path, random(3))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize(("old", "new"), [("[1, 3, 1]", "[99, 101, 1]"), ('"name"', '"nam')])
def test_damaged_metadata_is_refused(old, new, path):
    oprt.onnx.save(oprt.grad(lambda x: (x[1:] ** 2).sum()), path, random(3))
    model = onnx.load(path)
    (entry,) = next(each for each in model.functions if each.name == "ConcatPad").metadata_props
    entry.value = entry.value.replace(old, new)
    with pytest.raises(oprt.OprtError, match="is damaged"):
        (loaded := oprt.onnx.load(model))({loaded.input_names[0]: random(3)})


def test_a_newer_format_is_refused(path):
    oprt.onnx.save(ops.relu, path, random(3))
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"oprt.format_version": "3"})
    with pytest.raises(oprt.Unsupported, match=r"format version 3.*Upgrade oprt"):
        oprt.onnx.load(model)
