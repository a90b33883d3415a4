"""A still picture, as a viewer would show it: cropped, upright, in 8-bit sRGB, on white."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.ImageFile import ImageFile

from warmtalk.config.geometry import CENTRE, Focus, Size
from warmtalk.config.limits import Limits
from warmtalk.errors import InputError
from warmtalk.media.read import color
from warmtalk.media.read.display import Crop, container_crop
from warmtalk.media.read.files import (
    BLANK_BYTES,
    check_pixels,
    damaged_error,
    is_blank,
    main_stream,
    open_media,
    unfinished_error,
)
from warmtalk.media.read.framing import resize_and_crop
from warmtalk.media.read.jpeg import load_jpeg
from warmtalk.media.read.segments import Segment

# Not all that Pillow knows: it would hand EPS to Ghostscript, and take MPEG video for a picture.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "PSD", "QOI")


class Picture:
    still = True
    seconds = None
    start = 0.0
    cover = 0
    blank = False

    def __init__(self, image: Image.Image, notes: tuple[str, ...]) -> None:
        self._image = image
        self.size = Size(*image.size)
        self.notes = notes

    def frame(self, index: int, size: Size, focus: Focus = CENTRE) -> NDArray[np.uint8]:
        return resize_and_crop(self._image, self.size, size, focus)

    def delayed(self, frames: int) -> "Picture":
        return self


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
            if image.format in ("JPEG", "MPO"):
                image = load_jpeg(image, file)
            if image.format in ("WEBP", "AVIF", "HEIF") and _is_unfinished(image, path):
                raise unfinished_error(name)
            codes, crop = _display_metadata(image, path, name)
            image.load()
            orientation = _orientation(image)
        rgb = _to_srgb_on_white(image.crop(crop.box(*image.size)) if any(crop) else image, codes, name, notes)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is too large: it has more pixels than its decoder allows.") from error
    except Exception as error:  # on broken data the decoders raise nearly anything
        raise damaged_error(name) from error
    rgb.info.clear()  # Pillow would write the rest of the EXIF back, and fail if it is broken
    rgb.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(rgb, in_place=True)
    return Picture(rgb, tuple(notes))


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
        raise damaged_error(name)
    return None


def _is_unfinished(image: Image.Image, path: Path) -> bool:
    """These formats' decoders take zeros for pixels. Only padding in the EXIF, which may come last, is meant so."""
    with path.open("rb") as file:
        head = file.read(2**16)
    if image.format == "WEBP":
        end = 8 + int.from_bytes(head[4:8], "little")
    else:
        box = head.find(b"mdat") - 4
        end = box + int.from_bytes(head[box : box + 4]) if box > 0 else 0
    exif = image.info.get("exif") or b""
    return is_blank(path, end) and not (exif.endswith(bytes(BLANK_BYTES)) and any(exif[6:]))


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show a picture whose EXIF is broken as it is stored
        return 1


def _display_metadata(image: Image.Image, path: Path, name: str) -> tuple[tuple[int, int] | None, Crop]:
    """What Pillow leaves out: H.273 codes for the primaries and transfer, if they apply, and a crop to be made."""
    codes, crop = None, Crop()
    if nclx := image.info.get("nclx_profile"):
        codes = nclx["color_primaries"], nclx["transfer_characteristics"]
    elif image.format in ("AVIF", "HEIF"):
        with suppress(InputError), open_media(path, Segment(0, path.stat().st_size), name, "a picture") as container:
            stream = cast(av.VideoStream, main_stream(container, "video", name))
            codes = stream.codec_context.color_primaries, stream.codec_context.color_trc
            crop = container_crop(stream) if image.format == "AVIF" else crop  # libheif has applied a HEIF's
    elif image.format == "PNG":
        with path.open("rb") as file:
            if chunk := re.search(rb"\0\0\0\x04cICP(.)(.)", file.read(cast(ImageFile, image).tile[0].offset), re.S):
                return (ord(chunk[1]), ord(chunk[2])), crop  # it overrides an ICC profile
    if profile := image.info.get("icc_profile"):  # which describes the colours instead, unless they are HDR
        if tag := re.search(rb"cicp\0\0\0\0(.)(.)", profile, re.S):
            codes = ord(tag[1]), ord(tag[2])
        codes = codes if codes and codes[1] in color.HDR_TRANSFERS else None
    return codes, crop


def _to_srgb_on_white(image: Image.Image, codes: tuple[int, int] | None, name: str, notes: list[str]) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "RGBa":  # premultiplied
        image = image.convert("RGBA")
    alpha = None
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit_grey(image)
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        image.info.pop("transparency", None)
    if image.mode != "CMYK":
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")

    if codes and color.needs_conversion(*codes):
        image = color.to_srgb(np.asarray(image.convert("RGB")), *codes)
        if codes[1] in color.HDR_TRANSFERS:
            notes.append(color.hdr_note(name))
    elif profile and not codes:
        try:
            image = _from_profile(image, profile)
        except (OSError, ImageCms.PyCMSError):
            notes.append(f"{name} has a colour profile that cannot be used, so its colours are read as sRGB.")
    if image.mode != "RGB":
        image = image.convert("RGB")

    if alpha is not None and alpha.getextrema() != (255, 255):
        notes.append(color.transparency_note(name))
        image = color.on_white(image, alpha)
    return image


def _to_8_bit_grey(image: Image.Image) -> Image.Image:
    """16-bit or float grey, scaled. Pillow's own conversion clips it to white."""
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
