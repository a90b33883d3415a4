"""The 8-bit formats of a linear's operands, and rounding to them in plain PyTorch. See docs/concepts/gemm.md."""

from functools import cache, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ROTATED_CHANNELS = 128  # adjacent channels that the Hadamard rotation mixes
MIN_AMAX = 1e-12  # gives a row of zeros a scale


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    rotated: bool  # both operands are, which leaves their product unchanged


FP8 = Format(torch.float8_e4m3fn, 448.0, rotated=False)
INT8 = Format(torch.int8, 127.0, rotated=True)
FORMATS = {"fp8": FP8, "int8": INT8}


class Quantised(NamedTuple):
    values: Tensor  # [rows, width]
    scale: Tensor  # fp32, [rows, 1]


Activations = Tensor | Quantised


def format_of(values: Tensor) -> Format | None:
    """A tensor's type tells its format. None stands for 16 bits or more."""
    return next((each for each in FORMATS.values() if each.dtype == values.dtype), None)


def plain_quantise(x: Tensor, format: Format) -> Quantised:
    """With a scale for each row, from its largest magnitude."""
    if format.rotated:
        x = hadamard_rotate(x)
    scale = x.abs().amax(dim=-1, keepdim=True).float().clamp_min(MIN_AMAX) / format.largest
    scaled = x / scale
    return Quantised((scaled if format.dtype.is_floating_point else scaled.round_()).to(format.dtype), scale)


def plain_quantise_by(x: Tensor, scale: Tensor) -> Quantised:
    """To FP8, with a scale that was fixed beforehand. What exceeds it saturates."""
    return Quantised((x / scale).clamp_(-FP8.largest, FP8.largest).to(FP8.dtype), scale)


def hadamard_rotate(x: Tensor) -> Tensor:
    """Spread each channel over its 128, in fp32. Zeros pad the last axis to a multiple of that. Its own inverse."""
    groups = F.pad(x.float(), (0, -x.shape[-1] % ROTATED_CHANNELS)).unflatten(-1, (-1, ROTATED_CHANNELS))
    return (groups @ _hadamard(x.device)).flatten(-2).mul_(ROTATED_CHANNELS**-0.5)


@cache
def _hadamard(device: torch.device) -> Tensor:
    """Of ones and minus ones, with its factors in the order that hadamard.cuh applies most cheaply.

    Sylvester's matrix would gather a mean that the channels share, as GELU's do, into one outlier 11 times as large.
    The rows of `four` all have the same sum, so this one leaves a mean spread out.
    """
    two, four = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"), 1 - 2 * torch.eye(4, device="cpu")
    return reduce(torch.kron, (four, four, two, four)).to(device)
