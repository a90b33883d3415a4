"""Everything between two convolutions of the autoencoder, in one pass: bias, residual, RMS norm and SiLU."""

from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


class Epilogue(NamedTuple):
    """What becomes of a convolution's sums `y`. Tensors are contiguous, channels last. What is None is left out.

    total = y + bias + skip
    activated = silu(total / |total| * gain)
    """

    bias: Tensor | None = None
    skip: Tensor | None = None
    gain: Tensor | None = None
    total: Tensor | None = None  # Written. It may be `skip` itself.
    activated: Tensor | None = None  # Written.


def apply_epilogue_plain(y: Tensor, epilogue: Epilogue) -> None:
    bias, skip, gain, total, activated = epilogue
    y = y.float() + (0 if bias is None else bias) + (0 if skip is None else skip)
    if total is not None:
        total.copy_(y)
    if gain is not None and activated is not None:
        activated.copy_(F.silu(F.normalize(y, dim=-1) * gain))


def apply_epilogue(y: Tensor, epilogue: Epilogue) -> None:
    channels = y.shape[-1]
    pixels, lanes = y.numel() // channels, triton.next_power_of_2(channels)
    block = triton.cdiv(4096, lanes)
    _apply_epilogue[(triton.cdiv(pixels, block),)](y, *epilogue, pixels, channels, lanes, block)


@triton.jit(do_not_specialize=["pixels"])
def _apply_epilogue(
    y: tl.tensor, bias: tl.tensor, skip: tl.tensor, gain: tl.tensor, total: tl.tensor, activated: tl.tensor,
    pixels: tl.tensor, CHANNELS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, LANES)[None, :]
    tile = tl.load(y + pixel * CHANNELS + channel, (pixel < pixels) & (channel < CHANNELS), other=0)
    apply_to_tile(tile.to(tl.float32), pixel, pixel < pixels, bias, skip, gain, total, activated, CHANNELS)


@triton.jit
def apply_to_tile(
    y: tl.tensor, pixel: tl.tensor, inside: tl.tensor,
    bias: tl.tensor, skip: tl.tensor, gain: tl.tensor, total: tl.tensor, activated: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Applies an `Epilogue` to `y`: a row for each `pixel`, holding its channels and then zeros."""
    channel = tl.arange(0, y.shape[1])[None, :]
    at, mask = pixel * CHANNELS + channel, inside & (channel < CHANNELS)
    if bias is not None:
        y += tl.load(bias + channel, channel < CHANNELS, other=0)
    if skip is not None:
        y += tl.load(skip + at, mask, other=0)
    if total is not None:
        tl.store(total + at, y, mask)
    if activated is not None:
        y *= tl.rsqrt(tl.sum(y * y, axis=1, keep_dims=True) + 1e-24)
        y *= tl.load(gain + channel, channel < CHANNELS, other=0)
        tl.store(activated + at, y * tl.sigmoid(y), mask)
