"""The DiT's weights as one model: the base shards, an audio adapter on top, and LoRAs merged in as they are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warmtalk.config.models import ModelSpec
from warmtalk.errors import WeightsError
from warmtalk.model.block import Block, BlockSizes
from warmtalk.model.layers import HEAD_WIDTH
from warmtalk.model.stem import Stem, StemSizes
from warmtalk.weights import layout
from warmtalk.weights.layout import Shapes
from warmtalk.weights.lora import Lora, match_lora
from warmtalk.weights.tensor_file import Tensors
from warmtalk.weights.tensors import Weights, overlay, read_all, shapes_of

State = dict[str, Tensor]

ADAPTER_LAYERS = ("audio_proj.", "audio_cross_attn.", "norm_x.")  # the layers that InfiniteTalk adds to Wan


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    loras: list[Lora]
    stem_sizes: StemSizes
    block_sizes: BlockSizes
    blocks: int
    stem_names: list[str]
    block_names: list[str]
    shapes: Shapes  # of the whole model, under the published names

    def read(self, name: str, device: torch.device) -> Tensor:
        """One of the model's tensors, merged, in fp32."""
        if len(parts := _published_names(name)) > 1:
            return torch.cat([self.read(part, device) for part in parts])
        value = self.tensors.load(name, device).float()
        for lora in self.loras:
            if name in lora.changes:
                value = lora.merge(name, value)
        return value

    def read_stem(self, device: torch.device) -> State:
        return read_all(self.stem_names, lambda name: self.read(name, device))

    def read_block(self, index: int, device: torch.device) -> State:
        return read_all(self.block_names, lambda name: self.read(f"blocks.{index}.{name}", device))


def open_checkpoint(
    weights: Weights, loras: Sequence[tuple[Tensors, float]], model: ModelSpec, speakers: int
) -> Checkpoint:
    """Check every name and shape, and read no values yet."""
    base, adapter_path = weights.tensors(model.dit), model.adapter_for(speakers)
    base, adapter = (base, weights.tensors(adapter_path)) if adapter_path else _split_off_adapter(base)
    config = weights.config(layout.DIT_CONFIG)
    try:
        width, ffn_width, blocks, heads = (config[key] for key in ("dim", "ffn_dim", "num_layers", "num_heads"))
    except KeyError as key:
        raise WeightsError(f"{layout.DIT_CONFIG} lacks the key {key}.") from None
    if width != heads * HEAD_WIDTH:
        raise WeightsError(f"{layout.DIT_CONFIG} has {heads} heads in a width of {width}; each must be {HEAD_WIDTH}.")

    audio_hidden, five_frames = adapter.shape("audio_proj.proj1.weight")
    (audio_width,) = adapter.shape("audio_proj.norm.weight")
    block_sizes = BlockSizes(width, ffn_width, audio_width)
    stem_sizes = StemSizes(
        width=width,
        text_width=base.shape("text_embedding.0.weight")[-1],
        image_width=base.shape("img_emb.proj.0.weight")[0],
        speech_width=five_frames // 5,
        audio_hidden=audio_hidden,
        audio_width=audio_width,
        audio_tokens=adapter.shape("audio_proj.proj3.weight")[0] // audio_width,
    )
    checkpoint = open_adapter(adapter, loras, stem_sizes, block_sizes, blocks)
    base.require({name: shape for name, shape in checkpoint.shapes.items() if not in_adapter(name)})
    return replace(checkpoint, tensors=overlay(base.file, base, adapter))


def open_adapter(
    adapter: Tensors,
    loras: Sequence[tuple[Tensors, float]],
    stem_sizes: StemSizes,
    block_sizes: BlockSizes,
    blocks: int,
) -> Checkpoint:
    """A checkpoint with no base model under it, from which only the adapter's layers can be read."""
    with torch.device("meta"):
        stem, block = shapes_of(Stem(stem_sizes).state_dict()), shapes_of(Block(block_sizes).state_dict())
    shapes = stem | {f"blocks.{i}.{name}": shape for i in range(blocks) for name, shape in _split(block).items()}
    adapter.require({name: shape for name, shape in shapes.items() if in_adapter(name) or name in adapter.shapes})
    matched = [match_lora(tensors, strength, shapes) for tensors, strength in loras]
    return Checkpoint(adapter, matched, stem_sizes, block_sizes, blocks, [*stem], [*block], shapes)


def _split_off_adapter(tensors: Tensors) -> tuple[Tensors, Tensors]:
    adapter = {name: shape for name, shape in tensors.shapes.items() if in_adapter(name)}
    base = {name: shape for name, shape in tensors.shapes.items() if name not in adapter}
    return replace(tensors, shapes=base), replace(tensors, shapes=adapter)


def in_adapter(name: str) -> bool:
    return any(layer in name for layer in ADAPTER_LAYERS)


def _published_names(name: str) -> list[str]:
    return [name.replace(".qkv.", f".{part}.") for part in "qkv"] if ".qkv." in name else [name]


def _split(shapes: Shapes) -> Shapes:
    parts = {name: _published_names(name) for name in shapes}
    return {part: (rows // len(parts[name]), *rest) for name, (rows, *rest) in shapes.items() for part in parts[name]}
