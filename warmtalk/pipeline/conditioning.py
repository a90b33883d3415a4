"""What the DiT is conditioned on: prompt, picture and audio. Each is encoded only as often as it changes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from warmtalk.backends.dit import Dit, PerBlock
from warmtalk.backends.quantised import fold_audio_if_it_fits
from warmtalk.config.schedule import noise_levels
from warmtalk.config.windows import WindowSpec, latent_frames, prompt_of
from warmtalk.model.audio import AudioEncoder
from warmtalk.model.block import KV, BlockContext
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
    """`after_chunk` is called often while the audio is encoded, which for an hour of it is long. It may raise."""

    def __init__(
        self,
        inputs: Inputs,
        encoders: Encoders,
        dit: Dit,
        encode: Callable[..., Tensor],
        device: torch.device,
        after_chunk: Callable[[], None] = lambda: None,
    ) -> None:
        self._inputs, self._encoders, self._dit, self._encode, self._device = inputs, encoders, dit, encode, device
        self._reader = ThreadPoolExecutor(1, "warmtalk-source")
        self._prefetched: dict[int, Future[np.ndarray]] = {}
        settings = inputs.settings
        sigmas = noise_levels(settings.schedule, settings.steps, settings.shift, settings.keep_motion)
        self.times = [dit.stem.embed_time(1000 * sigma) for sigma in sigmas[:-1]]
        self._text_kv = lru_cache(2)(lambda prompt: dit.text_kv(encoders.text(prompt)))  # a prompt, and the negative
        if inputs.live_windows:  # so that its first window is as quick as the rest
            for branch in guidance_branches(settings):
                self._text_kv(branch.prompt)
        whole_recordings = () if inputs.streams_audio else inputs.waveforms
        self._audio_features = [encoders.audio(torch.from_numpy(each), after_chunk) for each in whole_recordings]
        self._masks = None if inputs.masks is None else torch.from_numpy(inputs.masks).to(device).flatten(1).float()
        self.first_picture = self._picture(0)
        self._encoded_still = self._encode_picture(self.first_picture) if inputs.still else None
        self._no_audio_kv: Sequence[KV] = []

    def window(self, window_spec: WindowSpec, fold_audio: bool = False) -> tuple[Tensor, list[PerBlock[BlockContext]]]:
        """The latent that the DiT takes beside the noisy one, and for each guidance branch, each block's context."""
        count, settings = latent_frames(window_spec.length), self._inputs.settings
        branches = guidance_branches(settings, prompt_of(window_spec, settings))
        condition, image_kv = self._encoded_still or self._encode_picture(self._picture(window_spec.start))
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

    def prefetch_after(self, window_spec: WindowSpec) -> None:
        """When dubbing, start to decode the source up to the next window, so that the GPU need not wait for it."""
        settings = self._inputs.settings
        following = WindowSpec(
            window_spec.start + window_spec.length - settings.motion_frames, settings.window, window_spec.new
        )
        frames = () if window_spec.last else self._inputs.source_frames(following)
        # Windows overlap, and going back in a video means reading it again from its start.
        self._prefetched = {frame: self._prefetched.get(frame) or self._read(frame) for frame in frames}

    def source_latent(self, window_spec: WindowSpec) -> Tensor | None:
        """The source video's own frames in that window, if some of their motion is to be kept."""
        if not self._inputs.settings.keep_motion:
            return None
        return self._encode(
            torch.cat([self._picture(frame) for frame in self._inputs.source_frames(window_spec)], dim=1)
        )

    def kept_motion(self) -> Tensor | None:
        """The last frames of a video that is continued, encoded."""
        return self._encode(self._upload(self._inputs.kept.motion)) if self._inputs.kept else None

    def _picture(self, frame: int) -> Tensor:
        if frame not in self._prefetched:
            self._prefetched[frame] = self._read(frame)
        return self._upload(self._prefetched[frame].result()[None])

    def _read(self, frame: int) -> Future[np.ndarray]:
        return self._reader.submit(self._inputs.picture, frame)

    def _upload(self, frames: np.ndarray) -> Tensor:
        return (torch.tensor(frames, device=self._device).permute(3, 0, 1, 2) / 255 - 0.5) * 2

    def _encode_picture(self, picture: Tensor) -> tuple[Tensor, list[KV]]:
        """The latent of the picture followed by grey frames, under a mask that marks it; and its keys in each block."""
        image_kv = self._dit.image_kv(self._encoders.image(picture[:, 0]))  # first, as the VAE waits for the GPU
        latent = self._encode(torch.cat([picture, torch.zeros_like(picture)], dim=1), self._inputs.settings.window)
        mask = torch.zeros_like(latent[:MASK_CHANNELS])
        mask[:, 0].fill_(1)
        return torch.cat([mask, latent]), image_kv
