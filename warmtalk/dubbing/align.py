"""The small shift between two views of a face, such as a hand-held camera's shake from one frame to the next."""

import numpy as np
from numpy.typing import NDArray

from warmtalk.media.planes import Plane, resample

Corners = NDArray[np.float64]  # [2, 2]: the x and y of the top left, and of the bottom right

_COLUMNS, _ROWS = 48, 24  # at which the views are compared
_MAX_SHIFT = 4  # in those samples
_ROUNDS = 5
_DAMPING = 1000  # keeps a flat view, which could be anywhere, where it is


def find_shift(fixed: Plane, at: Corners, moving: Plane, guess: Corners) -> NDArray[np.float64]:
    """What to add to `guess`, for that part of `moving` to show what `fixed` shows `at`. By Lucas and Kanade's method.

    Large differences, such as a blink's, count for little.
    """
    view = _view(fixed, at)
    gradients = np.reshape(np.gradient(view, axis=(1, 0)), (2, -1))
    shift, sample = np.zeros(2), (guess[1] - guess[0]) / (_COLUMNS, _ROWS)
    for _ in range(_ROUNDS):
        difference = (view - _view(moving, guess + shift * sample)).ravel()
        weighted = gradients / (1 + (difference / (3 * np.abs(difference).mean() + 1e-3)) ** 2)
        curvature = np.einsum("in,jn->ij", weighted, gradients) + _DAMPING * np.eye(2)
        shift = (shift + np.linalg.solve(curvature, (weighted * difference).sum(axis=1))).clip(-_MAX_SHIFT, _MAX_SHIFT)
    return shift * sample


def _view(plane: Plane, corners: Corners) -> NDArray[np.float32]:
    left, top, right, bottom = corners.ravel().tolist()
    view = resample(plane, (left, top, right, bottom), _COLUMNS, _ROWS)
    return view - view.mean()
