"""The real detector, on InfiniteTalk's examples. WARMTALK_FACE_DETECTOR and WARMTALK_EXAMPLES say where they are."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support.dubbing import draw, file_from
from warmtalk import Profile
from warmtalk.config.limits import DEFAULT_LIMITS
from warmtalk.dubbing.detector import detector_for
from warmtalk.dubbing.scan import find_faces
from warmtalk.dubbing.tracking import track_face
from warmtalk.errors import WeightsError
from warmtalk.media.read.clip import VideoClip
from warmtalk.media.read.source import read_source


@pytest.fixture
def detect():
    return detector_for(Profile(face_detector=file_from("WARMTALK_FACE_DETECTOR")))


def test_it_finds_the_face_in_every_frame_of_the_example_video(detect):
    path = file_from("WARMTALK_EXAMPLES") / "ref_video.mp4"
    clip = VideoClip(read_source(path))
    found = [detect(clip.thumbnail(frame, clip.size)) for _, frame in clip.decode()]
    assert [len(faces) for faces in found] == [1] * 375

    track = track_face(path, DEFAULT_LIMITS, path.name, detect=detect, focus=None, box=None)
    assert track.shots == ((0, 375, None, 1),)
    assert (np.abs(track.faces - np.concatenate(found))[:, :2] < 0.05 * track.faces[:, 2:]).all()
    assert np.abs(np.diff(track.crops, 2, axis=0)).max() < 0.5


def test_it_finds_the_face_in_the_example_picture_and_on_a_4k_slide(detect, tmp_path):
    path = file_from("WARMTALK_EXAMPLES") / "ref_image.png"
    (face,) = find_faces(read_source(path), detect)
    slide = Image.new("RGB", (3840, 2160), "white")
    slide.paste(Image.open(path).reduce(4), (3000, 1600))
    slide.save(tmp_path / "slide.jpg", quality=95)
    (small,) = find_faces(read_source(tmp_path / "slide.jpg"), detect)
    assert small[:2] == pytest.approx(face[:2] / 4 + (3000, 1600), abs=0.15 * small[2])


def test_it_finds_none_in_scenery(detect):
    assert detect(draw((640, 360))).shape == (0, 4)


@pytest.mark.parametrize(("left", "top", "width"), [(125, 561, 802), (149, 601, 840), (303, 710, 676)])
def test_it_finds_none_in_the_knobs_of_a_mixing_desk(detect, left, top, width):
    picture = Image.open(file_from("WARMTALK_EXAMPLES") / "ref_image.png").convert("RGB")
    desk = picture.crop((left, top, left + width, top + width * 9 // 16)).resize((640, 360))
    assert not len(detect(np.asarray(desk)))


def test_it_finds_a_face_that_is_dark_blurred_tilted_or_at_the_edge(detect):
    picture = Image.open(file_from("WARMTALK_EXAMPLES") / "ref_image.png").convert("RGB").resize((640, 356))
    dark, blurred = picture.point(lambda level: level // 8), picture.filter(ImageFilter.GaussianBlur(5))
    for each in (dark, blurred, picture.rotate(30), picture.crop((320, 0, 640, 356))):
        assert len(detect(np.asarray(each))) == 1


def test_a_file_that_is_missing_or_is_no_detector_is_named(tmp_path):
    with pytest.raises(WeightsError, match="no face detector at"):
        detector_for(Profile(face_detector=tmp_path / "yunet.onnx"))
    (tmp_path / "yunet.onnx").write_text("<html>")
    with pytest.raises(WeightsError, match="is not the face detector"):
        detector_for(Profile(face_detector=tmp_path / "yunet.onnx"))
