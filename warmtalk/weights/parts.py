"""The parts of a model, and the file that a profile reads for each. Importable without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from warmtalk.config.models import ModelSpec
from warmtalk.config.profile import Profile
from warmtalk.weights import layout

SHARD_INDEX = ".index.json"
UNUSED_BY_CLIP = r"textual\.|log_scale|visual\.(head|post_norm)"
UNUSED_BY_WAV2VEC2 = r"quantizer\.|project_|wav2vec2\.masked_spec_embed"  # left from its pretraining


@dataclass(frozen=True)
class Part:
    key: str  # under the profile's `files:`
    label: str
    path: str  # of the published file, in a weights folder
    signatures: tuple[str, ...]  # in each spelling, the end of a name that few other models have
    other_paths: tuple[str, ...] = ()  # its shards, or the same tensors in another format
    unused: str | None = None  # a pattern for the published tensors that a file may lack
    needs_match: bool = False  # it is not taken on its shapes alone, since another common file has the same

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path, *self.other_paths


def parts_of(model: ModelSpec) -> dict[str, Part]:
    """By key."""
    dit = ("head.modulation", "condition_embedder.time_proj.bias")  # diffusers' is recognised only to be refused
    adapter, lora = ("audio_proj.proj1_vf.bias",), ("blocks.0.cross_attn.k_img.lora_down.weight",)
    umt5 = (".1.pos_embedding.embedding.weight", ".1.layer.0.SelfAttention.relative_attention_bias.weight")
    clip, vae = ("visual.cls_embedding", "pre_layrnorm.bias"), ("decoder.middle.0.residual.0.gamma",)
    wav2vec2, other_format = ("encoder.pos_conv_embed.conv.bias",), (layout.AUDIO_ENCODER_SAFETENSORS,)
    single, multi = model.adapter or "", model.two_speaker_adapter or ""
    parts = [
        Part("dit", "the DiT", model.dit, dit, model.shards),
        Part("adapter", "the adapter", single, adapter, needs_match=True),
        Part("two_speaker_adapter", "the two-speaker adapter", multi, adapter, needs_match=True),
        Part("lora", "the distillation LoRA", model.distillation_lora or "", lora, needs_match=True),
        Part("text_encoder", "umT5", layout.TEXT_ENCODER, umt5),
        Part("image_encoder", "CLIP", layout.IMAGE_ENCODER, clip, unused=UNUSED_BY_CLIP),
        Part("vae", "the VAE", layout.VAE, vae),
        Part(
            "audio_encoder",
            "wav2vec2",
            layout.AUDIO_ENCODER,
            wav2vec2,
            other_format,
            UNUSED_BY_WAV2VEC2,
            needs_match=True,
        ),
    ]
    return {part.key: part for part in parts if part.path}


@dataclass(frozen=True)
class WeightPaths:
    """Where each published file is read from, by its path in a weights folder."""

    root: Path
    own: Mapping[str, Path] = field(default_factory=dict)  # the user's files, which take the published ones' place

    @classmethod
    def of(cls, profile: Profile) -> Self:
        return cls.with_files(profile, profile.own_files)

    @classmethod
    def with_files(cls, profile: Profile, files: Mapping[str, Path]) -> Self:
        """`files` are by part. A single file stands for the index and for each of the shards."""
        own: dict[str, Path] = {}
        for key, file in files.items():
            part = parts_of(profile.model_spec)[key]
            own |= dict.fromkeys(part.paths, file)
            if file.name.endswith(SHARD_INDEX):
                own |= {shard: file.with_name(Path(shard).name) for shard in part.other_paths}
        return cls(profile.download_folder, own)

    def __getitem__(self, path: str) -> Path:
        return self.own.get(path) or self.root / path
