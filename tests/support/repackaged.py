"""Stand-in weights as ComfyUI's and Kijai's files hold them. Their names do not come from the loader's table."""

import json
import re

import torch
from safetensors.torch import save_file

from warmtalk.weights import layout
from warmtalk.weights.stand_in import StandIn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

_UMT5_LAYERS = {
    "norm1": "0.layer_norm",
    "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
    **{f"attn.{each}": f"0.SelfAttention.{each}" for each in "qkvo"},
    "norm2": "1.layer_norm",
    "ffn.gate.0": "1.DenseReluDense.wi_0",
    "ffn.fc1": "1.DenseReluDense.wi_1",
    "ffn.fc2": "1.DenseReluDense.wo",
}
_CLIP_LAYERS = {
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "attn.proj": "self_attn.out_proj",
    "mlp.0": "mlp.fc1",
    "mlp.2": "mlp.fc2",
}


def tiny(path):
    tensors = StandIn("tiny", torch.device("cpu")).tensors(path)
    return {name: tensors.read(name) for name in tensors.shapes}


def save(state, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}, path, metadata
    )
    return path


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def cast(state, dtype):
    return {name: value.to(dtype) for name, value in state.items()}


def transformers_umt5(state):
    result = {"shared.weight": state["token_embedding.weight"], "encoder.final_layer_norm.weight": state["norm.weight"]}
    for name, value in state.items():
        if match := re.fullmatch(r"blocks\.(\d+)\.(.+)\.weight", name):
            result[f"encoder.block.{match[1]}.layer.{_UMT5_LAYERS[match[2]]}.weight"] = value
    return result


def transformers_clip(state):
    tower = {
        "embeddings.class_embedding": state["visual.cls_embedding"][0, 0],
        "embeddings.position_embedding.weight": state["visual.pos_embedding"][0],
        "embeddings.patch_embedding.weight": state["visual.patch_embedding.weight"],
        "embeddings.position_ids": torch.arange(257)[None],
    }
    for kind in ("weight", "bias"):
        tower[f"pre_layrnorm.{kind}"] = state[f"visual.pre_norm.{kind}"]
        tower[f"post_layernorm.{kind}"] = state[f"visual.post_norm.{kind}"]
    for name, value in state.items():
        if match := re.fullmatch(r"visual\.transformer\.(\d+)\.(.+)\.(weight|bias)", name):
            block, layer, kind = match.groups()
            layers = [f"self_attn.{each}_proj" for each in "qkv"] if layer == "attn.to_qkv" else [_CLIP_LAYERS[layer]]
            for each, rows in zip(layers, value.chunk(len(layers)), strict=True):
                tower[f"encoder.layers.{block}.{each}.{kind}"] = rows
    return prefixed(tower, "vision_model.") | {"visual_projection.weight": state["visual.head"].T}


def bare_wav2vec2(state):
    """As `Wav2Vec2Model` saves it today: no prefix, no pretraining heads, and the weight norm's newer names."""
    renamed = {
        re.sub("weight_[gv]$", lambda it: f"parametrizations.weight.original{'gv'.index(it[0][-1])}", name): value
        for name, value in state.items()
    }
    return {name.removeprefix("wav2vec2."): value for name, value in renamed.items() if name.startswith("wav2vec2.")}


def is_linear(name, value):
    return value.ndim == 2 and name.endswith(".weight") and not re.search("embedding|shared|attention_bias", name)


def quantise(value, dtype):
    scale = value.float().abs().max() / torch.finfo(dtype).max
    return (value.float() / scale).to(dtype), scale


def scaled(state, dtype=E4M3, spelling="scale_weight"):
    """With its linear layers in scaled FP8, in the older spelling, the newer `weight_scale`, or quanto's `_scale`."""
    result = {"scaled_fp8": torch.zeros(2, dtype=dtype)} if spelling == "scale_weight" else {}
    for name, value in state.items():
        if not is_linear(name, value):
            result[name] = value
            continue
        layer, (values, scale) = name.removesuffix(".weight"), quantise(value, dtype)
        if spelling == "_scale":
            result |= {f"{name}._data": values, f"{name}._scale": scale}
        else:
            result |= {name: values, f"{layer}.{spelling}": scale}
        if spelling == "weight_scale":
            result[f"{layer}.comfy_quant"] = description(format=str(dtype).removeprefix("torch."))
    return result


def description(**options):
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)


def dequantised(state, dtype=E4M3):
    """The values that `scaled` stores, in fp32."""
    rounded = {name: quantise(value, dtype) for name, value in state.items() if is_linear(name, value)}
    return state | {name: values.float() * scale for name, (values, scale) in rounded.items()}


def comfyui_files():
    """Each part with its values unchanged, by its misleading place in ComfyUI's models folder."""
    tokenizer = {"spiece_model": torch.arange(200, dtype=torch.uint8)}
    return {
        "vae/sdxl_vae.safetensors": prefixed(tiny(layout.DIT), "model.diffusion_model."),
        "model_patches/multi.safetensors": tiny(layout.SINGLE_ADAPTER),
        "model_patches/single.safetensors": tiny(layout.MULTI_ADAPTER),
        "loras/old/anime.safetensors": transformers_umt5(tiny(layout.TEXT_ENCODER)) | tokenizer,
        "text_encoders/t5xxl.sft": transformers_clip(tiny(layout.IMAGE_ENCODER)),
        "diffusion_models/download (1)": prefixed(tiny(layout.VAE), "model."),
        "clip_vision/clip_vision_h.safetensors": bare_wav2vec2(tiny(layout.AUDIO_ENCODER)),
        "checkpoints/flux.safetensors": tiny(layout.LORA),
    }
