"""Stock models from transformers and timm, made small, with their inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support import import_model_library

BATCH, LENGTH, VOCABULARY, WIDTH = 4, 24, 96, 64
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": WIDTH,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
for _side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 128}


def tokens():
    return {"input_ids": torch.randint(3, VOCABULARY, (BATCH, LENGTH))}


def labelled():
    return (inputs := tokens()) | {"labels": inputs["input_ids"].clone()}


def padded():
    mask = torch.arange(LENGTH) < torch.tensor([LENGTH, 17, 9, 2])[:, None]
    ids = tokens()["input_ids"] * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def classified():
    return padded() | {"labels": torch.randint(2, (BATCH,))}


def pictures(size=32):
    return {"pixel_values": torch.randn(BATCH, 3, size, size)}


def captioned():
    return tokens() | pictures() | {"return_loss": True}


def speech():
    return {"input_features": torch.randn(BATCH, 16, 32), "labels": tokens()["input_ids"]}


@dataclass(frozen=True)
class Architecture:
    build: Callable  # Gives the model and its keyword arguments.
    routes: bool = False  # Rounding to 16 bits may send a token to another expert.


def without_dropout(config):
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
        elif name.endswith("_config") and value is not None:
            without_dropout(value)
    return config


def hub(name, inputs, settings, *, routes=False, attention=None, **more):
    def build():
        kind = getattr(import_model_library("transformers"), name)
        config = kind.config_class(**settings | more, attn_implementation=attention)
        config.use_cache = False
        model = kind(without_dropout(config))
        # Or GPT-2 warns that it assumes this, and the warning breaks Dynamo's graph.
        model.loss_type = model.loss_type or "ForCausalLM"
        return model, inputs()

    return Architecture(build, routes)


def timm(name, size=32, memory_format=torch.contiguous_format, **settings):
    def build():
        model = getattr(import_model_library("timm").models, name)(num_classes=10, **settings)
        x = torch.randn(2 * BATCH, 3, size, size).contiguous(memory_format=memory_format)
        return model.to(memory_format=memory_format), {"x": x}

    return Architecture(build)


GPT2 = {key: value for key, value in SMALL.items() if key != "intermediate_size"}
EXPERTS = GQA | {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
T5 = {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 16, "d_ff": 128, "num_layers": 1}
TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": 4}

ARCHITECTURES = {
    "llama": hub("LlamaForCausalLM", labelled, GQA),
    "llama-padded": hub("LlamaForCausalLM", padded, GQA),
    "llama-eager": hub("LlamaForCausalLM", padded, GQA, attention="eager"),
    "gpt2": hub("GPT2LMHeadModel", labelled, GPT2),
    "gpt2-eager": hub("GPT2LMHeadModel", padded, GPT2, attention="eager"),
    "mistral": hub("MistralForCausalLM", labelled, GQA, sliding_window=8),
    "qwen3": hub("Qwen3ForCausalLM", padded, GQA),
    "gemma2": hub(
        "Gemma2ForCausalLM",
        labelled,
        GQA,
        attention="eager",
        sliding_window=8,
        query_pre_attn_scalar=16,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "phi": hub("PhiForCausalLM", labelled, SMALL),
    "gpt-neox": hub("GPTNeoXForCausalLM", padded, SMALL),
    "gptj": hub("GPTJForCausalLM", labelled, GPT2, rotary_dim=8),
    "opt": hub("OPTForCausalLM", padded, GPT2, ffn_dim=128, word_embed_proj_dim=32),
    "bloom": hub("BloomForCausalLM", padded, GPT2),
    "falcon": hub("FalconForCausalLM", labelled, GPT2),
    "mixtral": hub("MixtralForCausalLM", labelled, EXPERTS, routes=True, num_local_experts=4),
    "olmoe": hub(
        "OlmoeForCausalLM",
        padded,
        EXPERTS,
        routes=True,
        num_experts=4,
        experts_implementation="eager",
    ),
    "bert": hub("BertForMaskedLM", padded, SMALL),
    "bert-eager": hub("BertForSequenceClassification", classified, SMALL, attention="eager"),
    "roberta": hub("RobertaForSequenceClassification", classified, SMALL),
    "deberta": hub(
        "DebertaV2ForMaskedLM",
        padded,
        SMALL,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    "modernbert": hub("ModernBertForMaskedLM", padded, SMALL, local_attention=8),
    "t5": hub("T5ForConditionalGeneration", padded, T5, num_heads=4, decoder_start_token_id=0),
    "bart": hub("BartForConditionalGeneration", padded, SEQ2SEQ),
    "whisper": hub(
        "WhisperForConditionalGeneration", speech, SEQ2SEQ, num_mel_bins=16, max_source_positions=16
    ),
    "clip": hub("CLIPModel", captioned, {"text_config": SMALL, "vision_config": VISION}),
    "vit": hub("ViTForImageClassification", pictures, VISION),
    "dinov2": hub("Dinov2Model", lambda: pictures(48), VISION),
    "timm-vit": timm("vit_tiny_patch16_224", **TINY_VIT),
    "swin": timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=32,
        depths=(2, 1),
        num_heads=(2, 4),
        drop_path_rate=0.0,
    ),
    "convnext": timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
    "resnet": timm("resnet10t", 64, channels=(16, 16, 32, 32)),
    "resnet-channels-last": timm("test_resnet", 64, torch.channels_last),
    "efficientnet": timm("test_efficientnet", 64),
    "efficientnet-group-norm": timm("test_efficientnet_gn", 64, torch.channels_last),
    "mobilenetv3": timm("mobilenetv3_small_050", 64),
    "mixer": timm("MlpMixer", img_size=32, patch_size=8, num_blocks=2, embed_dim=WIDTH),
    "poolformer": timm("MetaFormer", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
}
