"""Programs of 0.1.0 that meet a name or a parameter which oprt has since gained."""

import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import oprt
from oprt import ops
from oprt.graph.registry import NEWER_NAMES
from tests.support import assert_close_by_norm, random, run_python, wide

Q, K, V = (random(2, 5, 4, seed=seed) for seed in range(3))


@pytest.fixture(autouse=True)
def on_the_cpu():
    with oprt.options(device="cpu"):
        yield


def register(op, kernel):
    oprt.register_kernel(op, backend="old", device="cpu")(kernel)


def by_name(query, key, value, mask, out, *, scale, causal):
    out[...] = scale + causal + (mask is None)


def with_an_option_of_its_own(q, k, v, mask, out, scale, causal, dropout=0.25):
    out[...] = scale + causal + 4 * dropout


def with_room_for_more(*arrays, **attributes):
    *_, mask, out = arrays
    out[...] = sum(attributes.values()) + (mask is None and len(arrays) == 5)


OLD_KERNELS = [by_name, with_an_option_of_its_own, with_room_for_more]


@pytest.mark.parametrize("kernel", OLD_KERNELS)
def test_an_attention_kernel_gets_the_arguments_that_it_was_written_for(kernel):
    register("Attention", kernel)
    assert (ops.attention(Q, K, V, scale=0.5, causal=True, backend="old") == 2.5).all()


@pytest.mark.parametrize("kernel", OLD_KERNELS)
@pytest.mark.parametrize(
    "gained",
    [
        {"window": 2},
        {"score": lambda s, b, h, i, j: 2 * s},
        {"lengths": np.array(3)},
        {"starts": np.array([0, 2])},
        {"key": np.int32([1, 2]), "dropout": 0.5},
    ],
    ids="-".join,
)
def test_it_is_not_given_a_call_that_needs_more(kernel, gained):
    expected = ops.attention(Q, K, V, scale=0.5, **gained)
    register("Attention", kernel)
    with pytest.raises(oprt.Unsupported, match=f"its kernel takes no {next(iter(gained))}"):
        ops.attention(Q, K, V, scale=0.5, backend="old", **gained)
    with oprt.prefer("old"):
        np.testing.assert_array_equal(ops.attention(Q, K, V, scale=0.5, **gained), expected)


def test_a_kernel_that_takes_todays_arguments_gets_them():
    def kernel(q, k, v, mask, lengths, starts, key, out, **attributes):
        out[...] = attributes["window"] + lengths

    register("Attention", kernel)
    assert (ops.attention(Q, K, V, lengths=np.array(3), window=2, backend="old") == 5).all()
    register("Attention", lambda *arrays, window, **_: arrays[-1].fill(window + len(arrays)))
    assert (ops.attention(Q, K, V, window=2, backend="old") == 10).all()


def written_out(q, k, v):
    return ops.softmax(4 * ops.tanh(q @ k.mT)) @ v


def under_a_band(q, k, v):
    return ops.attention(q, k, v, np.tri(64, dtype=bool) & ~np.tri(64, k=-8, dtype=bool))


@pytest.mark.parametrize("function", [written_out, under_a_band])
def test_a_backend_is_offered_no_attention_with_an_argument_that_oprt_inferred(function):
    class Old(oprt.backends.Backend):
        name, device_type = "older", "cpu"

        def claims(self, node):
            if node.op.name == "Attention":
                seen.extend(filter(node.attributes.get, ["window", "score"]))
            return False

        def prepare(self, region, device):
            raise oprt.Unsupported("it only looks")

    seen, q = [], random(2, 64, 16).astype("float16")
    oprt.register_backend(Old())
    with oprt.prefer("older"):
        steps = oprt.explain(function, q, q, q).steps
    assert not seen
    assert any("Attention" in step.ops for step in steps)


