"""`warmtalk.model.color.correct_color` in two kernels, where plain PyTorch makes some forty passes over the frames."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmtalk.media.lab import RGB_TO_XYZ
from warmtalk.model.color import XYZ_TO_RGB, LabStatistics, lab_statistics, matching_gain

BLOCK = 1024  # pixels of a program
_RGB_TO_XYZ, _XYZ_TO_RGB = (tuple(matrix.flatten().tolist()) for matrix in (RGB_TO_XYZ, XYZ_TO_RGB))


def correct_color(frames: Tensor, target: Tensor | LabStatistics, strength: float) -> Tensor:
    frames = frames.float().contiguous()
    if strength == 0:
        return frames
    if isinstance(target, Tensor):
        target = lab_statistics(_lab(target.float().contiguous()))
    lab = _lab(frames)
    # Frame by frame, since a reduction's order depends on its size, and a live session corrects a few at a time.
    std, mean = (torch.cat(each, dim=1) for each in zip(*map(lab_statistics, lab.split(1, dim=1)), strict=True))
    gain, target_mean = matching_gain(std, target.std).contiguous(), target.mean.expand_as(mean).contiguous()
    pixels = frames[0, 0].numel()
    _match_lab[_grid(frames)](frames, lab, mean, gain, target_mean, float(strength), pixels, _XYZ_TO_RGB, BLOCK)
    return lab


def _lab(frames: Tensor) -> Tensor:
    lab = torch.empty_like(frames)
    _to_lab[_grid(frames)](frames, lab, frames[0, 0].numel(), _RGB_TO_XYZ, BLOCK)
    return lab


def _grid(frames: Tensor) -> tuple[int, int]:
    return triton.cdiv(frames[0, 0].numel(), BLOCK), frames.shape[1]


@triton.jit
def _to_lab(frames: tl.tensor, lab: tl.tensor, pixels: tl.tensor, matrix: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, plane, inside = _locate(pixels, BLOCK)
    red = _to_linear(tl.load(frames + at, inside))
    green = _to_linear(tl.load(frames + at + plane, inside))
    blue = _to_linear(tl.load(frames + at + 2 * plane, inside))
    x, y, z = _mix(matrix, red, green, blue)
    x, y, z = _cube_root(x), _cube_root(y), _cube_root(z)
    tl.store(lab + at, 116 * y - 16, inside)
    tl.store(lab + at + plane, 500 * (x - y), inside)
    tl.store(lab + at + 2 * plane, 200 * (y - z), inside)


@triton.jit
def _match_lab(
    frames: tl.tensor, lab: tl.tensor, mean: tl.tensor, gain: tl.tensor, target_mean: tl.tensor,
    strength: tl.tensor, pixels: tl.tensor, matrix: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites `lab` with the corrected frames."""
    at, plane, inside = _locate(pixels, BLOCK)
    y = (_match(tl.load(lab + at, inside), mean, gain, target_mean, 0) + 16) / 116
    x = y + _match(tl.load(lab + at + plane, inside), mean, gain, target_mean, 1) / 500
    z = y - _match(tl.load(lab + at + 2 * plane, inside), mean, gain, target_mean, 2) / 200
    linear = _mix(matrix, _cube(x), _cube(y), _cube(tl.maximum(z, 0.0)))
    for channel in tl.static_range(3):
        before = tl.load(frames + at + channel * plane, inside)
        tl.store(lab + at + channel * plane, before + strength * (_to_srgb(linear[channel]) - before), inside)


@triton.jit
def _locate(pixels: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's offsets in the first channel, the distance to the next channel, and which are in the frame."""
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(1).to(tl.int64) * pixels + pixel, tl.num_programs(1).to(tl.int64) * pixels, pixel < pixels


@triton.jit
def _match(x: tl.tensor, mean: tl.tensor, gain: tl.tensor, target_mean: tl.tensor, CHANNEL: tl.constexpr) -> tl.tensor:
    at = CHANNEL * tl.num_programs(1) + tl.program_id(1)
    return (x - tl.load(mean + at)) * tl.load(gain + at) + tl.load(target_mean + at)


@triton.jit
def _mix(m: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tuple:
    return m[0] * a + m[1] * b + m[2] * c, m[3] * a + m[4] * b + m[5] * c, m[6] * a + m[7] * b + m[8] * c


@triton.jit
def _power(x: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.log2(x) * EXPONENT)


@triton.jit
def _to_linear(srgb: tl.tensor) -> tl.tensor:
    """From -1..1."""
    x = (srgb + 1) / 2
    return tl.where(x > 0.04045, _power((x + 0.055) / 1.055, 2.4), x / 12.92)


@triton.jit
def _to_srgb(linear: tl.tensor) -> tl.tensor:
    """To -1..1."""
    x = tl.where(linear > 0.0031308, 1.055 * _power(linear, 1 / 2.4) - 0.055, 12.92 * linear)
    return tl.clamp(x, 0.0, 1.0) * 2 - 1


@triton.jit
def _cube_root(x: tl.tensor) -> tl.tensor:
    """Lab's, which is linear near zero."""
    return tl.where(x > 0.008856, _power(x, 1 / 3), 7.787 * x + 16 / 116)


@triton.jit
def _cube(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0.2068966, x * x * x, (x - 16 / 116) / 7.787)
