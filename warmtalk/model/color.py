"""Colour correction: every frame takes on the source's mean and standard deviation in CIE Lab, against drift."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmtalk.media.lab import RGB_TO_XYZ

XYZ_TO_RGB = np.linalg.inv(RGB_TO_XYZ)

FRAMES_AT_ONCE = 16  # bounds the temporaries


class LabStatistics(NamedTuple):
    """Each is [3, frames, 1, 1]."""

    std: Tensor
    mean: Tensor


def correct_color(frames: Tensor, target: Tensor | LabStatistics, strength: float) -> Tensor:
    """Match `frames` [3, frames, height, width] in -1..1 to one such picture, or each to statistics of its own."""
    if strength == 0:
        return frames.float()
    if isinstance(target, Tensor):
        target = lab_statistics(_to_lab((target + 1) / 2))
    targets = (each.expand(-1, frames.shape[1], -1, -1).split(FRAMES_AT_ONCE, dim=1) for each in target)
    corrected = []
    for part, target_std, target_mean in zip(frames.split(FRAMES_AT_ONCE, dim=1), *targets, strict=True):
        rgb = (part.float().contiguous() + 1) / 2
        lab = _to_lab(rgb)
        std, mean = lab_statistics(lab)
        gain = matching_gain(std, target_std)
        corrected.append(rgb.lerp(_to_rgb((lab - mean) * gain + target_mean), strength) * 2 - 1)
    return torch.cat(corrected, dim=1)


def lab_statistics(lab: Tensor) -> LabStatistics:
    return LabStatistics(*torch.std_mean(lab, dim=(2, 3), correction=0, keepdim=True))


def matching_gain(std: Tensor, target_std: Tensor) -> Tensor:
    return torch.where(std > 1e-8, target_std / std, 0)  # a flat channel takes the target's mean


def _to_lab(rgb: Tensor) -> Tensor:
    xyz = _mix(RGB_TO_XYZ, torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92))
    x, y, z = torch.where(xyz > 0.008856, xyz ** (1 / 3), 7.787 * xyz + 16 / 116)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def _to_rgb(lab: Tensor) -> Tensor:
    y = (lab[0] + 16) / 116
    f = torch.stack([y + lab[1] / 500, y, (y - lab[2] / 200).clamp_min(0)])
    linear = _mix(XYZ_TO_RGB, torch.where(f > 0.2068966, f**3, (f - 16 / 116) / 7.787))
    return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear).clamp(0, 1)


def _mix(matrix: np.ndarray, planes: Tensor) -> Tensor:
    # Scalars, where a matrix product would need a copy to the GPU, and so a wait for it.
    return torch.stack(
        [(a * planes[0]).add_(planes[1], alpha=b).add_(planes[2], alpha=c) for a, b, c in matrix.tolist()]
    )
