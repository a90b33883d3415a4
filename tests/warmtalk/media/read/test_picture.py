"""Any picture comes out as a viewer shows it, framed as the model expects."""

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps
from safetensors.numpy import load_file

from tests.support.media_samples import SIZE, VALUES, difference, display_p3, picture
from warmtalk.config.geometry import Size
from warmtalk.media.read.framing import framing, framing_notes
from warmtalk.media.read.source import read_source


@pytest.fixture
def path(tmp_path):
    return tmp_path / "MISLEADING.MP4"


def shown(path):
    return read_source(path).frame(0, SIZE)


def test_framing_equals_the_reference():
    source = read_source(VALUES / "inputs/portrait.png")
    expected = load_file(VALUES / "image_encoder.safetensors")["cropped"]
    assert np.array_equal(source.frame(0, Size(96, 64)), expected)
    assert np.array_equal(source.frame(500, Size(96, 64)), expected)
    assert (source.still, source.seconds, source.notes) == (True, None, ())


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[(format, "RGB") for format in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")],
        *[("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "CMYK"), ("TIFF", "CMYK")],
    ],
)
def test_formats_and_modes(path, format, mode):
    picture().convert(mode, palette=Image.Palette.ADAPTIVE).save(path, format, quality=95 if format != "TIFF" else None)
    assert difference(shown(path), picture()) < 2
    assert read_source(path).notes == ()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(path, format, orientation):
    pillow_heif.register_heif_opener()
    stored = picture(Size(64, 96))
    stored.getexif()[0x0112] = orientation
    stored.save(path, format, exif=stored.getexif().tobytes())
    upright = ImageOps.exif_transpose(stored)
    source = read_source(path)
    assert source.size == upright.size
    assert difference(source.frame(0, source.size), upright) < 5


def test_broken_exif_is_ignored(path):
    picture().save(path, "PNG", exif=b"Exif\0\0 not tags at all")
    assert difference(shown(path), picture()) == 0


def test_colour_profile_is_converted(path):
    path.write_bytes(display_p3())
    wide = ImageCms.profileToProfile(picture(), ImageCms.createProfile("sRGB"), str(path))
    assert difference(wide, picture()) > 6
    wide.save(path, "PNG", icc_profile=display_p3())
    assert difference(shown(path), picture()) < 1

    wide.info.clear()  # HEIF can name its primaries instead
    pillow_heif.from_pillow(wide).save(path, quality=95, color_primaries=12, transfer_characteristics=13)
    assert difference(shown(path), picture()) < 2


def test_unusable_colour_profile_is_announced(path):
    picture().save(path, "PNG", icc_profile=b"nonsense")
    assert difference(shown(path), picture()) == 0
    assert "colour profile" in read_source(path).notes[0]


def test_sixteen_bit_colour(path):
    codec = av.CodecContext.create("png", "w")
    codec.width, codec.height, codec.pix_fmt = *SIZE, "rgb48be"
    frame = av.VideoFrame.from_ndarray(np.asarray(picture()).astype(np.uint16) * 257, "rgb48be")
    path.write_bytes(b"".join(map(bytes, codec.encode(frame) + codec.encode(None))))
    assert difference(shown(path), picture()) == 0


@pytest.mark.parametrize(
    ("format", "dtype", "white"), [("PNG", "u1", 255), ("PNG", "u2", 65535), ("TIFF", "u2", 65535), ("TIFF", "f4", 1)]
)
def test_grey_of_any_depth(path, format, dtype, white):
    grey = picture().convert("L")
    Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype)).save(path, format)
    assert difference(shown(path), grey.convert("RGB")) == 0


@pytest.mark.parametrize("kind", ["alpha", "palette", "colour key"])
def test_hidden_colours_never_show(path, kind):
    image, expected = picture(), picture()
    image.paste("magenta", (0, 0, 30, 30))
    expected.paste("white", (0, 0, 30, 30))
    if kind == "alpha":
        image.putalpha(255)
        image.paste((255, 0, 255, 0), (0, 0, 30, 30))
    else:
        image = image.quantize() if kind == "palette" else image
        image.info["transparency"] = image.getpixel((0, 0))
    image.save(path, "PNG")
    assert difference(shown(path), expected) == 0
    assert "transparent" in read_source(path).notes[0]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_the_first_of_several_pictures_is_used(path, format):
    picture().save(path, format, save_all=True, append_images=[ImageOps.flip(picture())], quality=95)
    source = read_source(path)
    assert source.still
    assert difference(source.frame(40, SIZE), picture()) < 2
    assert any("first frame" in note for note in source.notes) == (format != "MPO")  # a phone's photo with extras


def test_a_photo_of_48_megapixels(path):
    picture(Size(6000, 8000)).save(path, "JPEG")
    assert difference(shown(path), picture()) < 2


@pytest.mark.parametrize("size", [Size(97, 127), Size(853, 481), Size(1001, 99), Size(24, 32), Size(30_000, 40)])
def test_odd_sizes_are_not_stretched(path, size):
    image, half = Image.new("RGB", size), min(size) // 4
    x, y = size.width // 2, size.height // 2
    image.paste("white", (x - half, y - half, x + half, y + half))
    image.save(path, "PNG")
    square = shown(path)[..., 0] > 127
    assert square.shape == (128, 96)
    assert square.any(axis=0).sum() == pytest.approx(square.any(axis=1).sum(), abs=1)
    assert square[64, 48]


def test_crops_round_halves_to_even():
    assert framing(Size(67, 64), Size(64, 64)) == (Size(67, 64), (2, 0, 66, 64))
    assert framing(Size(64, 69), Size(64, 64)) == (Size(64, 69), (0, 2, 64, 66))


def test_framing_notes():
    assert framing_notes(Size(1664, 896), Size(832, 448)) == ()
    assert framing_notes(Size(833, 447), Size(832, 448)) == ()
    (enlarged,) = framing_notes(Size(24, 32), Size(240, 320))
    assert "enlarged 10.0 times" in enlarged
    (cropped,) = framing_notes(Size(1280, 640), Size(640, 640))
    assert "50% of its width" in cropped
