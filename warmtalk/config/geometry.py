"""A video's dimensions: sizes and boxes in pixels, and window lengths in frames."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from warmtalk.errors import InputError

MAX_WINDOW = 241
MAX_OUTPUT_SIDE = 4096
_WIDTH_BY_HEIGHT = re.compile(r"\s*([0-9]{1,5})\s*[xX×]\s*([0-9]{1,5})\s*")

SHAPES = {
    "16:9": "832x448",
    "9:16": "448x832",
    "1:1": "640x640",
    "720p-16:9": "1280x704",
    "720p-9:16": "704x1280",
    "720p-1:1": "960x960",
}
# Upstream's sizes, from the widest to the tallest. A picture gets the one with the nearest aspect ratio.
BUCKETS = {
    "480p": "1216x320 1024x384 896x448 768x512 704x576 640x640 576x704 512x768 448x832 448x896 384x960 384x1088 "
    "320x1152 320x1216 320x1280",
    "720p": "2048x448 1792x512 1600x576 1408x640 1280x704 1216x768 1088x832 1024x896 960x960 896x1024 832x1088 "
    "768x1152 768x1216 704x1280 704x1344 640x1408 640x1472 576x1536 576x1664 512x1856 512x1920",
}
SIZE_NAMES = (*BUCKETS, *SHAPES)


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> Size:
        match = _WIDTH_BY_HEIGHT.fullmatch(text)
        if not match:
            raise InputError(f"size must be WIDTHxHEIGHT, such as 832x448, not {text!r}.")
        size = cls(int(match[1]), int(match[2]))
        if any(side % 16 or not 16 <= side <= 2048 for side in size):
            raise InputError(f"size must have sides that are multiples of 16, from 16 to 2048, not {size}.")
        return size

    @classmethod
    def parse_output(cls, text: str) -> Size:
        match = _WIDTH_BY_HEIGHT.fullmatch(text)
        if not match or any(int(side) % 2 or not 16 <= int(side) <= MAX_OUTPUT_SIDE for side in match.groups()):
            raise InputError(
                f"output_size must be WIDTHxHEIGHT with even sides from 16 to {MAX_OUTPUT_SIDE}, "
                f"such as 1920x1080, not {text!r:.80}."
            )
        return cls(int(match[1]), int(match[2]))

    def with_shape_of(self, other: Size) -> Size:
        """A size that the model can make, with nearly that shape, and nearly this area but no more."""
        area, sides = math.prod(self), range(16, 2049, 16)

        def mismatch(size: Size) -> float:  # a crop loses more of the picture than a smaller area does
            stretch = size.width * other.height / (size.height * other.width)
            return 4 * abs(math.log(stretch)) + math.log(area / math.prod(size))

        return min((Size(width, height) for width in sides for height in sides if width * height <= area), key=mismatch)

    @classmethod
    def choose(cls, text: str, picture: Size) -> Size:
        """What a name, or WIDTHxHEIGHT, means for a picture of the given size."""
        name = text.strip().lower()
        if name in BUCKETS:
            sizes = map(cls.parse, BUCKETS[name].split())  # upstream rounds their ratios, which moves the boundaries
            return min(sizes, key=lambda size: abs(round(size.height / size.width, 2) - picture.height / picture.width))
        if name not in SHAPES and not re.search("[0-9] *[x×]", name):
            raise InputError(f"size must be WIDTHxHEIGHT or one of {', '.join(SIZE_NAMES)}, not {text!r}.")
        return cls.parse(SHAPES.get(name, text))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Focus(NamedTuple):
    """The point of a picture that a crop keeps as near its centre as it can, in fractions of each side."""

    x: float = 0.5
    y: float = 0.5

    @classmethod
    def parse(cls, text: str) -> Focus:
        match = re.fullmatch("[,;]".join([r"\s*(0|1|0?\.[0-9]{1,20}|1\.0+)\s*"] * 2), text)
        if not match:
            raise InputError(f"focus must be X,Y with each from 0 to 1, such as 0.5,0.3, not {text!r:.80}.")
        return cls(float(match[1]), float(match[2]))


CENTRE = Focus()


class Box(NamedTuple):
    left: int
    top: int
    right: int  # exclusive, as is the bottom
    bottom: int

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)

    @classmethod
    def parse_all(cls, text: str | None) -> list[Box]:
        if text is None:
            return []
        one = ",".join([r"\s*[0-9]{1,6}\s*"] * 4)
        if not re.fullmatch(f"{one}(;{one})?", text):
            raise InputError(
                f"boxes must be x1,y1,x2,y2 in whole pixels, or two of those with a semicolon between, not {text!r}."
            )
        boxes = [cls(*map(int, box.split(","))) for box in text.split(";")]
        if any(box.left >= box.right or box.top >= box.bottom for box in boxes):
            raise InputError(f"boxes must each have x1 less than x2 and y1 less than y2, unlike {text!r}.")
        return boxes


def check_windows(window: int | None, first_window: int | None, motion_frames: int | None) -> None:
    """The VAE encodes the first frame alone and the rest in fours, so every length is 4k + 1."""
    windows = {"window": window, "first_window": first_window}
    for name, frames in (windows | {"motion_frames": motion_frames}).items():
        if frames is not None and frames % 4 != 1:
            raise InputError(f"{name} must be one more than a multiple of 4, such as 9 or 81, not {frames}.", name)
    for name, frames in windows.items():
        if frames and motion_frames and motion_frames >= frames:
            raise InputError(
                f"motion_frames ({motion_frames}) must be fewer than the {frames} frames of the {name}.",
                "motion_frames",
            )
