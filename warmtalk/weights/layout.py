"""Where the published files lie in a weights folder, and which tensors each holds. Importable without torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from warmtalk.config import models
from warmtalk.config.models import LayoutName

WAN = "Wan2.1-I2V-14B-480P"
DIT_CONFIG = f"{WAN}/config.json"
DIT = models.INFINITETALK.dit
TEXT_ENCODER = f"{WAN}/models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER = f"{WAN}/google/umt5-xxl/tokenizer.json"
IMAGE_ENCODER = f"{WAN}/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"
VAE = f"{WAN}/Wan2.1_VAE.pth"
SINGLE_ADAPTER, MULTI_ADAPTER, LORA = models.SINGLE_ADAPTER, models.MULTI_ADAPTER, models.LORA
AUDIO_CONFIG = "chinese-wav2vec2-base/config.json"
AUDIO_ENCODER = "chinese-wav2vec2-base/pytorch_model.bin"
AUDIO_ENCODER_SAFETENSORS = "chinese-wav2vec2-base/model.safetensors"  # the same tensors; read when it is there
STAND_IN_MARKER = "STAND-IN.json"  # in a folder whose weights are random

Shapes = dict[str, tuple[int, ...]]


@cache
def layout(name: LayoutName) -> dict[str, dict[str, Any]]:
    """Each file's entry by path: its `format`, and its `content` or else its `label`, `dtype` and tensors."""
    files = json.loads((Path(__file__).parent / "layouts" / f"{name}.json").read_text(encoding="utf-8"))["files"]
    dit, adapter = files[DIT], files[SINGLE_ADAPTER]
    both = {"tensors": dit["tensors"] | adapter["tensors"], "repeated": dit["repeated"] + adapter["repeated"]}
    # FlashTalk's shards hold the adapter's layers too. Its own seed gives its stand-in other values.
    flashtalk = {"format": "sharded", "label": "dit", "dtype": "bfloat16", "seed": 1000} | both
    return files | {models.FLASHTALK.dit: flashtalk | {"shards": models.FLASHTALK.shard_count}}


def shapes(name: LayoutName, path: str) -> Shapes:
    """Every tensor of one file. An index stands for all of its shards."""
    entry = layout(name)[AUDIO_ENCODER if path == AUDIO_ENCODER_SAFETENSORS else path]
    found = {tensor: tuple(shape) for tensor, shape in entry["tensors"].items()}
    for group in entry["repeated"]:
        for i in range(group["count"]):
            found |= {tensor.format(i=i): tuple(shape) for tensor, shape in group["tensors"].items()}
    return found
