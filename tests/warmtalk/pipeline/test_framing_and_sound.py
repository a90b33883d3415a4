"""The focus, the output size, a separate soundtrack, and the ways to say who speaks."""

import av
import numpy as np
import pytest

from tests.support.media_samples import difference, likeness, picture, sound_of, voice, write_audio
from warmtalk import InputError, Profile, Settings, generate, read_inputs
from warmtalk.config.geometry import Size


@pytest.fixture
def portrait(tmp_path):
    picture().save(tmp_path / "portrait.png")
    return tmp_path / "portrait.png"


@pytest.fixture
def speech(tmp_path):
    return write_audio(tmp_path / "speech.wav", voice(0.6))


@pytest.mark.parametrize(("focus", "top"), [(None, 48), ("0.5,0.25", 16), ("0,0", 0), ("1,1", 96)])
def test_the_crop_is_around_the_focus_as_far_as_the_picture_goes(portrait, speech, focus, top):
    inputs = read_inputs(portrait, speech, Settings(size="96x32", focus=focus))
    assert np.array_equal(inputs.picture(0), np.asarray(picture())[top : top + 32])


def test_boxes_follow_the_focus(portrait, speech):
    settings = {"size": "96x32", "boxes": "0,0,48,32"}
    assert read_inputs(portrait, speech, Settings(**settings, focus="0.5,0")).masks[0].sum() == 6
    with pytest.raises(InputError, match="crops away"):
        read_inputs(portrait, speech, Settings(**settings))


@pytest.mark.parametrize(
    ("output", "generated"),
    [("1920x1080", "800x448"), ("1080x1920", "448x800"), ("1080x1080", "640x640"), ("1080x1350", "544x672")],
)
def test_the_generated_size_has_the_shape_of_the_output(output, generated):
    assert Settings(output_size=output).resolved(Profile(), Size(300, 400)).size == generated


def test_the_output_is_cropped_and_resized(tiny_pipeline, portrait, speech, tmp_path):
    inputs = read_inputs(
        portrait, speech, Settings(size="32x32", output_size="128x64", focus="0.5,0", steps=1, window=17)
    )
    generate(tiny_pipeline(), inputs, tmp_path / "wide.mp4")
    (window,) = tiny_pipeline().windows(inputs)
    with av.open(tmp_path / "wide.mp4") as container:
        first = next(container.decode(video=0)).to_image()
    assert first.size == (128, 64) and difference(first.resize((32, 16)), window.frames[0, :16]) < 6


def test_the_lips_follow_the_audio_and_the_file_has_the_soundtrack(tiny_pipeline, portrait, speech, tmp_path):
    mix, settings = voice(2, 48_000, pitch=300), Settings(size="16x16", steps=1, window=17)
    inputs = read_inputs(portrait, speech, settings, soundtrack=write_audio(tmp_path / "mix.wav", [mix, mix], 48_000))
    assert np.array_equal(inputs.waveforms, read_inputs(portrait, speech, settings).waveforms)
    assert "mix.wav lasts 2.0 s, and is cut to 0.6 s." in inputs.notes
    generate(tiny_pipeline(), inputs, tmp_path / "song.mp4")
    (left, _), rate = sound_of(tmp_path / "song.mp4")
    assert rate == 48_000 and likeness(left[:28_800], mix) > 0.99


def test_split_channels_are_two_recordings(portrait, speech, tmp_path):
    other = write_audio(tmp_path / "other.wav", voice(0.6, pitch=260) / 4)
    stereo = write_audio(tmp_path / "stereo.wav", [voice(0.6), voice(0.6, pitch=260) / 4])
    split, apart = (
        read_inputs(portrait, stereo, Settings(split_channels=True)),
        read_inputs(portrait, speech, second_audio=other),
    )
    assert np.array_equal(split.waveforms, apart.waveforms) and np.array_equal(split.masks, apart.masks)
    assert [recording.path for recording in split.recordings] == [stereo]


def test_one_box_marks_the_only_speaker(tiny_pipeline, portrait, speech):
    inputs = read_inputs(portrait, speech, Settings(size="48x64", boxes="0,0,32,64", steps=1, window=17))
    assert inputs.masks.sum(axis=(1, 2)).tolist() == [2, 10, 0]
    assert [bool(waveform.any()) for waveform in inputs.waveforms] == [True, False]
    assert len(next(tiny_pipeline().windows(inputs)).frames) == 15


@pytest.mark.parametrize(
    "setting",
    [
        {"focus": "0.5"},
        {"focus": "2,0"},
        {"output_size": "1921x1080"},
        {"output_size": "8000x8000"},
        {"prompt_at": ("soon She waves.",)},
        {"prompt_at": ((0.1, ""),)},
        {"prompt_at": ("0.1 One.", "0.10 Two.")},
        {"prompt_at": ("9 Too late.",)},
        {"takes": 0},
        {"seed": "lucky"},
        {"at": 1},
        {"keep_motion": 0.5},
        {"keep_motion": 2},
        {"split_channels": True},
        {"boxes": "0,0,48,64;48,0,96,64"},
    ],
    ids=str,
)
def test_a_bad_value_gets_one_sentence_about_its_field(portrait, speech, setting):
    with pytest.raises(InputError) as refusal:
        read_inputs(portrait, speech, Settings(**setting))
    assert [refusal.value.field] == list(setting) and refusal.value.field in str(refusal.value)
