"""What self-attention sees in a trained model. Random weights have none of its outliers, offsets or sharp heads."""

import math

import torch
import torch.nn.functional as F
from PIL import Image

from warmtalk.model.layers import HEAD_WIDTH

MODEL = "facebook/dinov2-small"


@torch.no_grad()
def trained_activations(picture):
    """q, k and v of every layer, as bf16 [layers, 3, tokens, heads, 64]. Raises `OSError` with no hub."""
    from transformers import BitImageProcessor, Dinov2Model

    model, outputs = Dinov2Model.from_pretrained(MODEL), []
    for name, module in model.named_modules():
        if name.endswith(("query", "key", "value")):
            module.register_forward_hook(lambda _, __, output, name=name: outputs.append((name, output[0])))
    model(**BitImageProcessor.from_pretrained(MODEL)(Image.open(picture).convert("RGB"), return_tensors="pt"))
    qkv = torch.stack(
        [torch.stack([y for name, y in outputs if name.endswith(part)]) for part in ("query", "key", "value")], 1
    )
    return qkv.unflatten(-1, (model.config.num_attention_heads, -1)).bfloat16()


def widened(qkv):
    """One layer's q, k and v at our head width, with the same scores."""
    q, k, v = F.pad(qkv, (0, HEAD_WIDTH - qkv.shape[-1]))
    return q * math.sqrt(HEAD_WIDTH / qkv.shape[-1]), k, v
