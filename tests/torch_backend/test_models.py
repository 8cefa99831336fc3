"""Stock models through the backend, against eager torch: bfloat16 on a GPU, and else float32."""

import collections

import pytest
import torch

from tests.torch_backend.architectures import ARCHITECTURES
from tests.torch_backend.judging import assert_like_eager, shaken, skip_unless_wanted
from tests.torch_backend.support import compiled

QUICK = {"llama-padded", "gpt2", "bert", "vit", "resnet"}
# What torch runs, and how many programs that leaves. Each of the other models is one program.
PARTS = {
    "dinov2": ({"interpolate": 1}, 2),  # In 16 bits, a cast comes before that.
    "bloom": ({"autograd_function_apply": 2}, 3),
}
# They branch on data, to skip a layer or an expert, and Dynamo ends a graph there.
BRANCHING = {"opt", "bart", "whisper", "olmoe"}


def built(name):
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name].build()
    return shaken(model), inputs


def dtype_for(name, device):
    return torch.float32 if device == "cpu" or ARCHITECTURES[name].routes else torch.bfloat16


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_training_step_has_eagers_results_gradients_and_buffers(name, device):
    skip_unless_wanted(device, is_quick=name in QUICK)
    model, inputs = built(name)
    report = assert_like_eager(model.train(), (), inputs, dtype_for(name, device), device)
    left = collections.Counter(step.name for step in report.left_to_torch)
    if name in BRANCHING:
        assert not left
        assert 0 < len(report.programs) <= len(report.graphs)
    else:
        theirs, most_programs = PARTS.get(name, ({}, 1))
        assert left == theirs
        assert 0 < len(report.programs) <= most_programs


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "swin", "mobilenetv3"])
def test_inference_has_eagers_results(name, device):
    skip_unless_wanted(device, is_quick=name == "llama")
    model, inputs = built(name)
    with torch.no_grad():
        assert_like_eager(model.eval(), (), inputs, dtype_for(name, device), device)


@pytest.mark.parametrize(("name", "cache"), [("llama", "static"), ("gpt2", "dynamic")])
def test_generation_with_a_cache_has_eagers_logits(name, cache, device):
    skip_unless_wanted(device, is_quick=False)
    model, inputs = built(name)
    model, prompts = model.to(device).eval(), inputs["input_ids"][:2, :6].to(device)
    mask = torch.ones_like(prompts)
    mask[1, :2] = 0

    def logits():
        generated = model.generate(
            prompts,
            attention_mask=mask,
            max_new_tokens=4,
            min_new_tokens=4,
            use_cache=True,
            cache_implementation=cache,
            disable_compile=True,  # On a GPU it would call Inductor for a static cache.
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(generated.logits)

    expected = logits()
    model.forward = compiled(model.forward, fullgraph=True)
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=1e-4)
