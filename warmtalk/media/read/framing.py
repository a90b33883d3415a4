"""How a source is made to fill the video: resized without stretching, then cropped around its focus."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warmtalk.config.geometry import CENTRE, Box, Focus, Size


class Framing(NamedTuple):
    resized: Size
    box: Box  # what is kept, in resized pixels


def framing(source: Size, size: Size, focus: Focus = CENTRE) -> Framing:
    scale = _scale(source, size)
    resized = Size(math.ceil(scale * source.width), math.ceil(scale * source.height))
    return Framing(resized, _around(focus, size, resized))


def output_crop(source: Size, size: Size, output: Size, focus: Focus) -> Box:
    """The largest part of a generated frame that has the output's shape."""
    resized, box = framing(source, size, focus)
    in_frame = Focus(
        (focus.x * resized.width - box.left) / size.width, (focus.y * resized.height - box.top) / size.height
    )
    scale = _scale(size, output)
    return _around(in_frame, Size(*(max(1, round(side / scale)) for side in output)), size)


def framing_notes(source: Size, size: Size, focus: Focus = CENTRE, output: Size | None = None) -> tuple[str, ...]:
    """What the user would want to know about that framing, and the further crop to an `output` size."""
    notes = []
    scale = _scale(source, size)
    if scale >= 1.25:
        notes.append(f"The {source} picture is enlarged {scale:.1f} times to fill {size}, so it will look soft.")
    shown = output_crop(source, size, output or size, focus).size
    for kept, side, edges in (
        (shown.width / (scale * source.width), "width", "left and right"),
        (shown.height / (scale * source.height), "height", "top and bottom"),
    ):
        if kept <= 0.98:
            lost = min(1 - kept, 0.99)
            where = f"at the {edges}" if focus == CENTRE else "around the focus"
            notes.append(f"The {source} picture is cropped to fit {output or size}: {lost:.0%} of its {side}, {where}.")
    return tuple(notes)


def resize_and_crop(image: Image.Image, display_size: Size, size: Size, focus: Focus = CENTRE) -> NDArray[np.uint8]:
    """Frame an RGB image. `display_size` differs from its own size if its pixels are not square."""
    resized, box = framing(display_size, size, focus)
    if resized.width * resized.height <= 64 * size.width * size.height:
        return np.array(image.resize(resized, Image.Resampling.BILINEAR).crop(box))
    # A sliver of a picture would take gigabytes to resize whole.
    x, y = image.width / resized.width, image.height / resized.height
    kept = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
    return np.array(image.resize(size, Image.Resampling.BILINEAR, kept))


def _around(focus: Focus, size: Size, whole: Size) -> Box:
    left, top = (
        min(max(round(at * room - side / 2), 0), room - side) for at, side, room in zip(focus, size, whole, strict=True)
    )
    return Box(left, top, left + size.width, top + size.height)


def _scale(source: Size, size: Size) -> float:
    return max(size.height / source.height, size.width / source.width)
