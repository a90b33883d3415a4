"""Pictures and videos alike are read as they ask to be shown: HDR, transparency and crop."""

import struct

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from tests.support.media_samples import SIZE, difference, picture, write_video
from warmtalk.media.read.source import read_source

BT2020, PQ = 9, 16  # in H.273


@pytest.fixture
def path(tmp_path):
    return tmp_path / "upload"


def as_pq(image):
    """An sRGB picture in BT.2020 and PQ, with its white at 203 nits (BT.2087, BT.2408)."""
    light = ((np.asarray(image) / 255 + 0.055) / 1.055) ** 2.4
    light = light @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    power = (light * 203 / 10_000) ** (2610 / 16384)
    signal = ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    return Image.fromarray(np.rint(255 * signal).astype(np.uint8))


def save_png(image, path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([BT2020, PQ, 0, 1]))
    image.save(path, "PNG", pnginfo=chunks)


def save_avif(image, path):
    image.save(path, "AVIF", quality=95, advanced={"color-primaries": "9", "transfer-characteristics": "16"})
    before, box, after = path.read_bytes().partition(b"colrnclx")
    path.write_bytes(before + box + struct.pack(">HH", BT2020, PQ) + after[4:])


def save_heic(image, path):
    pillow_heif.from_pillow(image).save(path, quality=95, color_primaries=BT2020, transfer_characteristics=PQ)


@pytest.mark.parametrize("save", [save_png, save_avif, save_heic])
def test_an_hdr_picture_is_tone_mapped(path, save):
    assert difference(as_pq(picture()), picture()) > 20
    save(as_pq(picture()), path)
    source = read_source(path)
    assert difference(source.frame(0, SIZE), picture()) < 4
    assert "HDR" in source.notes[0]


@pytest.mark.parametrize(
    ("format", "codec", "pix_fmt"),
    [
        ("webm", "libvpx-vp9", "yuva420p"),
        ("mov", "prores_ks", "yuva444p10le"),
        ("mov", "qtrle", "argb"),
        ("matroska", "ffv1", "yuva444p"),
    ],
)
def test_a_cut_out_video_is_shown_on_white(path, format, codec, pix_fmt):
    cutout, expected = picture().convert("RGBA"), picture()
    cutout.paste((0, 255, 0, 0), (0, 0, 48, 128))
    expected.paste("white", (0, 0, 48, 128))
    with av.open(path, "w", format) as container:
        stream = container.add_stream(codec, 25, width=SIZE.width, height=SIZE.height, pix_fmt=pix_fmt)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(cutout), "rgba")))
        container.mux(stream.encode(None))
    source = read_source(path)
    assert max(difference(source.frame(index, SIZE), expected) for index in (0, 2)) < 3
    assert "transparent" in source.notes[0]


def with_border(image):
    return ImageOps.expand(image, (8, 4, 24, 12), "magenta")


def test_a_clean_aperture_is_applied(path):
    data = bytearray(write_video(path, [0], "mov", store=with_border).read_bytes())
    clap = struct.pack(">I4s8i", 40, b"clap", SIZE.width, 1, SIZE.height, 1, -8, 1, -4, 1)
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.rindex(parent) - 4
        struct.pack_into(">I", data, at, int.from_bytes(data[at : at + 4]) + len(clap))
    at = data.rindex(b"avcC") - 4
    path.write_bytes(data[:at] + clap + data[at:])
    source = read_source(path)
    assert source.size == SIZE and difference(source.frame(0, SIZE), picture()) < 5

    with av.open(path) as original, av.open(copy := path.with_name("copy"), "w", "matroska") as container:
        stream = container.add_stream_from_template(original.streams.video[0])
        packet = next(original.demux())
        packet.stream = stream
        container.mux(packet)
    source = read_source(copy)
    assert source.size == SIZE and difference(source.frame(0, SIZE), picture()) < 5
