"""Wan's causal video autoencoder: 1 + 4k frames of H x W pixels <-> 1 + k latent frames of H/8 x W/8.

Every tensor is [channels, time, height, width]. No layer looks ahead in time, so a clip goes through in chunks: the
first frame alone, then the rest, while a `History` hands each temporal layer the frames that came before.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT_CHANNELS = 16
# fmt: off
LATENT_MEAN = (-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
               0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921)
LATENT_STD = (2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
              3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160)
# fmt: on

History = dict[nn.Module, Tensor]
Region = tuple[slice, slice]  # rows and columns of the latent
WHOLE_FRAME = slice(None), slice(None)
OnChunk = Callable[[Tensor], None]

# The decoder's attention sees the whole frame, but from its first upsampling on a pixel depends only on its neighbours:
# on one more for each of seven convolutions at twice the latent's size, seven at four times and eight at eight times.
HALO = math.ceil(7 / 2 + 7 / 4 + 8 / 8)


@cache
def latent_statistics(device: torch.device) -> Tensor:
    """The mean and the deviation of each latent channel, copied to a device only once."""
    with torch.inference_mode(False):
        return torch.tensor([LATENT_MEAN, LATENT_STD], dtype=torch.float32, device=device)[..., None, None, None]


def chunks(clip: Tensor, size: int) -> tuple[Tensor, ...]:
    """The first frame alone, then `size` frames at a time."""
    return clip.tensor_split(list(range(1, clip.shape[1], size)), dim=1)


def hold_last_frame(clip: Tensor, length: int) -> Tensor:
    """The clip, with its last frame repeated until it has `length` frames."""
    missing = length - clip.shape[1]
    return torch.cat([clip, clip[:, -1:].expand(-1, missing, -1, -1)], dim=1) if missing else clip


def per_frame(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.transpose(0, 1)).transpose(0, 1)


class CausalLayer(nn.Module):
    """A layer that is called with a chunk and the history."""


class CausalSequential(nn.Sequential, CausalLayer):
    def forward(self, x: Tensor, history: History) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, history) if isinstance(layer, CausalLayer) else layer(x)
        return x


class CausalConv(nn.Conv3d, CausalLayer):
    """Reads a frame and the two before it, which are zeros at the start of a clip."""

    def __init__(self, inputs: int, outputs: int, side: int = 3) -> None:
        super().__init__(inputs, outputs, (3, side, side), padding=(0, side // 2, side // 2))

    def forward(self, x: Tensor, history: History) -> Tensor:  # type: ignore[override]
        x = torch.cat([history[self], x], dim=1) if self in history else F.pad(x, (0, 0, 0, 0, 2, 0))
        history[self] = x[:, -2:].clone()
        if not x.is_cpu:
            return super().forward(x)
        # The same sum over a batch of images, each with its three frames as channels: on a CPU, five times as fast.
        images = x.unfold(1, 3, 1).permute(1, 0, 4, 2, 3).flatten(1, 2)
        return F.conv2d(images, self.weight.flatten(1, 2), self.bias, padding=self.padding[1:]).transpose(0, 1)


class ChannelNorm(nn.Module):
    """RMS norm over the channels of each pixel."""

    def __init__(self, width: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width, *[1] * axes))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=0) * (self.gamma.view(-1, 1, 1, 1) * len(x) ** 0.5)


class ResidualBlock(CausalLayer):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first = ChannelNorm(inputs), nn.SiLU(), CausalConv(inputs, outputs)
        second = ChannelNorm(outputs), nn.SiLU(), nn.Identity(), CausalConv(outputs, outputs)  # dropout, in training
        self.residual = CausalSequential(*first, *second)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv3d(inputs, outputs, 1)

    def forward(self, x: Tensor, history: History) -> Tensor:
        return self.residual(x, history) + self.shortcut(x)


class SpatialAttention(nn.Module):
    """One head over all the pixels of a frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(width, axes=2)
        self.to_qkv = nn.Conv2d(width, 3 * width, 1)
        self.proj = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.attend(self.norm(x).flatten(2).permute(1, 2, 0)).permute(2, 0, 1).reshape(x.shape)

    def attend(self, pixels: Tensor) -> Tensor:
        """Takes and returns [time, pixels, channels]."""
        q, k, v = F.linear(pixels[:, None], self.to_qkv.weight.flatten(1), self.to_qkv.bias).chunk(3, dim=-1)
        return F.linear(F.scaled_dot_product_attention(q, k, v), self.proj.weight.flatten(1), self.proj.bias)[:, 0]


class Downsample(CausalLayer):
    """Halves height and width; with `time`, also the number of frames after the first."""

    def __init__(self, width: int, time: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(width, width, 3, stride=2))
        self.time_conv = nn.Conv3d(width, width, (3, 1, 1), stride=(2, 1, 1)) if time else None

    def forward(self, x: Tensor, history: History) -> Tensor:
        x = per_frame(self.resample, x)
        if self.time_conv is None:
            return x
        previous, history[self] = history.get(self), x[:, -1:].clone()
        return x if previous is None else self.time_conv(torch.cat([previous, x], dim=1))


