"""How a source is made to fill the video: resized without stretching, then cropped around its centre."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warmtalk.config.geometry import Size


class Framing(NamedTuple):
    resized: Size
    box: tuple[int, int, int, int]  # left, top, right, bottom of what is kept, in resized pixels; ends exclusive


def framing(source: Size, size: Size) -> Framing:
    scale = _scale(source, size)
    resized = Size(math.ceil(scale * source.width), math.ceil(scale * source.height))
    left, top = round((resized.width - size.width) / 2), round((resized.height - size.height) / 2)
    return Framing(resized, (left, top, left + size.width, top + size.height))


def framing_notes(source: Size, size: Size) -> tuple[str, ...]:
    """What the user would want to know about that framing."""
    notes = []
    scale = _scale(source, size)
    if scale >= 1.25:
        notes.append(f"The {source} picture is enlarged {scale:.1f} times to fill {size}, so it will look soft.")
    for kept, side, edges in (
        (size.width / (scale * source.width), "width", "left and right"),
        (size.height / (scale * source.height), "height", "top and bottom"),
    ):
        if kept <= 0.98:
            lost = min(1 - kept, 0.99)
            notes.append(f"The {source} picture is cropped to fit {size}: {lost:.0%} of its {side}, at the {edges}.")
    return tuple(notes)


def resize_and_crop(image: Image.Image, display_size: Size, size: Size) -> NDArray[np.uint8]:
    """Frame an RGB image. `display_size` differs from its own size if its pixels are not square."""
    resized, box = framing(display_size, size)
    if resized.width * resized.height <= 64 * size.width * size.height:
        return np.array(image.resize(resized, Image.Resampling.BILINEAR).crop(box))
    # A sliver of a picture would take gigabytes to resize whole.
    x, y = image.width / resized.width, image.height / resized.height
    kept = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
    return np.array(image.resize(size, Image.Resampling.BILINEAR, kept))


def _scale(source: Size, size: Size) -> float:
    return max(size.height / source.height, size.width / source.width)
