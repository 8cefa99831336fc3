import contextlib
import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import oprt
from oprt.runtime.caches import plans
from tests.onnx.support import in_onnxruntime, parsed
from tests.support import plan_on_gpu, random, run_python, spec

W = random(4, 6)


def layer():
    """tanh(x @ w), in two heads, with the shape arithmetic that exporters write."""
    model = parsed("""
        layer (float[N, 4] x) => (float[N, 2, 3] y) {
            product = MatMul(x, w)
            bent = Tanh(product)
            rows = Shape<end = 1>(x)
            heads = Constant<value_ints = [2, -1]>()
            shape = Concat<axis = 0>(rows, heads)
            y = Reshape(bent, shape)
        }
    """)
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def expected(x, w=W):
    return np.tanh(x @ w).reshape(len(x), 2, 3)


def test_importing_oprt_does_not_import_onnx():
    code = """
        import sys, oprt
        assert "onnx" not in sys.modules
        sys.modules["onnx"] = None
        try:
            oprt.onnx.load("model.onnx")
        except oprt.OprtError as error:
            print(error)
    """
    assert "the extra onnx" in run_python(code)


def test_each_batch_size_shares_one_copy_of_the_weights(device):
    model = oprt.onnx.load(layer())
    for rows in (1, 3, 5):
        x = random(rows, 4)
        np.testing.assert_allclose(model(x=x)["y"], expected(x), atol=1e-5)
    ours = [plan for (program, *_), plan in plans.items() if program in model._programs.values()]
    weights = [weight for plan in ours for weight in plan.traced.constants]
    assert len(weights) >= 3
    assert {(w.device[: len(device)], w._address) for w in weights} == {
        (device, weights[0]._address)
    }


def test_a_model_is_a_pipeline_like_any_other(device):
    model, x = oprt.onnx.load(layer()), random(3, 4)
    assert (model.input_names, model.output_names) == (("x",), ("y",))
    doubled = oprt.jit(lambda x: 2 * model({"x": x})["y"])
    np.testing.assert_allclose(doubled(x), 2 * expected(x), atol=1e-5)
    mapped = oprt.vmap(model)({"x": np.stack([x, -x])})["y"]
    np.testing.assert_allclose(mapped, [expected(x), expected(-x)], atol=1e-5)
    gradients = oprt.grad(lambda weights: model(weights, x=x)["y"].sum())(model.weights)
    np.testing.assert_allclose(gradients["w"], x.T @ (1 - np.tanh(x @ W) ** 2), atol=1e-4)
    launched = {op for step in oprt.explain(model, x=x).steps for op in step.ops}
    assert launched == {"MatMul", "Tanh"}


def test_a_model_pickles_after_it_has_run(device):
    model, x = oprt.onnx.load(layer()), random(3, 4)
    before = model(x=x)["y"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x=x)["y"], before)


def test_numbers_from_shapes_go_into_the_kernel():
    model = oprt.onnx.load(
        parsed("""
            scaled (float16[N, K] x) => (float16[N, K] y) {
                width = Shape<start = 1>(x)
                real = CastLike(width, x)
                root = Sqrt(real)
                y = Div(x, root)
            }
        """)
    )
    (step,) = plan_on_gpu(lambda x: model(x=x), spec(8, 49, dtype="float16")).steps
    assert step.ops == ("Div",)
    assert "7.0f" in step.kernel.source


def test_an_input_that_decides_a_shape_is_read_on_the_host(device):
    model = oprt.onnx.load(
        parsed("g (float[6] x, int64[2] s) => (float[A, B] y) {y = Reshape(x, s)}")
    )
    x = random(6)
    for shape in ([2, 3], np.array([3, 2]), oprt.asarray([1, 6])):
        np.testing.assert_array_equal(model(x=x, s=shape)["y"], x.reshape(np.asarray(shape)))
    assert oprt.jit(lambda x: model(x=x, s=[3, 2])["y"])(x).shape == (3, 2)
    with pytest.raises(TypeError, match="'s' decides a shape"):
        oprt.jit(lambda s: model(x=x, s=s))(np.array([2, 3]))


def test_a_shape_that_depends_on_much_data_is_refused():
    text = "g (float[N] x) => (float[M] y) { s = ArgMax(x)  y = ConstantOfShape(s) }"
    with pytest.raises(oprt.Unsupported, match=r"ConstantOfShape: .* more than 1024 elements"):
        oprt.onnx.load(parsed(text))(x=random(2000))


def test_local_functions_take_attributes_and_their_defaults(device):
    model = parsed("""
        g (float[5] x) => (float[5] y, float[5] z) {
            y = local.Leak<slope = 0.5>(x)
            z = local.Leak(x)
        }
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    """)
    results = oprt.onnx.load(model)(x=-np.ones(5, "f4"))
    assert (results["y"].tolist(), results["z"].tolist()) == ([-0.5] * 5, [-0.25] * 5)


