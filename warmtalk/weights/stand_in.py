"""Random weights in the published layout: tiny ones for any CPU, and full-size ones for measuring a GPU.

A tensor depends only on its file, name and shape. The tiny ones are what tests/data/reference was computed on, so no
constant here may change.
"""

import json
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from warmtalk.config.models import LayoutName
from warmtalk.system.atomic import rename_durably
from warmtalk.weights.layout import TOKENIZER, layout, shapes
from warmtalk.weights.tensor_file import Tensors
from warmtalk.weights.troubles import add_troubles

# (mean, standard deviation) of tensors that are not weight matrices, by "<file label>/<name>". The first match applies.
_DISTRIBUTIONS = {
    r"(\.diff|\.diff_b|bias)$": (0.0, 0.05),
    r"modulation$": (0.0, 0.3),
    r"(token_embedding|pos_embedding\.embedding)\.weight$": (0.0, 1.0),
    r"(cls|pos)_embedding$": (0.0, 0.5),
    r"^dit/.*_attn\.norm_q\.weight": (2.0, 0.4),
    r"(gamma|weight_g)$": (1.0, 0.2),
}
# A matrix's deviation is 1/√(inputs), times these.
_GAINS = {
    r"^t5/.*attn\.q\.weight": 0.2,
    r"^dit/.*cross_attn\.v\.weight": 3.0,
    r"^dit/.*(self_attn\.o|ffn\.2)\.weight": 2.5,
    r"^dit/head\.head|audio_proj\.proj|^wav2vec2/.*conv_layers": 1.5,
    r"audio_cross_attn\.": 1.4,
    r"^lora/.*lora_up": 0.3,
    r"^vae/decoder\.head": 0.75,
    r"^vae/conv1": 4.0,
}
_WORDS = "a the is are and in of to man woman person people two talking speaks sings camera room"


@dataclass(frozen=True)
class StandIn:
    """Weights that are drawn when read. Full-size ones are drawn on `device`, in bf16."""

    name: LayoutName
    device: torch.device
    hard: bool = False  # with the troubles of trained weights, which `troubles.py` lists

    def tensors(self, path: str) -> Tensors:
        entry, listed = layout(self.name)[path], shapes(self.name, path)

        def read(tensor: str) -> Tensor:
            key, shape = f"{entry['label']}/{tensor}", listed[tensor]
            seeds = entry.get("seed", 0), zlib.crc32(key.encode())
            if self.name == "tiny":  # RandomState's stream is the same in every numpy, on every machine
                normal = torch.as_tensor(np.random.RandomState(seeds).standard_normal(shape))
                dtype = getattr(torch, entry["dtype"])
            else:
                generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(sum(seeds))
                normal, dtype = torch.randn(shape, generator=generator, device=self.device), torch.bfloat16
            values = _rescale(key, normal).float()
            if self.hard:
                add_troubles(key, values)
            return values.to(dtype)

        return Tensors(f"the stand-in for {path}", listed, read)

    def config(self, path: str) -> dict[str, Any]:
        return dict(layout(self.name)[path]["content"])

    def tokenizer(self) -> Tokenizer:
        special = ["<pad>", "</s>", "<s>", "<unk>"]  # at umT5's ids
        pieces = [f"▁{word}" for word in ["", *_WORDS.split()]] + list(map(chr, range(ord("!"), ord("~") + 1)))
        scores = dict.fromkeys(special, 0.0) | {piece: -3 - rank / 64 for rank, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.Unigram(list(scores.items()), unk_id=special.index("<unk>")))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.add_special_tokens(special)
        return tokenizer


def _rescale(key: str, normal: Tensor) -> Tensor:
    """Standard normal values, scaled so that every input of the model shows in its output."""
    distribution = next((found for pattern, found in _DISTRIBUTIONS.items() if re.search(pattern, key)), None)
    if distribution or normal.ndim < 2:
        mean, deviation = distribution or (1.0, 0.2)
        return mean + deviation * normal
    if re.match(r"vae/decoder\.(upsamples\.([3-9]|1\d)|head)", key) and normal.shape[-2:] == (3, 3):
        tent = normal.new_tensor([1, 2, 1])  # smooth frames, which a video codec can carry
        normal = normal[..., 1:2, 1:2] * (tent.outer(tent) * 3 / 16) + 0.15 * normal
    if key == "vae/decoder.head.2.weight":
        normal = 0.7 * normal[1:2] + 0.4 * normal  # red and blue follow green
    gain = next((gain for pattern, gain in _GAINS.items() if re.search(pattern, key)), 1.0)
    return normal * (gain / math.sqrt(normal[0].numel()))


def write_stand_in(
    folder: Path,
    name: LayoutName,
    device: torch.device | str = "cpu",
    wanted: Callable[[str], bool] = lambda _: True,
    hard: bool = False,
) -> None:
    """Write the stand-in as a weights folder: each file whose path is `wanted`, whole or not at all."""
    weights = StandIn(name, torch.device(device), hard)

    def write(path: str, save: Callable[[Path], object]) -> None:
        if wanted(path):
            unfinished = folder / f"{path}.partial"
            unfinished.parent.mkdir(parents=True, exist_ok=True)
            save(unfinished)
            rename_durably(unfinished, folder / path)

    def save_json(content: object, file: Path) -> None:
        file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def save_tensors(path: str, names: list[str], file: Path) -> None:
        read = weights.tensors(path).read
        state = {tensor: read(tensor).cpu() for tensor in names}
        (torch.save if layout(name)[path]["format"] == "torch" else save_file)(state, file)

    write(TOKENIZER, lambda file: weights.tokenizer().save(str(file)))
    for path, entry in layout(name).items():
        if entry["format"] == "json":
            write(path, partial(save_json, entry["content"]))
        elif entry["format"] == "sharded":
            stem, count = Path(path.removesuffix(".safetensors.index.json")), entry["shards"]
            shard_of: dict[str, str] = {}
            for k, part in enumerate(np.array_split(list(shapes(name, path)), count), 1):
                shard = f"{stem}-{k:05}-of-{count:05}.safetensors"
                write(shard, partial(save_tensors, path, part.tolist()))
                shard_of |= dict.fromkeys(part.tolist(), Path(shard).name)
            write(path, partial(save_json, {"weight_map": shard_of}))
        elif entry["format"] != "tokenizer":
            write(path, partial(save_tensors, path, list(shapes(name, path))))
