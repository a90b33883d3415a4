"""A face's path without the detector's jitter, and a crop that follows it as a camera operator would.

The model takes any jitter of the crop for camera shake, and a mask that moves with the mouth gives the old speech away.
"""

import numpy as np
from numpy.typing import NDArray

from warmtalk.config.geometry import Size
from warmtalk.dubbing.detector import Faces
from warmtalk.dubbing.mask import mask_bounds

CROP_SCALE = 2.0  # the crop's side, over the face's longer one
_SLACK = 0.15  # of the face's size: how far it may stray, or grow, before the crop follows
_POSITION_SECONDS, _SIZE_SECONDS, _CROP_SECONDS = 0.08, 0.4, 0.4  # the deviations of the smoothing

Values = NDArray[np.float64]  # one for each frame


def smooth_faces(faces: Faces, rate: float) -> Faces:
    seconds = (_POSITION_SECONDS, _POSITION_SECONDS, _SIZE_SECONDS, _SIZE_SECONDS)
    return np.column_stack([_smooth(values, each * rate) for values, each in zip(faces.T, seconds, strict=True)])


def steady_crops(faces: Faces, rate: float, size: Size) -> NDArray[np.float64]:
    """[frames, 4]: squares that hold the mask. They reach outside the picture only if the face nearly fills it."""
    face_size, bounds = faces[:, 2:].max(axis=1), mask_bounds(faces)
    slack, frames = _SLACK * face_size, _CROP_SECONDS * rate
    least = (bounds[:, 2:] - bounds[:, :2]).max(axis=1)
    wanted = np.maximum(np.minimum(CROP_SCALE * face_size, min(size)), 1.25 * least)
    side = np.maximum(_follow(wanted, slack, frames), least)
    starts = []
    for axis, room in enumerate(size):
        start = _follow(faces[:, axis], slack, frames) - side / 2
        start = start.clip(bounds[:, axis + 2] - side, bounds[:, axis])
        starts.append(start.clip(np.minimum(0, room - side), np.maximum(0, room - side)))
    return np.column_stack([*starts, *(start + side for start in starts)])


def _follow(target: Values, slack: Values, frames: float) -> Values:
    """Stay still while the target is within `slack`, and otherwise move smoothly. Both directions, so it never lags."""
    if np.ptp(target) <= 2 * slack.min():
        return np.full_like(target, (target.min() + target.max()) / 2)
    return _smooth((_drag(target, slack) + _drag(target[::-1], slack[::-1])[::-1]) / 2, frames)


def _drag(target: Values, slack: Values) -> Values:
    positions = [float(target[0])]
    for low, high in zip((target - slack).tolist(), (target + slack).tolist(), strict=True):
        positions.append(min(max(positions[-1], low), high))
    return np.array(positions[1:])


def _smooth(values: Values, deviation: float) -> Values:
    """A Gaussian filter. Past each end it goes on as it was going, so that steady motion is kept exactly."""
    reach = min(round(3 * deviation), len(values) - 1)
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / deviation) ** 2)
    return np.convolve(np.pad(values, reach, "reflect", reflect_type="odd"), weights / weights.sum(), "valid")