def test_opset_11_keeps_its_own_meanings(device):
    text = """
        g (float[2, 3, 4] x) => (float[2, 1, 1] y, float[2, 2, 4] rest) {
            flat = Softmax(x)
            first, rest = Split<axis = 1, split = [1, 2]>(flat)
            y = ReduceSum<axes = [2]>(first)
        }
    """
    model, feeds = parsed(text, 11), {"x": random(2, 3, 4)}
    results = oprt.onnx.load(model)(feeds)
    for name, reference in in_onnxruntime(model, feeds).items():
        np.testing.assert_allclose(results[name], reference, rtol=1e-5)
    with pytest.raises(oprt.Unsupported, match="Softmax before opset 11"):
        oprt.onnx.load(parsed(text, 9))


def test_integer_division_is_exact_beyond_53_bits(device):
    model = parsed("g (int64[N] a, int64[N] b) => (int64[N] q) { q = Div(a, b) }")
    generator = np.random.default_rng(0)
    a = generator.integers(-(2**63) + 1, 2**63, 2000)
    b = generator.integers(-(2**62), 2**62, 2000) >> generator.integers(0, 62, 2000) | 1
    a[::2] = (a[::2] // 2 // b[::2]) * b[::2] - 1  # Just beside a multiple.
    exact = [abs(n) // abs(d) * (1 if n * d > 0 else -1) for n, d in np.c_[a, b].tolist()]
    assert oprt.onnx.load(model)(a=a, b=b)["q"].tolist() == exact


@pytest.mark.parametrize(
    ("node", "shape", "reaches_cudnn"),
    [
        ("Attention(x, x, x)", (2, 4, 128, 64), True),
        ("Attention<scale = 0.5, is_causal = 1>(x, x, x)", (2, 4, 128, 64), True),
        ("Attention<q_num_heads = 4, kv_num_heads = 4>(x, x, x, mask)", (2, 128, 256), True),
        ("Attention<softcap = 2.0>(x, x, x)", (2, 4, 128, 64), False),
    ],
)
def test_plain_attention_is_one_launch_of_cudnn(node, shape, reaches_cudnn):
    text = f"g (float16[] x, bool[128, 128] mask) => (float16[] y) {{ y = {node} }}"
    model = oprt.onnx.load(parsed(text, 23))
    specs = spec(*shape, dtype="float16"), spec(128, 128, dtype="bool")
    steps = plan_on_gpu(lambda x, mask: model(x=x, mask=mask), *specs).steps
    assert (steps[-1].backend == "cudnn") == reaches_cudnn
    assert not reaches_cudnn or len(steps) == 1 + ("mask" in node)


def test_a_rank_need_not_be_declared():
    model = oprt.onnx.load(parsed("g (float[] x) => (float[] y) { y = Neg(x) }"))
    for x in (random(3), random(2, 3)):
        np.testing.assert_array_equal(model(x=x)["y"], -x)


def test_all_that_is_missing_is_named_in_one_error():
    model = parsed("""
        g (float[1, 1, 4] x, uint8[1] unused) => (float[1, 1, N] y) {
            a = GridSample(x, x)
            b = local.Inner(a)
            c = local.Absent(b)
            y = Bernoulli(c)
        }
        <domain: "local", opset_import: ["": 21]>
        Inner (x) => (y) { y = NonZero(x) }
    """)
    with pytest.raises(oprt.Unsupported) as raised:
        oprt.onnx.load(model)
    assert str(raised.value).endswith(
        "Bernoulli (which needs RandomUniformLike), GridSample, NonZero, dtype uint8, "
        'local.Absent. To supply an op, load the model with ops={"Bernoulli": function}.'
    )


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "missing the input 'x'"),
        ({"X": random(3, 4)}, "no input 'X'. Did you mean 'x'"),
        ({"x": random(3, 4, dtype="float64")}, "'x' must be float32, got float64"),
        ({"x": random(4)}, r"'x' must have shape \[N, 4\], got \[4\]"),
        ({"x": random(3, 5)}, r"'x' must have shape \[N, 4\], got \[3, 5\]"),
        ({"x": "text"}, "'x' must be float32, got 'text'"),
        ({"x": None}, "'x' must be float32, got None"),
    ],
)
def test_inputs_are_checked(feeds, message):
    with pytest.raises(oprt.OprtError, match=message):
        oprt.onnx.load(layer())(feeds)


def test_an_operand_of_the_wrong_rank_names_its_node():
    text = "g (float[4] x, int64[1, 1] at) => (float[N] y) { y = Slice(x, at, at) }"
    with pytest.raises(oprt.OprtError, match=r"Slice: cannot take .*'starts': \[\[1]]"):
        oprt.onnx.load(parsed(text))(x=random(4), at=[[1]])


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole, path = layer().SerializeToString(), tmp_path / "cut.onnx"
    for size in range(whole.rindex(b"local") - 4):  # What follows is an opset that it does not use.
        path.write_bytes(whole[:size])
        with pytest.raises(oprt.OprtError, match=r"cut\.onnx: .*truncated"):
            oprt.onnx.load(path)


