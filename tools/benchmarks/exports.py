"""torch's default ONNX export, in which attention is written out, beside its opset-23 export."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import oprt

from .timing import Result, checked_race

PEER = "oprt, opset 23"
LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "use_cache": False}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4}


class HiddenStates(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any = None) -> Any:
        return self.model(ids, attention_mask=mask).last_hidden_state


def loaded(model: Any, inputs: list[Any], opset: int | None) -> Any:
    """Exporting runs on fake tensors, so the sizes cost nothing."""
    export = torch.onnx.export(model, tuple(inputs), opset_version=opset, verbose=False)
    return oprt.onnx.load(export.model_proto)


def _run(model: Any, inputs: list[Any]) -> Any:
    (result,) = model(dict(zip(model.input_names, inputs, strict=True))).values()
    return result


@dataclass(frozen=True)
class Export:
    work: str
    kind: str
    config: dict[str, Any]
    batch: int
    length: int
    pads: bool = False

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        import transformers

        kind = getattr(transformers, self.kind)
        config = kind.config_class(**{"num_hidden_layers": 6, "vocab_size": 4096} | self.config)
        model = HiddenStates(kind(config)).half().eval()
        inputs = [torch.randint(config.vocab_size, (self.batch, self.length))]
        if self.pads:
            lengths = torch.randint(self.length // 2, self.length, (self.batch, 1))
            inputs.append((torch.arange(self.length) < lengths).long())
        exports = {"oprt": loaded(model, inputs, None), PEER: loaded(model, inputs, 23)}

        model, inputs = model.to(device), [x.to(device) for x in inputs]
        contenders = {name: partial(_run, each, inputs) for name, each in exports.items()}
        contenders["eager"] = partial(model, *inputs)
        expected = copy.deepcopy(model).float()(*inputs)
        times = checked_race(
            contenders, expected, eager=model(*inputs), others={PEER: expected}, calls=5, rounds=5
        )
        yield Result(f"{self.work}, from the default export", times, PEER, 1.05)


EXPORTS = [
    Export("BERT", "BertModel", {}, 32, 512),
    Export("BERT with a padding mask", "BertModel", {}, 32, 512, pads=True),
    Export("Llama", "LlamaModel", LLAMA, 8, 2048),
    Export("Llama with a padding mask", "LlamaModel", LLAMA, 8, 2048, pads=True),
]
