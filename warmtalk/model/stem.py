"""All of the DiT that is not a block: the embeddings on the way in, and the head on the way out. Always fp32."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmtalk.model.layers import layer_norm, rope_table, sinusoid_angles

LATENT_CHANNELS = 16
CONDITION_CHANNELS = 20
TEXT_ROWS = 512
TEXT_TILE = 64
TIME_FREQUENCIES = 128
ROPE_PAIRS = (22, 21, 21)  # of a head's 64 go to the frame, the row and the column


@dataclass(frozen=True)
class StemSizes:
    width: int
    text_width: int
    image_width: int
    speech_width: int  # one video frame of wav2vec2, all layers
    audio_hidden: int
    audio_width: int
    audio_tokens: int


class TimeEmbedding(NamedTuple):
    blocks: Tensor  # [6, width], added to each block's modulation
    head: Tensor  # [width]


class AudioProjection(nn.Module):
    def __init__(self, sizes: StemSizes) -> None:
        super().__init__()
        self.proj1 = nn.Linear(5 * sizes.speech_width, sizes.audio_hidden)
        self.proj1_vf = nn.Linear(8 * sizes.speech_width, sizes.audio_hidden)
        self.proj2 = nn.Linear(sizes.audio_hidden, sizes.audio_hidden)
        self.proj3 = nn.Linear(sizes.audio_hidden, sizes.audio_tokens * sizes.audio_width)
        self.norm = nn.LayerNorm(sizes.audio_width)

    def forward(self, first: Tensor, later: Tensor) -> Tensor:
        hidden = self.proj2(torch.cat([self.proj1(first), self.proj1_vf(later)]).relu()).relu()
        return self.norm(self.proj3(hidden).view(len(hidden), -1, len(self.norm.weight)))


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 2, width))
        self.head = nn.Linear(width, 4 * LATENT_CHANNELS)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale = self.modulation[0] + time
        return self.head(layer_norm(x.float(), 1 + scale, shift))


class Stem(nn.Module):
    def __init__(self, sizes: StemSizes) -> None:
        super().__init__()
        width, image = sizes.width, sizes.image_width
        linear, norm, sequential = nn.Linear, nn.LayerNorm, nn.Sequential
        self.patch_embedding = nn.Conv3d(LATENT_CHANNELS + CONDITION_CHANNELS, width, (1, 2, 2), (1, 2, 2))
        self.time_embedding = sequential(linear(2 * TIME_FREQUENCIES, width), nn.SiLU(), linear(width, width))
        self.time_projection = sequential(nn.SiLU(), linear(width, 6 * width))
        self.text_embedding = sequential(linear(sizes.text_width, width), nn.GELU("tanh"), linear(width, width))
        self.img_emb = nn.ModuleDict(
            {"proj": sequential(norm(image), linear(image, image), nn.GELU(), linear(image, width), norm(width))}
        )
        self.audio_proj = AudioProjection(sizes)
        self.head = Head(width)

    def patchify(self, latent: Tensor, condition: Tensor) -> Tensor:
        # As a matmul, not a convolution, so that tokens come out as contiguous rows.
        channels, frames, height, width = (x := torch.cat([latent, condition])).shape
        patches = x.view(channels, frames, height // 2, 2, width // 2, 2).permute(1, 2, 4, 0, 3, 5)
        embedding = self.patch_embedding
        return F.linear(patches.reshape(-1, 4 * channels), embedding.weight.flatten(1), embedding.bias)

    def embed_time(self, timestep: float) -> TimeEmbedding:
        t = torch.full((1,), timestep, dtype=torch.float64, device=self.patch_embedding.weight.device)
        theta = sinusoid_angles(t, TIME_FREQUENCIES)[0]
        embedding = self.time_embedding(torch.cat([theta.cos(), theta.sin()]).float())
        return TimeEmbedding(self.time_projection(embedding).view(6, -1), embedding)

    def embed_text(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """The prompt's embedded tokens, and a bias on each one's attention logit.

        The model attends to the zeros that pad a prompt to 512 rows. Those keys are all the same, so the few that
        fill up the last tile stand in for all of them, with their weight raised to match.
        """
        real = len(encoded)
        padding = min(TEXT_TILE - real % TEXT_TILE, TEXT_ROWS - real)
        rows = self.text_embedding(F.pad(encoded.float(), (0, 0, 0, padding)))
        boost = math.log((TEXT_ROWS - real) / padding) if padding else 0.0
        return rows, F.pad(rows.new_zeros(real), (0, padding), value=boost)

    def embed_image(self, encoded: Tensor) -> Tensor:
        return self.img_emb["proj"](encoded.float())

    def embed_audio(self, speech: Tensor, start: int, latent_frames: int) -> Tensor:
        """[latent frames, tokens, width] for the window at frame `start` of `speech` [frames, layers, channels]."""
        frame = torch.arange(start - 2, start + 4 * latent_frames - 1, device=speech.device)
        frame = frame.clamp_min(0) % (2 * len(speech))
        features = speech[torch.minimum(frame, 2 * len(speech) - 1 - frame)].flatten(1)  # mirrored past the end
        first = features[:5].reshape(1, -1)  # frames -2 to 2
        later = features[1:].unfold(0, 8, 4).transpose(1, 2).flatten(1)  # frames 4j - 5 to 4j + 2
        return self.audio_proj(first, later)

    def velocity(self, x: Tensor, time: TimeEmbedding, shape: torch.Size) -> Tensor:
        return unpatchify(self.head(x, time.head), shape)


def unpatchify(patches: Tensor, shape: torch.Size) -> Tensor:
    channels, frames, height, width = shape
    return patches.view(frames, height // 2, width // 2, 2, 2, channels).permute(5, 0, 1, 3, 2, 4).reshape(shape)


def grid_rope(latent_shape: torch.Size, device: torch.device) -> Tensor:
    """The RoPE table for each token of a latent, from its frame, row and column."""
    _, frames, height, width = latent_shape
    axes = [torch.arange(size, dtype=torch.float64, device=device) for size in (frames, height // 2, width // 2)]
    positions = torch.cartesian_prod(*axes).T
    return rope_table(torch.cat([sinusoid_angles(*axis) for axis in zip(positions, ROPE_PAIRS, strict=True)], dim=1))
