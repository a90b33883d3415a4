"""What the DiT is conditioned on: prompt, picture and audio. Each is encoded only as often as it changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from warmtalk.backends.dit import Dit, PerBlock
from warmtalk.backends.quantised import fold_audio_if_it_fits
from warmtalk.config.schedule import noise_levels
from warmtalk.config.windows import WindowSpec, latent_frames, prompt_of
from warmtalk.media.footage import SourceWindow
from warmtalk.model.audio import AudioEncoder
from warmtalk.model.block import KV, BlockContext
from warmtalk.model.color import LabStatistics
from warmtalk.model.image import ImageEncoder
from warmtalk.model.text import TextEncoder
from warmtalk.pipeline.sampler import GuidanceBranch, guidance_branches
from warmtalk.request.inputs import Inputs

MASK_CHANNELS = 4


@dataclass(frozen=True)
class Encoders:
    text: TextEncoder
    image: ImageEncoder
    audio: AudioEncoder


class Conditioning:
    """For the windows from `first_window` on, which must be asked for in order.

    `after_chunk` is called often while the audio is encoded, which for an hour of it is long. It may raise.
    """

    picture: Tensor  # that of the current window
    latent_mask: Tensor | None = None  # where that window is free, if the rest is pinned to the source

    def __init__(
        self,
        inputs: Inputs,
        encoders: Encoders,
        dit: Dit,
        encode: Callable[..., Tensor],
        device: torch.device,
        after_chunk: Callable[[], None] = lambda: None,
        first_window: int = 0,
    ) -> None:
        self._inputs, self._encoders, self._dit, self._encode, self._device = inputs, encoders, dit, encode, device
        self._source_windows = inputs.footage(inputs.planned_windows()[first_window:]) if inputs.footage else None
        self._source: SourceWindow | None = None
        self._source_colors: Tensor | None = None
        settings = inputs.settings
        sigmas = noise_levels(settings.schedule, settings.steps, settings.shift, settings.keep_motion)
        self.times = [dit.stem.embed_time(1000 * sigma) for sigma in sigmas[:-1]]
        self._text_kv = lru_cache(2)(lambda prompt: dit.text_kv(encoders.text(prompt)))  # a prompt, and the negative
        if inputs.live:  # so that its first window is as quick as the rest
            for branch in guidance_branches(settings):
                self._text_kv(branch.prompt)
        whole_recordings = () if inputs.streams_audio else inputs.waveforms
        self._audio_features = [encoders.audio(torch.from_numpy(each), after_chunk) for each in whole_recordings]
        self._masks = None if inputs.masks is None else torch.from_numpy(inputs.masks).to(device).flatten(1).float()
        self._encoded_still = self._use_picture(inputs.picture(0)) if inputs.still else None
        self._no_audio_kv: Sequence[KV] = []

    def window(self, window_spec: WindowSpec, fold_audio: bool = False) -> tuple[Tensor, list[PerBlock[BlockContext]]]:
        """The latent that the DiT takes beside the noisy one, and for each guidance branch, each block's context."""
        count, settings = latent_frames(window_spec.length), self._inputs.settings
        branches = guidance_branches(settings, prompt_of(window_spec, settings))
        condition, image_kv = self._encoded_still or self._next_source_window()
        features, start = self.audio_features(window_spec)
        audio_kv = self._dit.audio_kv(features, start, count)
        if not self._no_audio_kv and not all(branch.with_audio for branch in branches):
            # "No audio" is features of zero, which is not the sound of silence.
            zeros = torch.zeros_like(features[0][:1])
            self._no_audio_kv = self._dit.audio_kv([zeros], 0, latent_frames(settings.window))
        if fold_audio and window_spec.length == settings.window:  # an odd short window must not raise the peak
            audio_kv = fold_audio_if_it_fits(self._dit.blocks, audio_kv)
        text_kv = {branch.prompt: self._text_kv(branch.prompt) for branch in branches}

        def context(branch: GuidanceBranch, block: int) -> BlockContext:
            text, image = text_kv[branch.prompt][block], image_kv[block]
            if branch.with_audio:
                return BlockContext(text, image, audio_kv[block], self._masks)
            return BlockContext(text, image, self._no_audio_kv[block].first_frames(count))

        contexts = [PerBlock(partial(context, branch), len(image_kv)) for branch in branches]
        return condition[:, :count], contexts  # the VAE is causal, so a shorter window's is the start of a longer's

    def audio_features(self, window_spec: WindowSpec) -> tuple[list[Tensor], int]:
        """Each speaker's features, and the row at which the window starts."""
        if window_spec.speech is None:
            return self._audio_features, window_spec.start
        rows = self._encoders.audio(torch.from_numpy(window_spec.speech))
        # A frame also hears the two after it. Nothing is known of those past the buffer, so its last row is repeated.
        return [torch.cat([rows, rows[-1:], rows[-1:]])], len(rows) - window_spec.length

    def source_latent(self, length: int) -> Tensor | None:
        """The source's own frames in the current window, if it starts from them or is pinned to them."""
        if not (self._source and len(self._source.frames)):
            return None
        return self._encode(self._upload(np.asarray(self._source.frames)).contiguous(), length)

    def correct_colors(self, frames: Tensor, correct: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        """The current window's frames for the viewer, and its motion frames for the next window.

        When dubbing, only the viewer's follow the source through its fades: from black, the model could not go on.
        """
        strength, overlap = self._inputs.settings.color_correction, self._inputs.settings.motion_frames
        if self.latent_mask is not None:  # the blend matches the colours
            return frames, frames[:, -overlap:]
        if self._source_colors is None:
            frames = correct(frames, self.picture, strength)
            return frames, frames[:, -overlap:]
        corrected = correct(frames, LabStatistics(*self._source_colors[:, :, : frames.shape[1]]), strength)
        if self._inputs.settings.color_reference == "first-frame":
            return corrected, corrected[:, -overlap:]
        return corrected, correct(frames[:, -overlap:], self.picture, strength)

    def kept_motion(self) -> Tensor | None:
        """The last frames of a video that is continued, encoded."""
        return self.encode_motion(self._inputs.kept.motion) if self._inputs.kept else None

    def encode_motion(self, frames: np.ndarray) -> Tensor:
        return self._encode(self._upload(frames))

    def _next_source_window(self) -> tuple[Tensor, list[KV]]:
        assert self._source_windows
        self._source = next(self._source_windows)
        if self._source.colors is not None:
            self._source_colors = torch.tensor(self._source.colors, device=self._device)[..., None, None]
        if self._source.mask is not None:
            self.latent_mask = torch.tensor(self._source.mask, device=self._device)
        return self._use_picture(self._source.picture)

    def _upload(self, frames: np.ndarray) -> Tensor:
        return (torch.tensor(frames, device=self._device).permute(3, 0, 1, 2) / 255 - 0.5) * 2

    def _use_picture(self, pixels: np.ndarray) -> tuple[Tensor, list[KV]]:
        """The latent of the picture followed by grey frames, under a mask that marks it; and its keys in each block."""
        picture = self.picture = self._upload(pixels[None])
        image_kv = self._dit.image_kv(self._encoders.image(picture[:, 0]))  # first, as the VAE waits for the GPU
        latent = self._encode(torch.cat([picture, torch.zeros_like(picture)], dim=1), self._inputs.settings.window)
        mask = torch.zeros_like(latent[:MASK_CHANNELS])
        mask[:, 0].fill_(1)
        return torch.cat([mask, latent]), image_kv