def test_what_is_not_a_model_is_refused(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>Not found</html>")
    (tmp_path / "bent.onnx").write_bytes(layer().SerializeToString().replace(b"Tanh", b"T\xe1nh"))
    mistyped = layer()
    mistyped.graph.initializer[0].data_type = 71
    mistyped.graph.input[0].type.tensor_type.elem_type = 71
    for source, message in [
        (mistyped, "71"),
        (tmp_path / "page.onnx", "not an ONNX model"),
        (tmp_path / "bent.onnx", "not UTF-8"),
        (tmp_path / "absent.onnx", "No such file"),
        (tmp_path, "Is a directory"),
        (b"bytes", "takes a path"),
        (parsed("g (float[1] x) => (float[1] y) { y = Relu(absent) }"), "not a valid ONNX model"),
        (parsed("g (float[1] x) => (float[1] y) { y = Relu(x) }", 999), "opset 999"),
    ]:
        with pytest.raises(oprt.OprtError, match=message):
            oprt.onnx.load(source)


def with_weights_at(location, folder):
    model = layer()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, 0, W.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_weights_are_read_from_a_whole_file_beside_the_model(tmp_path):
    path, x = with_weights_at("w.bin", tmp_path), random(3, 4)
    W.tofile(tmp_path / "w.bin")
    np.testing.assert_allclose(oprt.onnx.load(path)(x=x)["y"], expected(x), atol=1e-5)
    with pytest.raises(oprt.OprtError, match="Pass the model's path"):
        oprt.onnx.load(onnx.load(path, load_external_data=False))
    W[:2].tofile(tmp_path / "w.bin")
    with pytest.raises(oprt.OprtError, match="must be whole"):
        oprt.onnx.load(path)


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data key")
@pytest.mark.parametrize("bit", [0x40, 0x80])
def test_a_flipped_bit_raises_only_our_errors(bit, tmp_path):
    path = with_weights_at("w.bin", tmp_path)
    W.tofile(tmp_path / "w.bin")
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        path.write_bytes(whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :])
        with contextlib.suppress(oprt.OprtError):
            oprt.onnx.load(path)(x=random(3, 4))


@pytest.mark.parametrize("location", ["../w.bin", "{}/w.bin", "link.bin", "linked/w.bin"])
def test_weights_outside_the_models_folder_are_refused(location, tmp_path):
    W.tofile(tmp_path / "w.bin")
    path = with_weights_at(location.format(tmp_path), tmp_path / "model")
    (path.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    (path.parent / "linked").symlink_to(tmp_path)
    with pytest.raises(oprt.OprtError, match="inside the model's folder"):
        oprt.onnx.load(path)


def test_a_deprecated_op_runs_inside_functions_and_branches():
    text = """
        g (float[1, 2, 2] x, float[2] scale) => (float[1, 2, 2] y) { y = local.Norm(x, scale) }
        <domain: "local", opset_import: ["": 18]>
        Norm (x, s) => (y) {
            yes = Constant<value = bool {1}>()
            y = If(yes) <
                then_branch = a () => (z) { z = GroupNormalization<num_groups = 2>(x, s, s) },
                else_branch = b () => (z) { z = Identity(x) }
            >
        }
    """
    y = oprt.onnx.load(parsed(text, 18))(x=[[[1, 9], [8, 0]]], scale=[1, 2])["y"]
    np.testing.assert_allclose(y, [[[0, 2], [4, 0]]], atol=1e-5)


def test_a_variance_does_not_cancel_beside_a_large_mean(device):
    text = "g (float[2] x) => (float[2] y) { y = MeanVarianceNormalization<axes = [0]>(x) }"
    y = oprt.onnx.load(parsed(text, 11))(x=[9999, 10001])["y"]
    np.testing.assert_allclose(y, [-1, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("GroupNormalization<num_groups = 2>(x, x, x)", "has 3 channels, but scale has shape"),
        ("GroupNormalization(x, x, x)", "GroupNormalization: cannot take"),
        ("Constant<value = int64[2, 0] {}>()  z = GatherND(x, y)", "at least one coordinate"),
        ("SpaceToDepth<blocksize = 0>(x)", "SpaceToDepth: cannot take"),
        ("DepthToSpace<blocksize = 2>(x)", "DepthToSpace: .*cannot reshape"),
        ('DepthToSpace<blocksize = 1, mode = "RCD">(x)', "mode must be DCR or CRD"),
    ],
)
def test_attributes_that_do_not_fit_name_their_node(node, message):
    with pytest.raises(oprt.OprtError, match=message):
        oprt.onnx.load(parsed(f"g (float[] x) => (float[] y) {{ y = {node} }}", 18))(
            x=random(1, 3, 2, 2)
        )
