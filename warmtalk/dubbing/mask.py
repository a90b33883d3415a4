"""The mask: a rounded box from below the eyes to below the chin, and wider than the jaw.

The model is free inside it. The blend fades out around it, where the latent is pinned and so agrees with the source.
"""

import numpy as np
from numpy.typing import NDArray

from warmtalk.dubbing.detector import Faces

# In heights of the face's box, which runs from the forehead to the chin.
_TOP, _BOTTOM = 0.02, 0.68  # below its centre: there is room for the jaw to drop
_CORNER, _FEATHER = 0.22, 0.08
_MIN_WIDTH = 0.75  # a profile's box is narrow, and its lips are at the very edge
_WIDTH = 1.15  # in widths of the box

Coordinates = NDArray[np.float64]


def mask_bounds(faces: Faces) -> NDArray[np.float64]:
    """[..., 4]: the left, top, right and bottom, outside which nothing changes."""
    centre, half = _core(faces)
    half = half + _FEATHER * faces[..., 3:]
    return np.concatenate([centre - half, centre + half], axis=-1)


def mask_distance(face: Faces, x: Coordinates, y: Coordinates) -> NDArray[np.float32]:
    """[y, x]: how far each point of a grid is outside the mask, in pixels. It is 0 or less inside."""
    (centre_x, centre_y), half = _core(face)
    radius = float(_CORNER * face[3])
    across = (np.abs(x - centre_x) - half[0] + radius).clip(0).astype(np.float32)
    down = (np.abs(y - centre_y) - half[1] + radius).clip(0).astype(np.float32)
    return np.sqrt(across**2 + down[:, None] ** 2) - radius


def mask_alpha(face: Faces, x: Coordinates, y: Coordinates) -> NDArray[np.float32]:
    """[y, x]: the generated frame's share in each point of a grid."""
    ramp = (1 - mask_distance(face, x, y) / float(_FEATHER * face[3])).clip(0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def _core(faces: Faces) -> tuple[Coordinates, Coordinates]:
    """Its centre, and half of its width and height."""
    x, y, width, height = np.moveaxis(faces, -1, 0)
    half_width = _WIDTH * np.maximum(width, _MIN_WIDTH * height) / 2
    centre = np.stack([x, y + height * (_TOP + _BOTTOM) / 2], axis=-1)
    return centre, np.stack([half_width, height * (_BOTTOM - _TOP) / 2], axis=-1)
