"""A frame's Y, Cb and Cr planes as arrays, and the conversions between them and RGB."""

import math
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Plane = NDArray[Any]  # [rows, columns]
Rect = tuple[float, float, float, float]  # left, top, right, bottom

# The shares of red and of blue in luma, by H.273's code for the matrix.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


class YuvCoding(NamedTuple):
    matrix: int  # a key of LUMA_WEIGHTS
    full_range: bool
    bits: int

    def to_rgb(self, yuv: NDArray[np.float32]) -> NDArray[np.uint8]:
        """[3, height, width] in the planes' own units, to [height, width, RGB]."""
        matrix, black = self._from_rgb()
        rgb = _mix(np.linalg.inv(matrix), yuv - black)
        return np.stack(list(np.rint(rgb).clip(0, 255).astype(np.uint8)), axis=-1)

    def to_yuv(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        matrix, black = self._from_rgb()
        return _mix(matrix, rgb.transpose(2, 0, 1).astype(np.float32, order="C")) + black

    def _from_rgb(self) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        red, blue = LUMA_WEIGHTS[self.matrix]
        luma = np.array([red, 1 - red - blue, blue])
        matrix = np.stack([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
        step = 2 ** (self.bits - 8)
        ranges = np.full(3, 2**self.bits - 1) if self.full_range else step * np.array([219, 224, 224])
        black = step * np.array([0 if self.full_range else 16, 128, 128], np.float32)
        return matrix * ranges[:, None] / 255, black[:, None, None]


def planes_of(frame: av.VideoFrame) -> list[Plane]:
    """Views of a planar frame's own memory."""
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]
        for plane in frame.planes
    ]


def copy_frame(frame: av.VideoFrame, size: tuple[int, int] | None = None) -> av.VideoFrame:
    """Its pixels alone, or those within a smaller `size`.

    A decoder still predicts from the frames that it gives out, so those must not be changed.
    """
    copy = av.VideoFrame(*size or (frame.width, frame.height), frame.format.name)
    for target, plane in zip(planes_of(copy), planes_of(frame), strict=True):
        target[:] = plane[: target.shape[0], : target.shape[1]]
    return copy


def resample(plane: Plane, rect: Rect, width: int, height: int) -> NDArray[np.float32]:
    """That part of a plane at another size, exact to a fraction of a pixel. Past its edges, those are repeated."""
    left, top, right, bottom = rect
    reach = 2 * math.ceil(max((right - left) / width, (bottom - top) / height, 1))  # of the filter
    x0, y0 = math.floor(left) - reach, math.floor(top) - reach
    x1, y1 = math.ceil(right) + reach, math.ceil(bottom) + reach
    rows, columns = plane.shape
    if x0 >= 0 and y0 >= 0 and x1 <= columns and y1 <= rows:
        part = plane[y0:y1, x0:x1]
    else:
        part = plane.take(np.arange(y0, y1), axis=0, mode="clip").take(np.arange(x0, x1), axis=1, mode="clip")
    image = Image.fromarray(part.astype(np.float32, order="C"))
    box = left - x0, top - y0, right - x0, bottom - y0
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, box))


def _mix(matrix: NDArray[np.floating], planes: NDArray[np.float32]) -> NDArray[np.float32]:
    # Not a matrix product, whose threads would all spin.
    return np.stack([a * planes[0] + b * planes[1] + c * planes[2] for a, b, c in matrix.tolist()])