class Upsample(CausalLayer):
    """Doubles height and width, and halves the channels; with `time`, doubles the number of frames after the first."""

    def __init__(self, width: int, time: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width // 2, 3, padding=1))
        self.time_conv = CausalConv(width, 2 * width, side=1) if time else None

    def forward(self, x: Tensor, history: History) -> Tensor:
        if self.time_conv is not None:
            if self in history:
                x = torch.stack(self.time_conv(x, history).chunk(2), dim=2).flatten(1, 2)
            else:  # The first frame bypasses the convolution.
                history[self] = x.new_empty(0)
        return per_frame(self.resample, x)


def residual_blocks(inputs: int, outputs: int, count: int) -> list[ResidualBlock]:
    return [ResidualBlock(inputs, outputs), *(ResidualBlock(outputs, outputs) for _ in range(count - 1))]


def middle_block(width: int) -> CausalSequential:
    return CausalSequential(ResidualBlock(width, width), SpatialAttention(width), ResidualBlock(width, width))


def output_head(inputs: int, outputs: int) -> CausalSequential:
    return CausalSequential(ChannelNorm(inputs), nn.SiLU(), CausalConv(inputs, outputs))


class Encoder(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(3, c)
        self.downsamples = CausalSequential(
            *(*residual_blocks(c, c, count=2), Downsample(c, time=False)),
            *(*residual_blocks(c, 2 * c, count=2), Downsample(2 * c, time=True)),
            *(*residual_blocks(2 * c, 4 * c, count=2), Downsample(4 * c, time=True)),
            *residual_blocks(4 * c, 4 * c, count=2),
        )
        self.middle = middle_block(4 * c)
        self.head = output_head(4 * c, 2 * LATENT_CHANNELS)

    def forward(self, x: Tensor, history: History) -> Tensor:
        for part in self.conv1, self.downsamples, self.middle, self.head:
            x = part(x, history)
        return x


class Decoder(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(LATENT_CHANNELS, 4 * c)
        self.middle = middle_block(4 * c)
        self.upsamples = CausalSequential(
            *(*residual_blocks(4 * c, 4 * c, count=3), Upsample(4 * c, time=True)),
            *(*residual_blocks(2 * c, 4 * c, count=3), Upsample(4 * c, time=True)),
            *(*residual_blocks(2 * c, 2 * c, count=3), Upsample(2 * c, time=False)),
            *residual_blocks(c, c, count=3),
        )
        self.head = output_head(c, 3)

    def forward(self, x: Tensor, history: History, region: Region = WHOLE_FRAME) -> Tensor:
        whole, local = self.halves()
        return local(whole(x, history)[..., *region], history)

    def halves(self) -> tuple[CausalSequential, CausalSequential]:
        """The layers at the latent's size, and the rest."""
        upsamples = list(self.upsamples)
        return CausalSequential(self.conv1, *self.middle, *upsamples[:3]), CausalSequential(*upsamples[3:], self.head)


class Vae(nn.Module):
    """The autoencoder, under the published names. `width` is the number of channels at full resolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = Encoder(width)
        self.conv1 = nn.Conv3d(2 * LATENT_CHANNELS, 2 * LATENT_CHANNELS, 1)
        self.conv2 = nn.Conv3d(LATENT_CHANNELS, LATENT_CHANNELS, 1)
        self.decoder = Decoder(width)

    @torch.no_grad()
    def encode(self, frames: Tensor, length: int | None = None) -> Tensor:
        """Frames [3, 1 + 4k, H, W] in [-1, 1] -> the normalised latent [16, 1 + k, H/8, W/8], in fp32.

        Given a `length` of 1 + 4k, there may be fewer frames, and the last one is held for the rest.
        """
        frames = hold_last_frame(frames, length or frames.shape[1])
        history: History = {}
        parts = [self.encoder(chunk.to(self.conv1.weight.dtype), history) for chunk in chunks(frames, 4)]
        return self.to_latent(torch.cat(parts, dim=1))

    @torch.no_grad()
    def decode(self, latent: Tensor, region: Region = WHOLE_FRAME, on_chunk: OnChunk = lambda _: None) -> Tensor:
        """A normalised latent [16, 1 + k, h, w] -> frames [3, 1 + 4k, 8h, 8w] in [-1, 1]. NaN stays NaN.

        Given a `region`, only that part of the frames, which is right but for `HALO` latent pixels along a cut.
        `on_chunk` gets the same frames sooner, a few at a time.
        """
        history: History = {}
        parts = []
        for chunk in chunks(self.from_latent(latent), 1):
            parts.append(self.decoder(chunk, history, region).clamp_(-1, 1))
            on_chunk(parts[-1])
        return torch.cat(parts, dim=1)

    def to_latent(self, encoded: Tensor) -> Tensor:
        """From the encoder's output. The channels left out are the posterior's variance: nothing is sampled."""
        mean, std = latent_statistics(encoded.device)
        return (self.conv1(encoded)[:LATENT_CHANNELS] - mean) / std

    def from_latent(self, latent: Tensor) -> Tensor:
        """To the decoder's input."""
        mean, std = latent_statistics(latent.device)
        return self.conv2((latent * std + mean).to(self.conv2.weight.dtype))
