"""Colour correction: every frame takes on the picture's mean and standard deviation in CIE Lab, against drift."""

import numpy as np
import torch
from torch import Tensor

_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_WHITE = np.array([0.95047, 1.0, 1.08883])
RGB_TO_XYZ = _XYZ / _WHITE[:, None]
XYZ_TO_RGB = np.linalg.inv(RGB_TO_XYZ)

FRAMES_AT_ONCE = 16  # bounds the temporaries


def correct_color(frames: Tensor, picture: Tensor, strength: float) -> Tensor:
    """Match `frames` [3, frames, height, width] to `picture` [3, 1, height, width], both in -1..1."""
    if strength == 0:
        return frames.float()
    target_std, target_mean = lab_statistics(_to_lab((picture + 1) / 2))
    corrected = []
    for part in frames.split(FRAMES_AT_ONCE, dim=1):
        rgb = (part.float().contiguous() + 1) / 2
        lab = _to_lab(rgb)
        std, mean = lab_statistics(lab)
        gain = matching_gain(std, target_std)
        corrected.append(rgb.lerp(_to_rgb((lab - mean) * gain + target_mean), strength) * 2 - 1)
    return torch.cat(corrected, dim=1)


def lab_statistics(lab: Tensor) -> tuple[Tensor, Tensor]:
    return torch.std_mean(lab, dim=(2, 3), correction=0, keepdim=True)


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
