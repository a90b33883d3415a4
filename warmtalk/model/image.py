"""The picture's encoder, CLIP ViT-H/14 up to its last block but one."""

import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CLIPVisionConfig, CLIPVisionModel

from warmtalk.weights import layout
from warmtalk.weights.tensors import Weights, assign, respell

CLIP_HEAD_WIDTH = 80
MEAN = (0.48145466, 0.4578275, 0.40821073)
DEVIATION = (0.26862954, 0.26130258, 0.27577711)

_PUBLISHED_SPELLING = {
    r"^(vision_model\.)?": "visual.",  # transformers 5 has dropped the prefix
    r"embeddings\.class_embedding": "cls_embedding",
    r"embeddings\.position_embedding\.weight": "pos_embedding",
    r"embeddings\.patch_embedding": "patch_embedding",
    r"pre_layrnorm": "pre_norm",
    r"encoder\.layers": "transformer",
    r"layer_norm": "norm",
    r"self_attn\.[qkv]_proj": "attn.to_qkv",
    r"self_attn\.out_proj": "attn.proj",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
}


@dataclass(frozen=True)
class ImageEncoder:
    model: CLIPVisionModel
    mean: Tensor
    deviation: Tensor

    def __call__(self, picture: Tensor) -> Tensor:
        """A class row and a row for each patch, for a picture [3, height, width] in -1..1."""
        side = self.model.config.image_size
        squashed = F.interpolate(picture[None], (side, side), mode="bicubic", align_corners=False)
        pixels = (squashed * 0.5 + 0.5 - self.mean) / self.deviation
        return self.model(pixels.to(self.model.dtype)).last_hidden_state[0]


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

    wanted = {name: (respell(name, _PUBLISHED_SPELLING), value.shape) for name, value in model.state_dict().items()}
    tensors.require(
        {source: _published_shape(source, shape) for source, shape in wanted.values()},
        unused=rf"textual\.|log_scale|visual\.(head|post_norm|transformer\.{layers}\.)",
    )
    state = {}
    for name, (source, shape) in wanted.items():
        value = tensors.read(source)
        if third := re.search(r"\.([qkv])_proj\.", name):
            value = value.chunk(3)["qkv".index(third[1])]
        state[name] = value.reshape(shape).to(device, dtype)
    tower.embeddings.position_ids = torch.arange(positions, device=device)[None]  # a buffer that no file holds
    mean, deviation = torch.tensor([MEAN, DEVIATION], device=device)[..., None, None]
    return ImageEncoder(assign(model, state), mean, deviation)


def _published_shape(name: str, shape: torch.Size) -> tuple[int, ...]:
    if "to_qkv" in name:
        return (3 * shape[0], *shape[1:])
    return (1,) * (3 - len(shape)) + tuple(shape) if name.endswith("_embedding") else tuple(shape)
