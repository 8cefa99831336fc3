"""Classifies images with timm's ResNet-18, written in oprt ops.

python examples/resnet.py photo.jpg [--model NAME_OR_FOLDER]

It needs the packages safetensors, huggingface_hub and pillow.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import oprt
from oprt import ops

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # Its config names ImageNet's classes, which timm's does not.


def resnet(stored: Mapping[str, Any], dtype: str) -> Callable[[Any], Any]:
    """A ResNet of basic blocks, from images (N, 3, H, W) to logits."""
    weights = {name: oprt.asarray(array, dtype) for name, array in stored.items()}
    blocks = sorted(name.removesuffix(".bn2.bias") for name in weights if ".bn2.bias" in name)

    def layer(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        w = weights[f"{conv}.weight"]
        parts = ("weight", "bias", "running_mean", "running_var")
        y = ops.conv(x, w, stride=stride, padding=w.shape[-1] // 2)
        return ops.batch_norm(y, *(weights[f"{norm}.{part}"] for part in parts))

    @oprt.jit
    def logits(images: Any) -> Any:
        x = ops.relu(layer(images.astype(dtype), "conv1", "bn1", stride=2))
        x = ops.max_pool(x, 3, stride=2, padding=1)
        for at in blocks:
            stride = 2 if f"{at}.downsample.0.weight" in weights else 1
            y = ops.relu(layer(x, f"{at}.conv1", f"{at}.bn1", stride))
            x = x if stride == 1 else layer(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = ops.relu(layer(y, f"{at}.conv2", f"{at}.bn2") + x)
        return ops.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    return logits


def prepared(photo: Path, settings: Mapping[str, Any]) -> Any:
    """The middle of the photo, at the size and scale that the model was trained on."""
    with Image.open(photo) as opened:
        upright = ImageOps.exif_transpose(opened).convert("RGB")
    margin = (1 - settings["crop_pct"]) / 2
    middle = ImageOps.fit(upright, settings["input_size"][1:], bleed=margin)
    pixels = (np.asarray(middle) / 255 - settings["mean"]) / settings["std"]
    return pixels.astype(np.float32).transpose(2, 0, 1)


def path_in(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the likeliest classes of each photo.")
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--labels", default=LABELS, help="the same, for a config with id2label")
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32"])
    arguments = parser.parse_args()
    try:
        config, labels = (
            json.loads(path_in(each, "config.json").read_bytes())
            for each in (arguments.model, arguments.labels)
        )
        if config.get("architecture") not in ("resnet18", "resnet34") or "id2label" not in labels:
            parser.error("--model must be timm's resnet18 or resnet34, and --labels have id2label.")
        images = np.stack([prepared(each, config["pretrained_cfg"]) for each in arguments.photos])
        stored = load_file(path_in(arguments.model, "model.safetensors"))
    except OSError as error:
        parser.error(str(error))
    logits = resnet(stored, arguments.dtype)(images)
    for photo, shares, classes in zip(
        arguments.photos, *ops.topk(ops.softmax(logits), 3), strict=True
    ):
        print(photo)
        for share, number in zip(shares, classes, strict=True):
            print(f"  {float(share):6.1%} {labels['id2label'][str(int(number))]}")


if __name__ == "__main__":
    main()
