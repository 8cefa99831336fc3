"""`load(..., ops=)` supplies the ops that oprt lacks, and replaces those that it has."""

import pickle

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.onnx.support import in_onnxruntime, parsed
from tests.support import plan_on_gpu, random, run_python, spec

X = random(3, 4)


def model_of(body, outputs="float[3, 4] y", opset=21):
    return parsed(f"g (float[3, 4] x) => ({outputs}) {{ {body} }}", opset)


SCALED = model_of("y = local.Scale<by = 3.0>(x)")


def test_an_op_of_another_domain_has_a_gradient_and_fuses(device):
    with pytest.raises(oprt.Unsupported, match=r'with ops=\{"local.Scale": function\}'):
        oprt.onnx.load(SCALED)
    model = oprt.onnx.load(
        model_of("z = local.Scale<by = 3.0>(x)  y = Relu(z)"),
        ops={"local.Scale": lambda x, *, by=1.0: by * x},
    )
    np.testing.assert_array_equal(model(x=X)["y"], np.maximum(3 * X, 0))
    np.testing.assert_array_equal(oprt.grad(lambda x: model(x=x)["y"].sum())(X), 3 * (X > 0))
    assert len(oprt.explain(model, x=X).steps) == 1


def test_a_declared_op_with_two_results_takes_defaults_and_a_constant_input():
    def reference(x, *, k):
        order = np.argsort(-x)[:, :k]
        return np.take_along_axis(x, order, -1), order

    @oprt.declare_op("Top", reference=reference)
    def top(x, *, k: int):
        return ((len(x), k), x.dtype), ((len(x), k), "int64")

    def top_k(x, *, K, axis, largest, sorted):  # noqa: N803
        assert (axis, largest, sorted) == (-1, 1, 1)
        return top(x, k=K[0])

    proto = model_of(
        "k = Constant<value_ints = [2]>()  y, at = TopK(x, k)", "float[3, 2] y, int64[3, 2] at"
    )
    with oprt.options(device="cpu"):
        results = pickle.loads(pickle.dumps(oprt.onnx.load(proto, ops={"TopK": top_k})))(x=X)
    for name, expected in in_onnxruntime(proto, {"x": X}).items():
        np.testing.assert_array_equal(results[name], expected, strict=True)


def test_attributes_of_each_kind_and_absent_inputs():
    seen = []

    def spy(x, absent, other, **attributes):
        seen.append((absent, attributes.pop("t").tolist(), attributes))
        return x + other, np.int64(x.shape)

    body = """y, n = local.Spy<
        i = 2, s = "a", fs = [0.5], ss = ["a", "b"], t = int64[2] {1, 2}
    >(x, "", x)"""
    model = oprt.onnx.load(model_of(body, "float[3, 4] y, int64[2] n"), ops={"local.Spy": spy})
    assert model(x=X)["n"].tolist() == [3, 4]
    assert seen == [(None, [1, 2], {"i": 2, "s": "a", "fs": [0.5], "ss": ["a", "b"]})]


@pytest.mark.parametrize(
    ("body", "name", "opset"),
    [
        ("y = Relu(x)", "Relu", 21),
        ("y = Softmax(x)", "Softmax", 9),
        ("y = OnlyInOneRuntime(x)", "OnlyInOneRuntime", 21),
        ("y = local.Outer(x)", "local.Outer", 21),
        ("y = local.Outer(x)", "Hardmax", 21),
    ],
)
def test_it_comes_before_all_else(body, name, opset):
    proto = parsed(
        f"""g (float[3, 4] x) => (float[3, 4] y) {{ {body} }}
        <domain: "local", opset_import: ["": {opset}]>  Outer (x) => (y) {{ y = Hardmax(x) }}""",
        opset,
    )
    np.testing.assert_array_equal(oprt.onnx.load(proto, ops={name: ops.neg})(x=X)["y"], -X)


def test_it_serves_inside_the_body_that_onnx_gives_an_op():
    halves = {"RandomUniformLike": lambda x, **_: x * 0 + 0.5}
    model = oprt.onnx.load(model_of("y = Bernoulli(x)"), ops=halves)
    np.testing.assert_array_equal(model(x=X)["y"] + model(x=1 - X)["y"], np.ones_like(X))


def test_a_pickle_holds_a_lambda(tmp_path):
    model = oprt.onnx.load(SCALED, ops={"local.Scale": lambda x, *, by: by * x})
    (path := tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    code = (
        f"import pickle; print(pickle.load(open({str(path)!r}, 'rb'))(x=[[1] * 4] * 3)['y'].sum())"
    )
    assert run_python(code) == "36.0"


def test_an_op_with_no_cpu_kernel_is_not_folded():
    twice = oprt.declare_op("Twice")(lambda x: x)
    oprt.register_kernel(twice, backend="mine")(lambda x, y, *, stream: None)
    proto = model_of(
        "c = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>()  d = local.Twice(c)  y = Add(x, d)"
    )
    model = oprt.onnx.load(proto, ops={"local.Twice": twice})
    plan = plan_on_gpu(lambda x: model(x=x), spec(3, 4))
    assert [step.backend for step in plan.steps] == ["mine", "nvrtc"]


@pytest.mark.parametrize(
    ("supplied", "message"),
    [
        ([ops.neg], "ops= maps names to functions"),
        ({"local.Scale": "Neg"}, "ops= maps names to functions"),
        ({"local.Scale": lambda x, by=1: x}, "sets by on local.Scale, .* keyword-only parameter"),
        (
            {"local.Scale": lambda x, *, by: None},
            r"Scale: the model needs 1 output .* got \[None\]",
        ),
        ({"local.Scale": lambda x, w, *, by: x}, "Scale: cannot take .* missing 1 required"),
    ],
)
def test_mistakes_are_named(supplied, message):
    with pytest.raises(oprt.OprtError, match=message):
        oprt.onnx.load(SCALED, ops=supplied)(x=X)
