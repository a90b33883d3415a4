"""Which face is followed, where the shots end, and how steady the crop is."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.support.dubbing import draw, write_clip
from tests.support.media_samples import write_audio
from warmtalk import Settings, read_inputs
from warmtalk.config.geometry import Box, Size
from warmtalk.dubbing.cuts import find_cuts
from warmtalk.dubbing.mask import mask_bounds
from warmtalk.dubbing.steady import smooth_faces, steady_crops
from warmtalk.dubbing.track import FaceTrack
from warmtalk.errors import GenerationError, InputError

SIZE = (320, 128)
LEFT, RIGHT = (70, 60, 44), (240, 60, 36)


@pytest.fixture
def dub_of(read, tmp_path):
    """`dub_of((frames, faces), ...)`: the inputs for one scene at 25 fps, in which the faces come and go."""

    def dub_of(*parts, **settings):
        pictures = [picture for frames, faces in parts for picture in [draw(SIZE, 0, faces)] * frames]
        return read(write_clip(tmp_path / "clip.mp4", pictures, rate=25), **settings)

    return dub_of


def followed(inputs):
    """Each shot's first frame, and the x of its face or why it has none."""
    track = inputs.dub.plan.track
    return [(shot.start, shot.skipped or round(track.faces[shot.start, 0], -1)) for shot in track.shots]


def test_a_few_missed_frames_are_bridged_and_many_are_not(dub_of):
    inputs = dub_of((2, []), (10, [LEFT]), (5, []), (10, [LEFT]), (20, []), (10, [LEFT]))
    assert followed(inputs) == [(0, 70), (27, "no face"), (47, 70)]
    assert "The picture is left as it is from 1.08 to 1.88 s (no face)." in inputs.notes


def test_a_jump_cut_starts_a_shot_and_no_window_spans_it(dub_of):
    inputs = dub_of((11, [LEFT]), (10, [(90, 60, 44)]))
    assert followed(inputs) == [(0, 70), (11, 90)]
    assert [each[:3] for each in inputs.planned_windows()] == [(0, 13, slice(0, 11)), (11, 13, slice(0, 10))]


@pytest.mark.parametrize("frames", [1, 2, 4])
def test_a_shot_of_a_few_frames_is_its_own_and_passes_through(read, tmp_path, frames):
    talk = [draw(SIZE, 0, [LEFT])] * 10
    inputs = read(write_clip(tmp_path / "clip.mp4", talk + [draw(SIZE, 1)] * frames + talk, rate=25))
    assert followed(inputs) == [(0, 70), (10, "too short a shot"), (10 + frames, 70)]


def test_a_cut_between_dim_scenes_is_found_though_the_face_stays(read, tmp_path):
    dim = draw(SIZE, 0, [LEFT])
    inputs = read(write_clip(tmp_path / "clip.mp4", [dim] * 10 + [dim.clip(0, 240) + 14] * 10, rate=25))
    assert followed(inputs) == [(0, 70), (10, 70)]


def test_a_flash_is_no_cut(read, tmp_path):
    talk = [draw(SIZE, 0, [LEFT])] * 10
    assert followed(read(write_clip(tmp_path / "clip.mp4", [*talk, draw(SIZE, 2, [LEFT]), *talk], rate=25))) == [
        (0, 70)
    ]


@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_fast_motion_is_no_cut_even_where_frames_are_repeated(repeats):
    assert find_cuts([0, *[12, *[0.1] * (repeats - 1)] * 20]) == []
    assert find_cuts([*[12] * 20, 30, *[12] * 20]) == [20]


def test_of_several_faces_the_largest_or_the_nearest_is_taken_and_named(dub_of):
    largest, nearest = dub_of((10, [LEFT, RIGHT])), dub_of((10, [LEFT, RIGHT]), focus="0.8,0.5")
    assert (followed(largest), followed(nearest)) == ([(0, 70)], [(0, 240)])
    assert "Of several faces, the largest is dubbed: that at 0.22,0.47 from 0.0 s." in largest.notes
    assert any("the one nearest the focus is dubbed: that at 0.75" in note for note in nearest.notes)


