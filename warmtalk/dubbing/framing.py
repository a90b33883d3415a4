"""Where the generated video lies in the source: cropping a frame for the model, and blending its answer back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
from numpy.typing import NDArray

from warmtalk.dubbing.align import find_shift
from warmtalk.dubbing.mask import Coordinates, mask_alpha, mask_bounds, mask_distance
from warmtalk.dubbing.track import FaceTrack
from warmtalk.media.footage import Pixels
from warmtalk.media.planes import Plane, Rect, resample
from warmtalk.media.read.clip import Clip

_LATENT_PIXEL = 8  # pixels of the crop
_UPPER_FACE = np.array([(-0.45, -0.45), (0.45, -0.05)])  # from its centre, in its widths and heights: above the mask


@dataclass(frozen=True)
class FaceFraming:
    """Frames are in the clip's format, and `index` is a frame's number in the source. Any thread may call these."""

    clip: Clip
    track: FaceTrack
    side: int  # of the generated frames

    def box(self, index: int) -> Rect:
        left, top, right, bottom = self.track.crops[index].tolist()
        return left, top, right, bottom

    def crop(self, frame: av.VideoFrame, index: int) -> Pixels:
        left, top, right, bottom = self.box(index)
        planes = [
            resample(plane, (left * x, top * y, right * x, bottom * y), self.side, self.side)
            for plane, x, y in self.planes(frame)
        ]
        return self.clip.coding.to_rgb(np.stack(planes))

    def latent_mask(self, indices: Sequence[int]) -> NDArray[np.bool_]:
        """[latent frames, rows, columns]: where the model is free, in a window that is made of those frames."""
        cells = self.side // _LATENT_PIXEL
        centres, masks = (np.arange(cells) + 0.5) / cells, []
        for index in indices:
            left, top, right, _ = self.box(index)
            side = right - left
            distance = mask_distance(self.track.faces[index], left + side * centres, top + side * centres)
            masks.append(distance <= side / cells / 2)
        return np.concatenate([masks[:1], np.reshape(masks[1:], (-1, 4, cells, cells)).any(axis=1)])

    def paste(self, frame: av.VideoFrame, index: int, pixels: Pixels, made_from: int, color_match: float) -> None:
        """Blend generated `pixels` into a frame, in place.

        The source's rate is not the model's, so they may be `made_from` a neighbouring frame. They are then moved as
        the face has moved since: by its track, which is smooth, and then by what is left between the two upper faces.
        """
        face = self.track.faces[index]
        origin = self.track.crops[made_from, :2] + face[:2] - self.track.faces[made_from, :2]
        zoom = self.side / (self.track.crops[made_from, 2] - self.track.crops[made_from, 0])
        planes, generated_planes = list(self.planes(frame)), self.clip.coding.to_yuv(pixels)
        if made_from != index:
            (luma, x, y), upper = planes[0], (face[:2] + face[2:] * _UPPER_FACE).clip(0, self.track.size)
            if (upper[1] - upper[0]).min() >= 1:
                origin -= find_shift(luma, upper * (x, y), generated_planes[0], (upper - origin) * zoom) / zoom
        for (plane, x, y), generated in zip(planes, generated_planes, strict=True):
            target, rect, columns, rows = self.part(plane, x, y, mask_bounds(face).tolist())
            if not target.size:
                continue
            in_crop = ((np.reshape(rect, (2, 2)) - origin) * zoom).ravel().tolist()
            change = resample(generated, in_crop, len(columns), len(rows)) - target
            alpha = mask_alpha(face, columns, rows)
            change -= color_match * _color_shift(change, alpha)
            target[:] = np.rint(target + alpha * change).clip(0, 2**self.clip.coding.bits - 1)

    def planes(self, frame: av.VideoFrame) -> Iterator[tuple[Plane, float, float]]:
        """Each plane, upright, with its samples for each pixel of the source, across and down."""
        for plane in self.clip.upright(frame):
            yield plane, plane.shape[1] / self.track.size.width, plane.shape[0] / self.track.size.height

    @staticmethod
    def part(plane: Plane, x: float, y: float, rect: Sequence[float]) -> tuple[Plane, Rect, Coordinates, Coordinates]:
        """The samples that a part of the source touches; and in its pixels, their outline, columns and rows."""
        left, top = max(math.floor(rect[0] * x), 0), max(math.floor(rect[1] * y), 0)
        right = max(min(math.ceil(rect[2] * x), plane.shape[1]), left)
        bottom = max(min(math.ceil(rect[3] * y), plane.shape[0]), top)
        columns, rows = (np.arange(left, right) + 0.5) / x, (np.arange(top, bottom) + 0.5) / y
        return plane[top:bottom, left:right], (left / x, top / y, right / x, bottom / y), columns, rows


def _color_shift(change: NDArray[np.float32], alpha: NDArray[np.float32]) -> float:
    """The mean of the middle half of the changes: the skin's drift, and not the lips' and teeth's new places."""
    step = max(1, min(change.shape) // 48)
    changes = np.sort(change[::step, ::step][alpha[::step, ::step] > 0])
    quarter = len(changes) // 4
    return float(changes[quarter : len(changes) - quarter].mean()) if len(changes) else 0.0
