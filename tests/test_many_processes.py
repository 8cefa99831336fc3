"""Pickling, and the engines that spread work over processes."""

import copy
import pickle
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import oprt
from oprt import nn, ops
from tests.support import ROOT, random, run_python


@oprt.define_op("PickledSquare")
def square(x):
    return x * x


@oprt.jit
def loss(x):
    return square(ops.elu(x)).sum()


def test_what_a_module_defines_pickles_as_its_name():
    for each in (square, loss, ops.elu):
        assert pickle.loads(pickle.dumps(each)) is each
        assert copy.deepcopy(each) is each


SCRIPT = """
    import numpy as np, oprt, pickle, sys
    from oprt import nn, ops
    TABLE = np.array([1.0, 2, 3], "float32")

    @oprt.define_op("Steep")
    def steep(x, *, slope: float = 2.0):
        return x * slope * TABLE

    @steep.define_gradient
    def _(x, dy, *, slope):
        return -steep(dy, slope=slope)

    @oprt.jit
    def _(x):
        return steep(x).sum()

    net = oprt.Net().add("Steep", "x", "y", slope=1.0)
    net.add_gradient_ops("y")
    things = steep, oprt.get_op("SteepGradient"), _, oprt.jit(oprt.vmap(oprt.grad(_))), net
    _(TABLE), net.run({"x": TABLE})  # Now they have plans, which must stay behind.
    open(%r, "wb").write(pickle.dumps(things, 2))  # The protocol of torch.save.
"""


def test_what_a_script_defines_travels_whole(device, tmp_path):
    run_python(SCRIPT % str(file := tmp_path / "things"), OPRT_DEVICE=device)
    contents = file.read_bytes()
    assert len(contents) < 20_000
    steep, gradient, total, gradients, net = pickle.loads(contents)
    x = np.ones(3, "float32")
    assert steep(x, slope=3.0).tolist() == [3, 6, 9]
    assert gradient(x, x).tolist() == gradients(x[None])[0].tolist() == [-2, -4, -6]
    assert total(x) == 12
    assert net.run({"x": x}, "x_grad")["x_grad"].tolist() == [-1, -2, -3]


def test_a_jitted_layer_is_copied_with_its_parameters(device):
    jitted, x = oprt.jit(nn.Sequential(nn.FusedLinear(4, 3, "Mish"), nn.Elu(0.5))), random(2, 4)
    for other in (copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))):
        assert other is not jitted
        np.testing.assert_array_equal(np.asarray(other(x)), np.asarray(jitted(x)))


def difference_printed_by(example):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / example], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return float(re.search(r"largest difference .*: (\S+)", done.stdout)[1])


def test_a_dask_cluster(device, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("OPRT_DEVICE", device)
    assert difference_printed_by("dask_cluster.py") < 1e-5


def test_distributed_data_parallel(device, torch, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert difference_printed_by("data_parallel.py") < 1e-5


def test_the_transformer_follows_its_plain_twin(device, torch):
    ours, theirs = runpy.run_path(str(ROOT / "examples/transformer.py"))["compare"](60, device)
    np.testing.assert_allclose(ours, theirs, 0.01)
    assert ours[-1] < 0.5 * ours[0]