def test_neither_a_listener_nor_a_passer_by_is_dubbed(dub_of):
    hidden = dub_of((20, [LEFT, RIGHT]), (15, [RIGHT]), (20, [LEFT, RIGHT]))
    assert followed(hidden) == [(0, 70), (20, "no face"), (35, 70)]
    assert followed(dub_of((15, [RIGHT]), (8, [LEFT, RIGHT]), (15, [RIGHT]))) == [(0, 240)]


@pytest.mark.parametrize(("faces", "cause"), [([], "no face to dub"), ([(70, 60, 20)], "under 32 pixels wide")])
def test_a_video_with_no_face_to_dub_is_refused(dub_of, faces, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        dub_of((10, faces))
    assert refusal.value.field == "source"


def test_the_crop_holds_still_for_a_face_that_only_sways():
    sway = np.sin(np.arange(300) / 10)[:, None] * (25, 10, 0, 0)
    seen = sway + np.array((900, 400, 200, 260)) + np.random.default_rng(0).normal(0, 1.5, (300, 4))
    crops = steady_crops(smooth_faces(seen, 30), 30, Size(1920, 1080))
    assert not np.ptp(crops, axis=0).any() and crops[0, 2] - crops[0, 0] == pytest.approx(520, abs=5)


@pytest.mark.parametrize("height", [260, 1000], ids=["medium shot", "close-up"])
def test_the_crop_follows_a_walk_smoothly_and_holds_the_mask(height):
    walk = 400 + 1100 / (1 + np.exp((150 - np.arange(300)) / 25))
    seen = np.column_stack([walk, np.tile((500, 0.75 * height, height), (300, 1))])
    faces = smooth_faces(seen + np.random.default_rng(0).normal(0, 1.5, (300, 4)), 30)
    crops, masks = steady_crops(faces, 30, Size(1920, 1080)), mask_bounds(faces).clip(0, [1920, 1080] * 2)
    assert (crops[:, :2] <= masks[:, :2] + 1e-6).all() and (crops[:, 2:] >= masks[:, 2:] - 1e-6).all()
    assert np.ptp(crops[:, 0]) > 500 and np.abs(np.diff(crops[:, 0], 2)).mean() < 0.15


def test_a_track_is_stored_whole_and_with_its_format(dub_of):
    track = dub_of((10, [LEFT]), (20, [])).dub.plan.track
    stored = FaceTrack.from_bytes(track.to_bytes())
    assert (stored.describe_shots(), stored.notes) == (track.describe_shots(), track.notes)
    no_boxes = {"face": None, "crop": None}
    assert stored.describe_shots()[1] == {"start": 0.4, "end": 1.2, "skipped": "no face", "faces": 0} | no_boxes
    np.savez(newer := io.BytesIO(), record=json.dumps({"format": 2}))
    with pytest.raises(GenerationError, match="format 2"):
        FaceTrack.from_bytes(newer.getvalue())


def test_the_detector_aims_the_whole_frame_unless_the_user_or_a_queued_job_has(profile, tmp_path):
    Image.fromarray(draw(SIZE, 0, [LEFT, RIGHT])).save(picture := tmp_path / "two.png")
    audio, square = write_audio(tmp_path / "a.wav"), Settings(size="32x32")
    inputs = read_inputs(picture, audio, square, profile)
    assert "The focus is on the largest of 2 faces, at 0.219,0.469." in inputs.notes
    assert inputs.picture(0)[12, 16, 0] > 200, "the face is in the middle"
    assert read_inputs(picture, audio, Settings(size="32x32", focus="1,1"), profile).settings.focus == "1,1"
    assert read_inputs(picture, audio, square.resolved(profile, Size(*SIZE)), profile).settings.focus is None

    pair = read_inputs(picture, audio, Settings(size="80x32"), profile, second_audio=audio)
    left, right = Box.parse_all(pair.settings.boxes)
    assert left.left < 48 < 92 < left.right <= right.left < 222 < 258 < right.right
    assert pair.settings.focus is None and any("taken to be the two faces" in note for note in pair.notes)
