"""What a file says about how to display its frames (crop, rotation, pixel shape, colour, transparency), applied."""

import math
import re
import struct
import threading
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import Interpolation
from numpy.typing import NDArray
from PIL import Image

from warmtalk.config.geometry import Size
from warmtalk.media.read import color

UNSPECIFIED = 2  # in H.273
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_QUICK = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_TRANSPOSES = {  # by the signs of a, b, c, d in the display matrix
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}
_LOG_LEVEL_LOCK = threading.Lock()


class Crop(NamedTuple):
    """Pixels to remove at each edge."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    def box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """What is kept of such a frame: all of it, if the crop would leave nothing."""
        if self.left + self.right >= width or self.top + self.bottom >= height:
            return 0, 0, width, height
        return self.left, self.top, width - self.right, height - self.bottom


def container_crop(stream: av.VideoStream) -> Crop:
    """A clean aperture (MP4, AVIF) or pixel crop (Matroska). Decoders apply only a crop in the bitstream itself."""
    found = re.search(r"\n +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", _side_data(stream), re.IGNORECASE)
    return Crop(*map(int, found.groups())) if found else Crop()


def needs_dolby_vision(stream: av.VideoStream) -> bool:
    """Whether its base layer is in Dolby's own colour space, and so green and purple to any other decoder."""
    return bool(re.search(r"DOVI configuration record: .*profile: (5,|10,.*compatibility id: 0)", _side_data(stream)))


def _side_data(stream: av.VideoStream) -> str:
    """PyAV 18 shows a stream's side data only in the summary that FFmpeg logs, and only while logging is on."""
    with _LOG_LEVEL_LOCK:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            summary = stream.container.dumps_format()  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    sections = re.split(r"\n +Stream (?=#|group)", summary)
    return "\n".join(each for each in sections if re.match(rf"#0:{stream.index}\b|group.*Tile Grid", each))


class Display:
    """Converts a stream's frames to what a player shows."""

    def __init__(self, stream: av.VideoStream, first_frame: av.VideoFrame) -> None:
        codec = stream.codec_context
        self.crop = container_crop(stream)
        self.orientation = _orientation(first_frame)
        self._primaries, self._transfer = codec.color_primaries, codec.color_trc
        self.pixel_aspect = Fraction(str(stream.sample_aspect_ratio or 1))
        left, top, right, bottom = self.crop.box(first_frame.width, first_frame.height)
        if self.pixel_aspect == Fraction((right - left) * first_frame.height, (bottom - top) * first_frame.width):
            self.pixel_aspect = Fraction(1)  # FFmpeg takes an MP4 track of the cropped size for a stretched one

    def size(self, frame: av.VideoFrame) -> Size:
        """Upright and in square pixels. It is asked of each frame, since a video call changes its size as it goes."""
        left, top, right, bottom = self.crop.box(frame.width, frame.height)
        width, height = max(1, round((right - left) * self.pixel_aspect)), bottom - top
        return (
            Size(height, width) if self.orientation in _TRANSPOSES and self.orientation[0] == 0 else Size(width, height)
        )

    def notes(self, frame: av.VideoFrame, name: str) -> tuple[str, ...]:
        notes = [color.hdr_note(name)] if self.color_codes(frame)[1] in color.HDR_TRANSFERS else []
        may_have_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        if may_have_alpha and self._to_rgba(frame, Size(256, 256))[..., 3].min() < 250:  # a lossy codec's "opaque"
            notes.append(color.transparency_note(name))
        return tuple(notes)

    def to_image(self, frame: av.VideoFrame, target: Size, quick: bool = False) -> Image.Image:
        """Cropped, upright, in sRGB and on white; at a resolution that is enough for `target`."""
        rgba = Image.fromarray(self._to_rgba(frame, target, quick))
        image = color.on_white(rgba.convert("RGB"), rgba.getchannel("A"))
        return image.transpose(_TRANSPOSES[self.orientation]) if self.orientation in _TRANSPOSES else image

    def color_codes(self, frame: av.VideoFrame) -> tuple[int, int]:
        """The primaries and the transfer function: the bitstream's, or else the container's."""
        primaries = self._primaries if frame.color_primaries == UNSPECIFIED else frame.color_primaries
        return primaries, self._transfer if frame.color_trc == UNSPECIFIED else frame.color_trc

    def _to_rgba(self, frame: av.VideoFrame, target: Size, quick: bool = False) -> NDArray[np.uint8]:
        matrix = "ITU709" if frame.colorspace == UNSPECIFIED and is_high_definition(frame.width, frame.height) else None
        left, top, right, bottom = box = self.crop.box(frame.width, frame.height)
        converts = color.needs_conversion(*self.color_codes(frame))
        if quick:  # just enough to cover the target
            scale = min(1, max(wanted / side for wanted, side in zip(target, self.size(frame), strict=True)))
        else:  # convert no more pixels than can be used
            scale = min(1, max(target) / min(right - left, bottom - top)) if converts else 1
        width, height = math.ceil(scale * frame.width), math.ceil(scale * frame.height)
        left, top, right, bottom = (math.ceil(scale * edge) for edge in box)
        format, interpolation = "rgba64le" if converts else "rgba", _QUICK if quick else _ACCURATE
        scaled = frame.reformat(width, height, format, src_colorspace=matrix, interpolation=interpolation)
        if not converts:
            return cast(NDArray[np.uint8], scaled.to_ndarray())[top:bottom, left:right]
        deep = cast(NDArray[np.uint16], scaled.to_ndarray())[top:bottom, left:right]
        rgb = color.to_srgb(deep[..., :3], *self.color_codes(frame))
        return np.dstack([np.asarray(rgb), (deep[..., 3] >> 8).astype(np.uint8)])


def is_high_definition(width: int, height: int) -> bool:
    """Players take such a video for BT.709, unless it says otherwise."""
    return max(width, height) >= 1280 or min(width, height) > 576


def display_matrix(frame: av.VideoFrame) -> tuple[int, ...] | None:
    data = frame.side_data.get("DISPLAYMATRIX")
    return None if data is None else struct.unpack("9i", bytes(data))


def _orientation(frame: av.VideoFrame) -> tuple[int, ...]:
    """The rotation, to the nearest 90 degrees, and the mirroring that the file asks for."""
    a, b, _, c, d, *_ = display_matrix(frame) or (1, 0, 0, 0, 1)
    return tuple(np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)).tolist())
