"""Models of transformers and timm, unchanged, with seeded weights and about 16,000 tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from .cases import Tensors
from .workloads import WHOLE, FirstCall, Workload

DEPTH = 8
Made = tuple[nn.Module, Tensors]


class Decoder(nn.Module):
    """Its logits, or in training its own loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any) -> Any:
        if self.training:
            return self.model(ids, labels=ids, use_cache=False).loss
        return self.model(ids, use_cache=False).logits


class Encoder(nn.Module):
    """Its last hidden state, or in training the squared error of that."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, target: Any, *inputs: Any) -> Any:
        y = self.model(*inputs)
        y = y if isinstance(y, torch.Tensor) else y.last_hidden_state
        return F.mse_loss(y.float(), target.float()) if self.training else y


def _stock(name: str, config: dict[str, Any], **options: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**{"num_hidden_layers": DEPTH} | config), **options)


def decoder(name: str, *, training: bool, batch: int, length: int, **config: Any) -> Made:
    model = _stock(name, config)
    return Decoder(model).train(training), [torch.randint(model.config.vocab_size, (batch, length))]


def bert(*, training: bool, batch: int, length: int, pads: bool = False, **config: Any) -> Made:
    model = _stock("BertModel", config, add_pooling_layer=False)
    target = torch.randn(batch, length, model.config.hidden_size)
    inputs = [target, torch.randint(model.config.vocab_size, (batch, length))]
    if pads:
        inputs.append(
            (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()
        )
    return Encoder(model).train(training), inputs


def vit(*, training: bool, batch: int, in_timm: bool = False, **sizes: Any) -> Made:
    model = _stock("ViTModel", sizes, add_pooling_layer=False)
    config, side = model.config, model.config.image_size
    if in_timm:
        from timm.models import VisionTransformer

        model = VisionTransformer(
            side,
            num_classes=0,
            global_pool="",
            embed_dim=config.hidden_size,
            depth=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
        )
    target = torch.randn(batch, (side // config.patch_size) ** 2 + 1, config.hidden_size)
    return Encoder(model).train(training), [target, torch.randn(batch, 3, side, side)]


def _sizes(width: int, inner: int, heads: int, kv_heads: int, words: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
    }


LLAMA = partial(
    decoder, "LlamaForCausalLM", batch=8, length=2048, **_sizes(1024, 2816, 16, 4, 32_000)
)
QWEN2 = partial(
    decoder, "Qwen2ForCausalLM", batch=16, length=1000, **_sizes(896, 4864, 14, 2, 48_000)
)
GPT2_WITH_DROPOUT = partial(decoder, "GPT2LMHeadModel", batch=16, length=1024)
GPT2 = partial(GPT2_WITH_DROPOUT, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
BERT_WITH_DROPOUT = partial(bert, batch=32, length=512)
BERT = partial(BERT_WITH_DROPOUT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
VIT = partial(vit, batch=80)
MODELS = {"Llama": LLAMA, "GPT-2": GPT2, "BERT": BERT, "ViT": VIT}
OTHERS = {
    "BERT with a padding mask": partial(BERT, pads=True),
    "Qwen2": QWEN2,
    "timm's ViT": partial(VIT, in_timm=True),
}


def training(name: str, make: Any, **how: Any) -> Workload:
    return Workload(f"{name}, both ways", partial(make, training=True), trains=True, **how)


def inference(name: str, make: Any, **how: Any) -> Workload:
    return Workload(f"{name}, inference", partial(make, training=False), calls=8, **how)


TRAINING = [
    training(name, make, bar=0.92 if make.func is decoder else 1, memory_bar=1.05)
    for name, make in MODELS.items()
]
INFERENCE = [inference(name, make, bar=1, memory_bar=1.05) for name, make in MODELS.items()]
FIRST_CALLS = [FirstCall(each) for each in TRAINING + INFERENCE]
REDUCE_OVERHEAD = [
    replace(
        inference("BERT at batch 1, reduce-overhead", partial(BERT, batch=1, length=128)),
        mode="reduce-overhead",
        peers=(WHOLE,),
        calls=50,
        bar=0.9,
    )
]
UNTUNED = [
    training("GPT-2 with dropout", GPT2_WITH_DROPOUT, is_random=True),
    training("BERT with dropout", BERT_WITH_DROPOUT, is_random=True),
    training("GPT-2 in float32 under autocast", GPT2, dtype=torch.float32, autocasts=True),
    *(each(name, make) for name, make in OTHERS.items() for each in (training, inference)),
]
