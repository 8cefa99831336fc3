"""Small models with seeded weights, through both of torch's exporters, against onnxruntime."""

import functools
import io
import warnings

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import oprt  # noqa: E402
from oprt.arrays.tensor import allocate  # noqa: E402
from oprt.graph.closure import Closure  # noqa: E402
from oprt.graph.tracer import wrap_all  # noqa: E402
from oprt.planner.constant_folding import folded  # noqa: E402
from oprt.planner.plan import Plan  # noqa: E402
from oprt.planner.steps import Target  # noqa: E402
from oprt.runtime.program import record_on  # noqa: E402
from oprt.specs import ArraySpec  # noqa: E402
from tests.onnx.support import in_onnxruntime  # noqa: E402
from tests.support import HOPPER, spec  # noqa: E402
from tests.torch_backend.architectures import ARCHITECTURES  # noqa: E402


class UNet(nn.Module):
    """It goes up in each of the three usual ways."""

    def __init__(self):
        super().__init__()
        norms = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), norm, nn.ReLU())
            for channels, norm in zip((3, 8, 8), norms, strict=True)
        )
        ways = nn.Upsample(scale_factor=2, mode="bilinear"), nn.Upsample(scale_factor=2)
        self.up = nn.ModuleList([*ways, nn.ConvTranspose2d(8, 8, 2, 2)])
        self.join = nn.ModuleList(nn.Conv2d(16, 8, 3, padding=1) for _ in self.up)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([up(x), skips.pop()], 1)).relu()
        return x


class Logits(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return getattr(result, "logits", result)


@functools.cache
def exported(name, dynamo, dtype=torch.float32):
    torch.manual_seed(0)
    if name == "unet":
        model, inputs = UNet(), {"x": torch.randn(2, 3, 16, 24)}
    else:
        model, inputs = ARCHITECTURES[name].build()
    if (ids := inputs.pop("labels", None)) is not None:
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
    for vector in model.state_dict().values():
        if vector.ndim == 1:  # Fresh scales, biases and statistics are 0 or 1, and hide mistakes.
            vector += 0.2 * torch.rand_like(vector)
    net = Logits(model, list(inputs)).eval().to(dtype)
    arguments = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs.values())
    how = {"input_names": list(inputs), "output_names": ["y"], "dynamo": dynamo, "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            pytest.importorskip("onnxscript")
            proto = torch.onnx.export(net, arguments, **how).model_proto
        else:
            torch.onnx.export(net, arguments, file := io.BytesIO(), **how)
            proto = onnx.load_from_string(file.getvalue())
    return proto, {key: x.numpy() for key, x in zip(inputs, arguments, strict=True)}


MODELS = "resnet", "mobilenetv3", "efficientnet", "convnext", "vit", "unet", "whisper"
BY_DYNAMO = "convnext", "unet", "whisper"  # It takes seconds, and these have the others' ops.


@pytest.mark.parametrize(
    ("name", "dynamo"), [*((name, False) for name in MODELS), *((name, True) for name in BY_DYNAMO)]
)
def test_an_export_matches_onnxruntime(name, dynamo):
    proto, feeds = exported(name, dynamo)
    expected = in_onnxruntime(proto, feeds)["y"]
    bound = 1e-5 * abs(expected).max()
    assert abs(expected[0] - expected[1]).max() > 100 * bound
    np.testing.assert_allclose(oprt.onnx.load(proto)(feeds)["y"], expected, 0, bound, strict=True)


def launches(name, dtype):
    """On a Hopper. Constants are folded as at a first call, but only their layouts are made."""
    proto, feeds = exported(name, False, dtype)
    model, target = oprt.onnx.load(proto), Target(HOPPER)
    specs = [spec(*x.shape, dtype=x.dtype.name) for x in feeds.values()]
    graph, captured = record_on(
        specs, lambda *xs: [model(dict(zip(feeds, wrap_all(xs), strict=True)))["y"]], Closure()
    )
    constants = [each.array for each in captured.values()]

    def run(once, layouts):
        plan = Plan(once, [each._spec.layout for each in constants], layouts, target)
        return [allocate(ArraySpec(y.shape, y.dtype, own, "cpu"), None) for y, own in plan.outputs]

    def layouts_with(tensors):
        return [each.layout for each in (*(x._spec for x in tensors), *specs)]

    def fold(graph):
        graph, kept = folded(graph, constants, run, target.layouts_wanted)
        return graph, layouts_with(kept)

    return Plan(graph, layouts_with(constants), None, target, fold).steps


def test_a_resnets_weights_biases_relus_and_residuals_take_no_launch_of_their_own():
    nodes = exported("resnet", False, torch.float16)[0].graph.node
    layers = [node for node in nodes if node.op_type.endswith(("Conv", "Pool", "Gemm"))]
    assert len(launches("resnet", torch.float16)) == 1 + len(layers)  # One makes x channels-last.
