"""What the DiT is told about a job, each part computed only as often as it changes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from warmtalk.backends.dit import Dit
from warmtalk.config.windows import Span, latent_frames
from warmtalk.model.audio import AudioEncoder
from warmtalk.model.block import KV, BlockContext
from warmtalk.model.image import ImageEncoder
from warmtalk.model.text import TextEncoder
from warmtalk.pipeline.inputs import Inputs
from warmtalk.pipeline.sampler import guidance_branches, noise_levels

MASK_CHANNELS = 4


@dataclass(frozen=True)
class Encoders:
    text: TextEncoder
    image: ImageEncoder
    audio: AudioEncoder


class Conditioning:
    def __init__(
        self, inputs: Inputs, encoders: Encoders, dit: Dit, encode: Callable[[Tensor], Tensor], device: torch.device
    ) -> None:
        self._inputs, self._encoders, self._dit, self._encode, self._device = inputs, encoders, dit, encode, device
        settings = inputs.settings
        sigmas = noise_levels(settings.schedule, settings.steps, settings.shift)
        self.times = [dit.stem.embed_time(1000 * sigma) for sigma in sigmas[:-1]]
        self.passes = [(prompt, with_audio) for prompt, with_audio, _ in guidance_branches(settings)]
        self._text = {prompt: dit.text_kv(encoders.text(prompt)) for prompt in dict(self.passes)}
        self.voices = [encoders.audio(torch.from_numpy(voice)) for voice in inputs.waveforms]
        self._masks = None if inputs.masks is None else torch.from_numpy(inputs.masks).to(device).flatten(1).float()
        self.first_picture = self._picture(0)
        if inputs.still:
            self._seen = self._see(self.first_picture)
        if not all(with_audio for _, with_audio in self.passes):
            # "No audio" is features of zero, which is not the sound of silence.
            nothing = torch.zeros_like(self.voices[0][:1])
            self._unheard = dit.audio_kv([nothing], 0, latent_frames(settings.window))

    def window(self, span: Span) -> tuple[Tensor, list[list[BlockContext]]]:
        """The latent that the DiT sees beside the noisy one, and each pass's contexts, one for each block."""
        count = latent_frames(span.length)
        condition, image = self._seen if self._inputs.still else self._see(self._picture(span.start))
        heard = self._dit.audio_kv(self.voices, span.start, count)
        contexts = []
        for prompt, with_audio in self.passes:
            audio = heard if with_audio else [keys.first_frames(count) for keys in self._unheard]
            masks = self._masks if with_audio else None
            contexts.append([BlockContext(*keys, masks) for keys in zip(self._text[prompt], image, audio, strict=True)])
        return condition[:, :count], contexts  # the VAE is causal, so a shorter window's is the start of a longer's

    def _picture(self, frame: int) -> Tensor:
        pixels = torch.tensor(self._inputs.picture(frame), device=self._device)
        return (pixels.permute(2, 0, 1)[:, None] / 255 - 0.5) * 2

    def _see(self, picture: Tensor) -> tuple[Tensor, list[KV]]:
        """The picture, then grey, encoded under a mask that marks its frame; and its keys in each block."""
        encoded = self._encode(F.pad(picture, (0, 0, 0, 0, 0, self._inputs.settings.window - 1)))
        mask = torch.zeros_like(encoded[:MASK_CHANNELS])
        mask[:, 0].fill_(1)
        return torch.cat([mask, encoded]), self._dit.image_kv(self._encoders.image(picture[:, 0]))
