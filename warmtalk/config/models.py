"""The table of models. They share one network, its encoders and its VAE, and differ only in what a row says."""

from dataclasses import dataclass
from typing import Literal

from warmtalk.config.geometry import check_windows
from warmtalk.errors import InputError

ModelName = Literal["infinitetalk", "flashtalk"]
LayoutName = Literal["published", "tiny"]  # of the tensors' names and shapes
Preset = Literal["fast", "draft", "standard", "expressive"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: ModelName

    # Paths in a weights folder.
    dit: str  # the index of its shards
    shard_count: int
    adapter: str | None = None  # the audio layers, unless the DiT's shards have them
    two_speaker_adapter: str | None = None
    distillation_lora: str | None = None  # unless the DiT is distilled already

    window: int
    motion_frames: int
    presets: tuple[Preset, ...]
    has_fixed_window: bool = False
    takes_guidance: bool = True
    distilled_steps: tuple[int, ...] | None = None  # the only step counts that it was distilled for, if there are such
    dubs: bool = True
    renoises: bool = False  # a step predicts the clean latent and adds fresh noise, where others take an Euler step
    streams_audio: bool = False  # a window hears the last seconds of speech, where others hear the whole recording

    @property
    def shards(self) -> tuple[str, ...]:
        stem, count = self.dit.removesuffix(".safetensors.index.json"), self.shard_count
        return tuple(f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))

    @property
    def checkpoint_files(self) -> set[str]:
        """The files that are merged into the prepared weights, and that serving then has no need of."""
        return self.files(two_speakers=False)

    def files(self, two_speakers: bool = True, lora: bool = True) -> set[str]:
        """Its own, without the encoders and the VAE that all models share."""
        second_adapter = self.two_speaker_adapter if two_speakers else None
        optional = self.adapter, second_adapter, self.distillation_lora if lora else None
        return {self.dit, *self.shards, *filter(None, optional)}

    def adapter_for(self, speakers: int) -> str | None:
        return self.adapter if speakers == 1 else self.two_speaker_adapter

    def check_sampling(self, preset: Preset, **guidance: float | None) -> None:
        if preset not in self.presets:
            raise InputError(f"preset must be {' or '.join(self.presets)} for {self.name}, not {preset}.", "preset")
        for name, scale in guidance.items():
            if not self.takes_guidance and scale not in (None, 1):
                raise InputError(f"{name} must be 1 for {self.name}, which was distilled without guidance.", name)

    def check_windows(self, window: int, first_window: int | None, motion_frames: int) -> None:
        lengths = {"window": window, "motion_frames": motion_frames, "first_window": first_window or window}
        for name, length in lengths.items():
            trained = self.motion_frames if name == "motion_frames" else self.window
            if self.has_fixed_window and length != trained:
                raise InputError(f"{name} must be {trained} for {self.name}, not {length}.", name)
        check_windows(window, first_window, motion_frames)

    def check_two_speakers(self, field: str) -> None:
        if not self.two_speaker_adapter:
            raise InputError(f"{self.name} takes one speaker: two speakers need --model infinitetalk.", field)


SINGLE_ADAPTER = "InfiniteTalk/single/infinitetalk.safetensors"
MULTI_ADAPTER = "InfiniteTalk/multi/infinitetalk.safetensors"
LORA = "loras/Lightx2v/lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16.safetensors"

INFINITETALK = ModelSpec(
    name="infinitetalk",
    dit="Wan2.1-I2V-14B-480P/diffusion_pytorch_model.safetensors.index.json",
    shard_count=7,
    adapter=SINGLE_ADAPTER,
    two_speaker_adapter=MULTI_ADAPTER,
    distillation_lora=LORA,
    window=81,
    motion_frames=9,
    presets=("fast", "draft", "standard", "expressive"),
)
FLASHTALK = ModelSpec(
    name="flashtalk",
    dit="SoulX-FlashTalk-14B/diffusion_pytorch_model.safetensors.index.json",
    shard_count=4,
    window=33,
    motion_frames=5,
    presets=("fast", "standard"),
    has_fixed_window=True,
    takes_guidance=False,
    distilled_steps=(2, 4),
    dubs=False,
    renoises=True,
    streams_audio=True,
)
MODELS = {model.name: model for model in (INFINITETALK, FLASHTALK)}
