"""Merging a LoRA into the tensors that it changes, in fp32."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from warmtalk.errors import WeightsError, abbreviate
from warmtalk.weights.layout import Shapes
from warmtalk.weights.scales import apply_scales
from warmtalk.weights.spellings import respell
from warmtalk.weights.tensor_file import Tensors
from warmtalk.weights.tensors import open_tensors

# What a key's ending makes it: the parameter that it changes, and its role in that change.
_ENDINGS = {
    "lora_up.weight": ("weight", "up"),
    "lora_B.weight": ("weight", "up"),
    "lora_B.default.weight": ("weight", "up"),
    "lora_down.weight": ("weight", "down"),
    "lora_A.weight": ("weight", "down"),
    "lora_A.default.weight": ("weight", "down"),
    "alpha": ("weight", "alpha"),
    "diff": ("weight", "diff"),
    "diff_b": ("bias", "diff"),
    "diff_m": ("modulation", "diff"),
}
_PREFIX = r"(?:(?:model\.)?diffusion_model\.|base_model\.model\.|transformer\.|lora_unet_+)?"
_KEY = re.compile(rf"{_PREFIX}(.+?)\.({'|'.join(map(re.escape, _ENDINGS))})")
# What diffusers calls the model's layers.
_DIFFUSERS = {
    r"self_attn": "attn1",
    r"\.cross_attn": ".attn2",
    r"\.([qkv])\.": r".to_\1.",
    r"\.o\.": ".to_out.0.",
    r"\.([kv])_img\.": r".add_\1_proj.",
    r"norm_k_img": "norm_added_k",
    r"norm3": "norm2",
    r"ffn\.0": "ffn.net.0.proj",
    r"ffn\.2": "ffn.net.2",
    r"^head\.head": "proj_out",
    r"^(time|text)_embedding\.0": r"condition_embedder.\1_embedder.linear_1",
    r"^(time|text)_embedding\.2": r"condition_embedder.\1_embedder.linear_2",
    r"^time_projection\.1": "condition_embedder.time_proj",
    r"^img_emb\.proj\.0": "condition_embedder.image_embedder.norm1",
    r"^img_emb\.proj\.1": "condition_embedder.image_embedder.ff.net.0.proj",
    r"^img_emb\.proj\.3": "condition_embedder.image_embedder.ff.net.2",
    r"^img_emb\.proj\.4": "condition_embedder.image_embedder.norm2",
}


@dataclass(frozen=True)
class Lora:
    tensors: Tensors
    strength: float
    changes: dict[str, dict[str, str]]  # the model's tensor -> role -> the LoRA's tensor

    def merge(self, name: str, value: Tensor) -> Tensor:
        """The model's tensor `name`, given in fp32, with this LoRA's change to it."""
        part = {role: self.tensors.read(key).to(value.device).float() for role, key in self.changes[name].items()}
        if "up" in part:
            scale = part["alpha"] / len(part["down"]) if "alpha" in part else 1.0
            value = value + (self.strength * scale * part["up"].flatten(1) @ part["down"].flatten(1)).view_as(value)
        if "diff" in part:
            value = value + self.strength * part["diff"].view_as(value)
        return value


def open_lora(path: Path, strength: float) -> tuple[Tensors, float]:
    """A LoRA's file, and the strength to merge it at: diffusers keeps alpha in the header, not in tensors."""
    if not path.is_file():
        raise WeightsError(f"The LoRA {path} is not a file that exists.")
    tensors = apply_scales(open_tensors(path))
    if broken := [name for name in tensors.shapes if not tensors.read(name).float().isfinite().all()]:
        raise WeightsError(f"The LoRA tensor {abbreviate(broken)} in {path} holds values that are not finite.")
    header = tensors.metadata.get("lora_adapter_metadata", "{}")
    try:
        config = {key.removeprefix("transformer."): value for key, value in json.loads(header).items()}
        if "lora_alpha" not in config:
            return tensors, strength
        if config.get("rank_pattern") or config.get("alpha_pattern"):
            raise WeightsError(f"The LoRA {path} sets ranks or alphas by pattern in its header, which is not read.")
        return tensors, strength * config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    except (ValueError, AttributeError, KeyError, TypeError, ZeroDivisionError) as error:
        raise WeightsError(f"The LoRA {path} has a damaged lora_adapter_metadata in its header.") from error


def match_lora(tensors: Tensors, strength: float, model: Shapes) -> Lora:
    """Pair each of a LoRA's tensors with the one that it changes. One that would be left unapplied is an error."""
    spellings = ((spelling, name) for name in model for spelling in (name, respell(name, _DIFFUSERS)))
    by_spelling = {spelling.replace(".", "_"): name for spelling, name in spellings}  # some trainers write no dots
    changes: dict[str, dict[str, str]] = defaultdict(dict)
    unapplied = []
    for key in tensors.shapes:
        module, ending = match.groups() if (match := _KEY.fullmatch(key)) else ("", "diff")
        parameter, role = _ENDINGS[ending]
        target = by_spelling.get(f"{module}.{parameter}".replace(".", "_"))
        if target is None or changes[target].setdefault(role, key) != key:
            unapplied.append(key)
    for target, keys in changes.items():
        if not _fits({role: tensors.shapes[key] for role, key in keys.items()}, model[target]):
            unapplied += keys.values()
    if not tensors.shapes:
        raise WeightsError(f"The LoRA {tensors.file} holds no tensors.")
    if unapplied:
        raise WeightsError(f"The LoRA tensor {abbreviate(unapplied)} in {tensors.file} fits nothing in the model.")
    return Lora(tensors, strength, changes)


def _fits(parts: Shapes, target: tuple[int, ...]) -> bool:
    if parts.get("diff", target) not in (target, target[1:] if target[0] == 1 else target):
        return False
    if parts.keys() == {"diff"}:
        return True
    if parts.get("alpha", ()) not in ((), (1,)):
        return False
    up, down = parts.get("up", ()), parts.get("down", ())
    return len(up) > 1 and len(down) > 1 and up[1] == down[0] and (up[0], *down[1:]) == target
