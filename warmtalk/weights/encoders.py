"""Loading the text, image and audio encoders from the published files into transformers' models, and the VAE."""

import math
import re

import torch
from torch import nn
from transformers import CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel, Wav2Vec2Config, Wav2Vec2Model

from warmtalk.errors import WeightsError
from warmtalk.model.audio import AudioEncoder
from warmtalk.model.image import MEAN, STD, ImageEncoder
from warmtalk.model.text import TextEncoder
from warmtalk.model.vae import Vae
from warmtalk.weights import layout
from warmtalk.weights.offload import stream_when_called
from warmtalk.weights.parts import UNUSED_BY_CLIP, UNUSED_BY_WAV2VEC2
from warmtalk.weights.spellings import CLIP, UMT5, WAV2VEC2, respell
from warmtalk.weights.tensors import Weights, assign, fill

CLIP_HEAD_WIDTH = 80
TOKEN_EMBEDDING = "token_embedding.weight"


def load_text_encoder(weights: Weights, device: torch.device, dtype: torch.dtype) -> TextEncoder:
    tensors = weights.tensors(layout.TEXT_ENCODER)
    vocabulary, width = tensors.shape(TOKEN_EMBEDDING)
    buckets, heads = tensors.shape("blocks.0.pos_embedding.embedding.weight")
    config = UMT5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=tensors.shape("blocks.0.attn.q.weight")[0] // heads,
        d_ff=tensors.shape("blocks.0.ffn.fc1.weight")[0],
        num_layers=tensors.count("blocks"),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
        feed_forward_proj="gated-gelu",
        layer_norm_epsilon=1e-6,
    )
    with torch.device("meta"):
        model = UMT5EncoderModel(config)
    del model.shared, model.encoder.embed_tokens
    embeddings = tensors.read(TOKEN_EMBEDDING).to(device if device.type == "meta" else "cpu", dtype, copy=True)
    tokenizer = weights.tokenizer()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    fill(model, tensors, device, dtype, UMT5, unused=f"{TOKEN_EMBEDDING}$")
    encoder = TextEncoder(tokenizer, embeddings, model)
    stream_when_called(model, encoder.layers, device)
    return encoder


def load_image_encoder(weights: Weights, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
    tensors = weights.tensors(layout.IMAGE_ENCODER)
    width, _, patch, _ = tensors.shape("visual.patch_embedding.weight")
    positions = tensors.shape("visual.pos_embedding")[1]
    layers = tensors.count("visual.transformer") - 1
    config = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=tensors.shape("visual.transformer.0.mlp.0.weight")[0],
        num_hidden_layers=layers,
        num_attention_heads=width // CLIP_HEAD_WIDTH,
        image_size=patch * math.isqrt(positions - 1),
        patch_size=patch,
        hidden_act="gelu",
        layer_norm_eps=1e-5,
    )
    with torch.device("meta"):
        model = CLIPVisionModel(config)
    tower = getattr(model, "vision_model", model)
    tower.post_layernorm = nn.Identity()  # it serves only the pooled output

    wanted = {name: (respell(name, CLIP), value.shape) for name, value in model.state_dict().items()}
    tensors.require(
        {source: _published_shape(source, shape) for source, shape in wanted.values()},
        unused=rf"{UNUSED_BY_CLIP}|visual\.transformer\.{layers}\.",
    )
    state = {}
    for name, (source, shape) in wanted.items():
        value = tensors.read(source)
        if third := re.search(r"\.([qkv])_proj\.", name):
            value = value.chunk(3)["qkv".index(third[1])]
        state[name] = value.reshape(shape).to(device, dtype)
    tower.embeddings.position_ids = torch.arange(positions, device=device)[None]  # a buffer that no file holds
    mean, std = torch.tensor([MEAN, STD], device=device)[..., None, None]
    encoder = ImageEncoder(assign(model, state), mean, std)
    stream_when_called(model, encoder.layers, device)
    return encoder


def _published_shape(name: str, shape: torch.Size) -> tuple[int, ...]:
    if "to_qkv" in name:
        return (3 * shape[0], *shape[1:])
    return (1,) * (3 - len(shape)) + tuple(shape) if name.endswith("_embedding") else tuple(shape)


def load_audio_encoder(weights: Weights, device: torch.device) -> AudioEncoder:
    # With no masking there is no mask embedding to load.
    config = Wav2Vec2Config.from_dict(
        weights.config(layout.AUDIO_CONFIG) | {"mask_time_prob": 0.0, "mask_feature_prob": 0.0},
        attn_implementation="sdpa",
    )
    if config.feat_extract_norm != "group" or config.do_stable_layer_norm:
        raise WeightsError(f"{layout.AUDIO_CONFIG} does not describe the base form of wav2vec2.")
    with torch.device("meta"):
        model = Wav2Vec2Model(config)
    tensors = weights.tensors(layout.AUDIO_ENCODER)
    return AudioEncoder(fill(model, tensors, device, torch.float32, WAV2VEC2, UNUSED_BY_WAV2VEC2))


def load_vae(weights: Weights, device: torch.device) -> Vae:
    tensors = weights.tensors(layout.VAE)
    with torch.device("meta"):
        vae = Vae(tensors.shape("encoder.conv1.weight")[0])
    return fill(vae, tensors, device, torch.float32)
