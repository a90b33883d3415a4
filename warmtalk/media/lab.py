"""The colours of a picture, as its mean and standard deviation in CIE Lab."""

import numpy as np
from numpy.typing import NDArray

_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_WHITE = np.array([0.95047, 1.0, 1.08883])
RGB_TO_XYZ = _XYZ / _WHITE[:, None]

_LEVELS = np.arange(256, dtype=np.float32) / 255
_LINEAR = np.where(_LEVELS > 0.04045, ((_LEVELS + 0.055) / 1.055) ** 2.4, _LEVELS / 12.92)
_MAX_PIXELS = 100_000  # an even sample of this many gives the statistics of them all


def measure_colors(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """[standard deviation and mean, Lab] of sRGB pixels [height, width, RGB]."""
    step = int(np.ceil(np.sqrt(pixels[..., 0].size / _MAX_PIXELS)))
    linear = _LINEAR[pixels[::step, ::step].reshape(-1, 3).T.copy()]
    xyz = np.einsum("ij,jp->ip", RGB_TO_XYZ.astype(np.float32), linear)  # not `@`, whose threads would all spin
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    lab = np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])
    return np.stack([lab.std(axis=1), lab.mean(axis=1)])