def test_a_gained_float_is_looked_at_in_each_call():
    register("SoftmaxCrossEntropy", lambda logits, labels, out: out.fill(7))
    logits, labels = random(2, 3), np.array([2, 0])
    losses = -scipy.special.log_softmax(wide(logits), 1)
    with oprt.prefer("old"):
        for _ in range(2):
            assert ops.softmax_cross_entropy(logits, labels).tolist() == [7, 7]
            smoothed = ops.softmax_cross_entropy(logits, labels, label_smoothing=0.5)
            assert_close_by_norm(smoothed, (losses[[0, 1], labels] + losses.mean(1)) / 2)


def test_a_module_passes_inplace_to_an_op_that_has_that_attribute(torch):
    op = oprt.define_op("Scaled")(lambda x, *, inplace=True: x * (2 if inplace else 3))
    x = torch.ones(1)
    for given, expected in [({}, 2), ({"inplace": True}, 2), ({"inplace": False}, 3)]:
        module = oprt.torch.Activation(op, **given)
        assert (module(x).item(), x.item()) == (expected, 1)
        assert repr(module) == f"Activation(Scaled, inplace={expected == 2})"


def test_a_named_backend_makes_each_copy_of_a_batched_split():
    copied = []

    def copy(x, out):
        copied.append(x.shape)
        out[...] = x

    register("Identity", copy)
    x = random(2, 4, 3)
    parts = oprt.vmap(lambda example: ops.split(example, 2, backend="old"))(x)
    np.testing.assert_array_equal(parts, np.split(x, 2, axis=1))
    assert copied == [(2, 2, 3)] * 2


def test_rollaxis_is_traced():
    """NumPy wrote it with `transpose`, which traced values always had."""
    x = random(2, 3, 4)
    for axis, start in itertools.product(range(-3, 3), range(-3, 4)):
        rolled = oprt.jit(np.rollaxis)(x, axis, start)
        np.testing.assert_array_equal(rolled, np.rollaxis(x, axis, start), strict=True)


def run_with_a_plugin(folder, version, code):
    (info := folder / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[oprt.plugins]\nplugin = plugin")
    (folder / "plugin.py").write_text(
        f"import oprt\nOPRT_API = {version}\ndef register(): oprt.define_op('CumSum')(lambda x: -x)"
    )
    return run_python(code, PYTHONPATH=os.pathsep.join([str(folder), *sys.path]))


@pytest.mark.parametrize(
    "call", ["oprt.run_op('CumSum', x)", "oprt.Net().add('CumSum', 'x', 'y').run({'x': x})['y']"]
)
def test_an_installed_plugin_keeps_a_name_that_is_now_built_in(call, tmp_path):
    code = f"import oprt; x = [1, 2]; print({call}, oprt.ops.cumsum(x))"
    assert run_with_a_plugin(tmp_path, 1, code) == "[-1 -2] [1 3]"


def test_a_plugin_for_this_release_cannot_take_it(tmp_path):
    code = """
        import warnings, oprt
        with warnings.catch_warnings(record=True) as caught:
            print(oprt.run_op("CumSum", [1, 2]), caught[0].message)
    """
    output = run_with_a_plugin(tmp_path, 2, code)
    assert re.fullmatch(r"\[1 3\] .* the name 'CumSum' is already in use\.", output)


def test_every_name_that_was_free_is_left_to_such_plugins():
    surface = Path(__file__).with_name("0.1.0").joinpath("surface.txt").read_text(encoding="utf-8")
    built_in = {name for name in oprt.list_ops() if oprt.get_op(name).builtin}
    assert built_in - set(re.findall(r"^op (\w+)", surface, re.M)) == NEWER_NAMES


def test_such_a_name_compiles_whole_before_any_plugin_is_loaded(torch):
    code = """
        import oprt, torch
        f = torch.compile(lambda x: oprt.run_op("CumSum", x), backend="eager", fullgraph=True)
        print(f(torch.ones(2)).tolist())
    """
    assert run_python(code) == "[1.0, 2.0]"
