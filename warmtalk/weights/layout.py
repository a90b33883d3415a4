"""Where the published files lie in a weights folder, and which tensors each holds. Importable without torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal

from warmtalk.config import workspace

WAN = "Wan2.1-I2V-14B-480P"
DIT_CONFIG = f"{WAN}/config.json"
DIT = f"{WAN}/diffusion_pytorch_model.safetensors.index.json"
TEXT_ENCODER = f"{WAN}/models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER = f"{WAN}/google/umt5-xxl/tokenizer.json"
IMAGE_ENCODER = f"{WAN}/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"
VAE = f"{WAN}/Wan2.1_VAE.pth"
SINGLE_ADAPTER = "InfiniteTalk/single/infinitetalk.safetensors"
MULTI_ADAPTER = workspace.MULTI_ADAPTER
AUDIO_CONFIG = "chinese-wav2vec2-base/config.json"
AUDIO_ENCODER = "chinese-wav2vec2-base/pytorch_model.bin"
AUDIO_ENCODER_SAFETENSORS = "chinese-wav2vec2-base/model.safetensors"  # the same tensors; read when it is there
LORA = "loras/Lightx2v/lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16.safetensors"
STAND_IN_MARKER = "STAND-IN.json"  # in a folder whose weights are random

LayoutName = Literal["published", "tiny"]
Shapes = dict[str, tuple[int, ...]]


@cache
def layout(name: LayoutName) -> dict[str, dict[str, Any]]:
    """Each file's entry by path: its `format`, and its `content` or else its `label`, `dtype` and tensors."""
    return json.loads((Path(__file__).parent / "layouts" / f"{name}.json").read_text(encoding="utf-8"))["files"]


def shapes(name: LayoutName, path: str) -> Shapes:
    """Every tensor of one file. `DIT` stands for all of its shards."""
    entry = layout(name)[AUDIO_ENCODER if path == AUDIO_ENCODER_SAFETENSORS else path]
    found = {tensor: tuple(shape) for tensor, shape in entry["tensors"].items()}
    for group in entry["repeated"]:
        for i in range(group["count"]):
            found |= {tensor.format(i=i): tuple(shape) for tensor, shape in group["tensors"].items()}
    return found
