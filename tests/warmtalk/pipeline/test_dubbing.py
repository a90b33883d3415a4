"""A dub has the source's colours at every moment, and the model is never shown a blank frame."""

from threading import current_thread, main_thread

import av
import numpy as np
import pytest
import torch

from tests.support.media_samples import difference, picture, voice, write_audio
from tests.support.reference import all_frames
from warmtalk import InputError, Settings, read_inputs
from warmtalk.config.geometry import Size
from warmtalk.media.read.video import VideoFile
from warmtalk.model.color import LabStatistics, correct_color

QUICK = {"size": "32x32", "steps": 1, "window": 17, "motion_frames": 5}  # windows start at 0, 12, 24, 36
SHOT = np.asarray(picture(Size(32, 32)))
B_ROLL = SHOT[::-1] // np.uint8([3, 3, 1])
BLACK, WHITE, GREEN = (np.full_like(SHOT, color) for color in (0, 255, (20, 160, 60)))
FADE_IN = [np.uint8(SHOT * (step / 10)) for step in range(10)]
CLIPS = {
    "fade in and out": [*FADE_IN, *[SHOT] * 30, *FADE_IN[::-1]],
    "white leader, and a cut": [*[WHITE] * 20, *[SHOT] * 10, *[B_ROLL] * 20],
    "flat leader, and a blank middle": [*[GREEN] * 3, *[SHOT] * 7, *[BLACK] * 25, *[SHOT] * 15],
    "dip to black": [*[SHOT] * 4, *FADE_IN[::-1], *FADE_IN, *[SHOT] * 26],
    "blank end": [*[SHOT] * 10, *[BLACK] * 40],
}


@pytest.fixture
def dub(tmp_path):
    def read(frames, **settings):
        with av.open(tmp_path / "clip.mkv", "w") as container:
            stream = container.add_stream("ffv1", 25, width=32, height=32, pix_fmt="bgr0")
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        speech = write_audio(tmp_path / "speech.wav", voice(2))
        return read_inputs(tmp_path / "clip.mkv", speech, Settings(**QUICK | settings))

    return read


def source_windows(inputs, first=0):
    return list(inputs.footage(inputs.planned_windows()[first:]))


def mean_colors(frames):
    return np.mean(frames, axis=(1, 2))


@pytest.mark.parametrize("name", list(CLIPS)[:3])
def test_each_frame_has_the_sources_colours_at_that_time(tiny_pipeline, dub, name):
    made = all_frames(tiny_pipeline().windows(dub(CLIPS[name])))
    assert np.abs(mean_colors(made) - mean_colors(CLIPS[name])).max() < 15  # noise is clipped to sRGB, a picture is not


@pytest.mark.parametrize("name", CLIPS)
def test_no_windows_picture_is_blank_or_faded_and_a_resumed_job_gets_the_same(dub, name):
    windows = source_windows(dub(CLIPS[name]))
    assert all(min(difference(each.picture, shot) for shot in (SHOT, B_ROLL)) == 0 for each in windows)
    np.testing.assert_equal(source_windows(dub(CLIPS[name]), first=2), windows[2:])


def test_the_next_window_does_not_start_from_black(tiny_pipeline, dub):
    black, lit = (next(tiny_pipeline().windows(dub([SHOT] * 5 + [rest] * 45))) for rest in (BLACK, SHOT))
    assert not black.frames[5:].any() and torch.equal(black.window_state.motion, lit.window_state.motion)


def test_speech_that_outlasts_a_fade_to_black_is_seen(dub):
    last = source_windows(dub([SHOT] * 10 + FADE_IN[::-1]))[-1]
    np.testing.assert_equal(last[:2], source_windows(dub([SHOT] * 50))[-1][:2])
    assert source_windows(dub([SHOT] * 38 + FADE_IN[::-1]))[-1].colors[..., -1].max() < 0.01  # by two frames only


def test_upstreams_rule_takes_the_first_frame_that_shows_something(tiny_pipeline, dub):
    made = all_frames(tiny_pipeline().windows(dub(CLIPS["white leader, and a cut"], color_reference="first-frame")))
    assert np.abs(mean_colors(made) - mean_colors([SHOT])).max() < 15


@pytest.mark.parametrize("flat", [BLACK, WHITE, GREEN])
def test_a_blank_video_is_refused(dub, flat):
    with pytest.raises(InputError, match=r"clip\.mkv is blank") as refusal:
        dub([flat] * 20)
    assert refusal.value.field == "source"


def test_flat_frames_that_change_are_followed_with_a_note(dub):
    inputs = dub([BLACK] * 10 + [WHITE] * 40)
    assert inputs.notes == ("Every frame of clip.mkv is a flat colour, so the result is too.",)
    assert source_windows(inputs)[0].colors[1, 0, 9:11].round().tolist() == [0, 100]


def test_a_sources_statistics_correct_as_its_picture_does(dub):
    colors = torch.tensor(source_windows(dub([SHOT] * 50))[0].colors)[..., None, None]
    frames, shot = torch.rand(3, 17, 8, 8) * 2 - 1, torch.tensor(SHOT).permute(2, 0, 1)[:, None] / 127.5 - 1
    expected = correct_color(frames, shot, 1)
    torch.testing.assert_close(correct_color(frames, LabStatistics(*colors), 1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("keep_motion", "pictures"), [(0, [0, 12, 24, 36]), (0.5, list(range(50)))])
def test_the_source_is_read_once_in_order_and_off_the_main_thread(dub, monkeypatch, keep_motion, pictures):
    reads = {"frame": [], "quick_frame": []}
    for name, read in [(name, getattr(VideoFile, name)) for name in reads]:

        def spy(video, index, *args, name=name, read=read, **named):
            if current_thread() is not main_thread():
                reads[name].append(index)
            return read(video, index, *args, **named)

        monkeypatch.setattr(VideoFile, name, spy)
    source_windows(dub([SHOT] * 50, keep_motion=keep_motion))
    assert reads == {"frame": pictures, "quick_frame": list(range(50))}
