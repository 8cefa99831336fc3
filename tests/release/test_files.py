"""The pickles and ONNX files that releases wrote still load, and compute what they did."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import oprt
from tests.release import samples
from tests.support import assert_close_by_norm, random, wide


def each_file(pattern):
    paths = sorted(Path(__file__).parent.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


@each_file("*.pickle")
def test_a_pickle_loads_and_gives_the_right_results(path):
    if path.stem.startswith("torch"):
        pytest.importorskip("torch")
    _, use, expected = samples.PICKLES[path.stem]
    loaded = pickle.loads(path.read_bytes())
    pickled_again = pickle.loads(pickle.dumps(loaded))
    for each in (loaded, pickled_again):
        for result, right in zip(use(each), expected, strict=True):
            assert_close_by_norm(result, np.asarray(right, np.float64), "float32")


@each_file("*.pickle")
def test_a_pickle_holds_no_bytecode(path):
    """Bytecode would tie it to one version of Python."""
    assert b"CodeType" not in path.read_bytes()


@each_file("model.onnx")
def test_an_onnx_file_loads_with_its_ops(path, device):
    model, x = oprt.onnx.load(path), random(4, 3)
    expected = np.hstack([samples.serf(wide(x) @ np.arange(6).reshape(2, 3).T, 0.5), x[:, ::-1]])
    assert_close_by_norm(model(x=x)["y"], expected, "float32")
    launched = {op for step in oprt.explain(model, x=x).steps for op in step.ops}
    assert {"Linear", "Serf", "Concat"} <= launched


def assert_computes_as_onnxruntime_does(path):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    model, feeds = oprt.onnx.load(path), {"image": samples.IMAGE, "filters": samples.FILTERS}
    results = model(feeds)
    for name, expected in zip(results, session.run(list(results), feeds), strict=True):
        np.testing.assert_allclose(results[name], expected, 1e-5, 1e-5, err_msg=name, strict=True)
    launched = {op for step in oprt.explain(model, feeds).steps for op in step.ops}
    assert {"Attention", "CumSum", "RoPE", "SoftmaxCrossEntropy", "Sort"} <= launched


def test_the_newer_ops_load_from_each_releases_file_and_from_todays(tmp_path):
    samples.save_newer_onnx_file(todays := tmp_path / "newer_ops.onnx")
    for path in [todays, *Path(__file__).parent.glob("*/newer_ops.onnx")]:
        with oprt.options(device="cpu"):
            assert_computes_as_onnxruntime_does(path)


def test_a_new_file_has_a_version_that_0_1_0_refuses(tmp_path):
    """It would stumble over the attributes that ops have gained."""
    samples.save_onnx_file(path := tmp_path / "model.onnx")
    assert {each.key: each.value for each in onnx.load(path).metadata_props} == {
        "oprt.format_version": "2"
    }
