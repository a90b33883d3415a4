"""A still picture, as a viewer would show it: upright, in 8-bit sRGB, on white."""

from __future__ import annotations

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from warmtalk.config.limits import Limits
from warmtalk.config.settings import Size
from warmtalk.errors import InputError
from warmtalk.media.read import color
from warmtalk.media.read.files import check_pixels, damaged
from warmtalk.media.read.framing import fit

# Not all that Pillow knows: it would hand EPS to Ghostscript, and take MPEG video for a picture.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "PSD", "QOI")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture:
    still = True
    seconds = None

    def __init__(self, image: Image.Image, notes: tuple[str, ...]) -> None:
        self._image = image
        self.size = Size(*image.size)
        self.notes = notes

    def frame(self, index: int, size: Size) -> NDArray[np.uint8]:
        return fit(self._image, self.size, size)


def read_picture(path: Path, name: str, limits: Limits) -> Picture | None:
    """The picture in a file, or None if the file does not begin as a picture does."""
    notes = []
    try:
        with path.open("rb") as file:
            image = _open(file, name)
            if image is None:
                return None
            check_pixels(Size(*image.size), name, limits)
            if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
                notes.append(f"{name} is animated, and only its first frame is used.")
            image.load()
            turn = _UPRIGHT.get(_orientation(image))
        rgb = _flat_srgb(image, name, notes)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is too large: it has more pixels than its decoder allows.") from error
    except Exception as error:  # on broken data the decoders raise nearly anything
        raise damaged(name) from error
    return Picture(rgb if turn is None else rgb.transpose(turn), tuple(notes))


def _open(file: BinaryIO, name: str) -> Image.Image | None:
    """Read the header. `Image.open` cannot tell a broken picture from no picture, and has a size limit of its own."""
    head = file.read(16)
    if head[4:8] == b"ftyp" and head[8:11] in (b"hei", b"hev", b"mif", b"msf"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    plugins = [Image.OPEN[format] for format in _FORMATS if format in Image.OPEN]
    openers = [opener for opener, accepts in plugins if accepts and accepts(head) is True]
    for opener in openers:  # AVIF and HEIF can begin alike
        file.seek(0)
        try:
            return opener(file, "")
        except SyntaxError:
            continue
    if openers:
        raise damaged(name)
    return None


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show a picture whose EXIF is broken as it is stored
        return 1


def _flat_srgb(image: Image.Image, name: str, notes: list[str]) -> Image.Image:
    profile, codes = image.info.get("icc_profile"), image.info.get("nclx_profile", {})
    primaries, transfer = codes.get("color_primaries", 1), codes.get("transfer_characteristics", 1)
    alpha = None
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        image.info.pop("transparency", None)
    if image.mode != "CMYK":
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")

    if profile:
        try:
            image = _from_profile(image, profile)
        except (OSError, ImageCms.PyCMSError):
            notes.append(f"{name} has a colour profile that cannot be used, so its colours are read as sRGB.")
    elif color.needs_conversion(primaries, transfer):
        image = color.to_srgb(np.asarray(image.convert("RGB")), primaries, transfer)
    if image.mode != "RGB":
        image = image.convert("RGB")

    if alpha is not None and alpha.getextrema() != (255, 255):
        notes.append(f"{name} has transparent parts, which are filled with white.")
        image = color.on_white(image, alpha)
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Deep grey, scaled. Pillow's own conversion clips it to white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = next((top for top in (1, 255) if image.mode == "F" and values.max() <= 2 * top), 65_535)
    grey = Image.fromarray(np.rint(np.clip(values * (255 / white), 0, 255)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if source.profile.xcolor_space == "RGB " and ImageCms.getProfileDescription(source).startswith("sRGB IEC"):
        return image  # converting would only add rounding
    if source.profile.xcolor_space == "RGB ":
        image = image.convert("RGB")
    return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
