"""What the detector chooses when the whole frame is generated: the focus, and where two speakers are."""

from dataclasses import replace

import numpy as np

from warmtalk.config.geometry import CENTRE, Box, Size
from warmtalk.config.profile import Profile
from warmtalk.config.settings import ResolvedSettings
from warmtalk.dubbing.detector import Faces, detector_for
from warmtalk.dubbing.scan import find_faces
from warmtalk.media.read.framing import framing, output_crop
from warmtalk.media.read.source import Source

_HEAD_AND_SHOULDERS = np.array([-1.25, -1.0, 1.25, 1.5])  # from a face's centre, in its widths and heights


def aim_at_faces(
    source: Source, settings: ResolvedSettings, profile: Profile, speakers: int, may_move: bool
) -> tuple[ResolvedSettings, list[tuple[str, str]]]:
    """Fill in what the user left open, if there is a detector. Each note comes with the setting that it is about."""
    wants_focus = may_move and not settings.focus and _is_cropped(source.size, settings)
    if settings.boxes or not (wants_focus or speakers == 2) or not (detect := detector_for(profile)):
        return settings, []
    found, notes = find_faces(source, detect), []
    if len(found) < speakers:
        halves = "The detector did not find two faces, so the speakers are taken to be in the left and right halves."
        return settings, [("boxes", halves)] if speakers == 2 else []
    faces = found[np.argsort(-found[:, 2:].prod(axis=1))[:speakers]]
    faces = faces[np.argsort(faces[:, 0])]
    if speakers == 2:
        boxes = _boxes_around(faces, source.size)
        settings = replace(settings, boxes=";".join(",".join(map(str, box)) for box in boxes))
        which = "two faces" if len(found) == 2 else f"two largest of {len(found)} faces"
        notes.append(("boxes", f"The speakers are taken to be the {which}, from left to right: {settings.boxes}."))
    if wants_focus:
        x, y = (faces[:, :2].mean(axis=0) / source.size).clip(0, 1)
        settings = replace(settings, focus=f"{x:.3f},{y:.3f}")
        face = f"the largest of {len(found)} faces" if len(found) > 1 else "the face"
        notes.append(("focus", f"The focus is on {'the speakers' if speakers == 2 else face}, at {settings.focus}."))
    return settings, notes


def _is_cropped(source: Size, settings: ResolvedSettings) -> bool:
    size = Size.parse(settings.size)
    shown = output_crop(source, size, settings.video_size, CENTRE).size
    return bool(np.divide(shown, framing(source, size).resized).min() <= 0.98)


def _boxes_around(two_faces: Faces, size: Size) -> list[Box]:
    """They meet halfway between the faces at most: side by side, or one above the other."""
    boxes = np.tile(two_faces[:, :2], 2) + np.tile(two_faces[:, 2:], 2) * _HEAD_AND_SHOULDERS
    axis = int(np.ptp(two_faces[:, :2], axis=0).argmax())
    (first, second), halfway = np.argsort(two_faces[:, axis]), two_faces[:, axis].mean()
    boxes[first, axis + 2] = min(boxes[first, axis + 2], halfway)
    boxes[second, axis] = max(boxes[second, axis], halfway)
    return [Box(*box) for box in boxes.clip(0, [*size, *size]).round().astype(int).tolist()]
