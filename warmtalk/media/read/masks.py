"""Where two speakers are, on the grid of the model's tokens."""

import numpy as np

from warmtalk.config.geometry import CENTRE, Box, Focus, Size
from warmtalk.errors import InputError
from warmtalk.media.read.framing import framing

TOKEN_SIDE = 16  # pixels


def speaker_boxes(boxes: str | None, source: Size) -> list[Box]:
    """The boxes that were given, or else the picture's left and right halves, less a margin."""
    if boxes is not None:
        return Box.parse_all(boxes)
    half, top, bottom = source.width // 2, int(0.05 * source.height), int(0.95 * source.height)
    return [Box(int(0.05 * half + shift), top, int(0.95 * half + shift), bottom) for shift in (0, half)]


def token_masks(boxes: list[Box], source: Size, size: Size, focus: Focus = CENTRE) -> np.ndarray:
    """[3, rows, columns] of booleans: the first speaker, the second, and the background.

    With one box, the second speaker is everyone else.
    """
    resized, (left, top, right, bottom) = framing(source, size, focus)
    y = np.arange(top, bottom + 1, TOKEN_SIDE) * source.height // resized.height  # the tokens' edges, in the source
    x = np.arange(left, right + 1, TOKEN_SIDE) * source.width // resized.width
    masks = []
    for speaker, box in enumerate(boxes, 1):
        subject = f"Speaker {speaker}'s box ({','.join(map(str, box))})"
        if box.right > source.width or box.bottom > source.height:
            raise InputError(f"{subject} reaches outside the {source} picture.")
        masks.append(_within(y, box.top, box.bottom)[:, None] & _within(x, box.left, box.right))
        if not masks[-1].any():
            raise InputError(f"{subject} lies in the part of the picture that {size} crops away.")
    first, second = masks if len(masks) == 2 else (masks[0], ~masks[0])
    return np.stack([first, second, ~(first | second)])


def _within(edges: np.ndarray, start: int, end: int) -> np.ndarray:
    """The tokens that begin between `start` and `end`, or if none does, the one that contains that span."""
    inside = (start <= edges[:-1]) & (edges[:-1] < end)
    return inside if inside.any() else (edges[:-1] < end) & (start < edges[1:])
