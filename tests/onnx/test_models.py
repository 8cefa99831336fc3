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
from tests.onnx.support import in_onnxruntime  # noqa: E402
from tests.support import plan_on_gpu, spec  # noqa: E402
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


def planned(name, dtype, dynamo=False):
    proto, feeds = exported(name, dynamo, dtype)
    model = oprt.onnx.load(proto)
    specs = [spec(*x.shape, dtype=x.dtype.name) for x in feeds.values()]
    return plan_on_gpu(lambda *inputs: model(dict(zip(feeds, inputs, strict=True))), *specs)
