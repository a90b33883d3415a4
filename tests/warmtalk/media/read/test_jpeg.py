"""A JPEG is read if it has all its pixels, whatever follows them, and refused if it has not."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.media_samples import SIZE, picture
from warmtalk import InputError
from warmtalk.media.read.source import read_source

END_MARKER = b"\xff\xd9"
KINDS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_rows": 1},
    "thumbnail": {"exif": b"Exif\0\0MM\0*\0\0\0\x08\0\0\0\0\0\0\xff\xd8\xff\xda" + END_MARKER},
}
any_kind = pytest.mark.parametrize("kind", KINDS)


def jpeg(kind):
    noise = np.random.default_rng(0).integers(0, 40, (*SIZE[::-1], 3), np.uint8)
    Image.fromarray(np.asarray(picture()) + noise).save(file := io.BytesIO(), "JPEG", **KINDS[kind])
    return file.getvalue()


def read(folder, data):
    (folder / "photo").write_bytes(data)
    return read_source(folder / "photo").frame(0, SIZE)


@any_kind
@pytest.mark.parametrize(
    "ending",
    [b"", b"\xff", bytes(4000), b"\r\n--boundary--\r\n", END_MARKER + b"\0\0\0\x18ftypmp42", jpeg("baseline")],
    ids=["no marker", "half a marker", "zeros", "text", "a motion photo", "another picture"],
)
def test_whatever_follows_the_pixels(tmp_path, kind, ending):
    whole = jpeg(kind)
    assert np.array_equal(read(tmp_path, whole.removesuffix(END_MARKER) + ending), Image.open(io.BytesIO(whole)))


@any_kind
@pytest.mark.parametrize("ending", [b"", bytes(4000)], ids=["nothing", "zeros"])
@pytest.mark.parametrize("lost", [30, 1000])
def test_missing_pixels_are_refused(tmp_path, kind, lost, ending):
    with pytest.raises(InputError, match="incomplete"):
        read(tmp_path, jpeg(kind)[:-lost] + ending)


def test_an_end_marker_does_not_hide_missing_pixels(tmp_path):
    with pytest.raises(InputError, match="incomplete"):
        read(tmp_path, jpeg("baseline")[:-1000] + END_MARKER)


def test_a_progressive_picture_needs_all_its_scans(tmp_path):
    with pytest.raises(InputError, match="incomplete"):
        read(tmp_path, jpeg("progressive").rpartition(b"\xff\xc4")[0])


def test_a_picture_may_end_in_the_grey_that_stands_for_missing_pixels(tmp_path):
    Image.new("RGB", SIZE, (128, 128, 128)).save(file := io.BytesIO(), "JPEG")
    assert (read(tmp_path, file.getvalue()) == 128).all()
