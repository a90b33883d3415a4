"""Where two speakers are, on the grid of the model's tokens."""

import numpy as np

from warmtalk.config.geometry import CENTRE, Box, Focus, Size
from warmtalk.errors import InputError
from warmtalk.media.read.framing import framing, output_crop

TOKEN_SIDE = 16  # pixels


def speaker_boxes(boxes: str | None, source: Size) -> list[Box]:
    """The boxes that were given, or else the picture's left and right halves, less a margin."""
    if boxes is not None:
        return Box.parse_all(boxes)
    half, top, bottom = source.width // 2, int(0.05 * source.height), int(0.95 * source.height)
    return [Box(int(0.05 * half + shift), top, int(0.95 * half + shift), bottom) for shift in (0, half)]


def check_boxes_are_shown(
    boxes: list[Box], source: Size, size: Size, output: Size, focus: Focus, *, are_default: bool
) -> tuple[str, ...]:
    """Refuse a box that the crops to `size` and to `output` remove. Returns a note for each that loses over half.

    A default box only guesses that a speaker is near its middle, so a strip of it that is left shows nobody.
    """
    (resized, kept), crop = framing(source, size, focus), output_crop(source, size, output, focus)
    left, right = ((kept.left + edge) * source.width / resized.width for edge in (crop.left, crop.right))
    top, bottom = ((kept.top + edge) * source.height / resized.height for edge in (crop.top, crop.bottom))
    notes = []
    for speaker, box in enumerate(boxes, 1):
        width, height = _share(box.left, box.right, left, right), _share(box.top, box.bottom, top, bottom)
        subject = f"Speaker {speaker}'s box ({','.join(map(str, box))})"
        if are_default and width < 0.5:
            raise InputError(
                f"Speaker {speaker} is taken to be in the {'left' if speaker == 1 else 'right'} half of the picture, "
                f"most of which {output} crops away. Choose a wider size, or give boxes around the speakers."
            )
        if not width * height:
            raise InputError(f"{subject} lies in the part of the picture that {output} crops away.")
        if not are_default and width * height < 0.5:
            notes.append(f"{subject} loses {1 - width * height:.0%} of its area to the crop to {output}.")
    return tuple(notes)


def _share(start: int, end: int, kept_start: float, kept_end: float) -> float:
    return max(0, min(end, kept_end) - max(start, kept_start)) / max(1, end - start)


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
