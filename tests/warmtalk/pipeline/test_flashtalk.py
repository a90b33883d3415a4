"""FlashTalk gives the frames that its authors' code gave, and refuses by name what it cannot do."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import warmtalk
from tests.support.media_samples import write_video
from tests.support.reference import (
    FLASHTALK_CASES,
    PORTRAIT,
    SPEECH,
    VALUES,
    all_frames,
    assert_as_upstream,
    assert_within,
    case_inputs,
    values,
)
from warmtalk import InputError, Profile, Settings, read_inputs
from warmtalk.pipeline.conditioning import Conditioning
from warmtalk.pipeline.core import WindowState

FLASHTALK = Profile(model="flashtalk", tiny=True)


@pytest.fixture
def pipeline(tiny_pipeline):
    return tiny_pipeline(model="flashtalk")


@pytest.mark.parametrize("name", FLASHTALK_CASES)
def test_case(pipeline, name):
    assert_as_upstream(pipeline.windows(case_inputs(name)), name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_each_window_hears_the_last_eight_seconds_at_their_own_loudness(pipeline, device, monkeypatch):
    if device == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        pipeline = warmtalk.load(replace(FLASHTALK, backend="fp8"))
    inputs = read_inputs(PORTRAIT, VALUES / "inputs/quiet_then_loud_241.wav", profile=FLASHTALK)
    conditioning = Conditioning(inputs, pipeline.encoders, pipeline.dit, pipeline.encode, pipeline.device)
    heard, expected = (
        [conditioning.audio_features(window_spec) for window_spec in inputs.window_specs()],
        values("flashtalk_audio"),
    )
    assert_within(torch.stack([rows[165:200] for (rows,), _ in heard]), expected["rows"], 1e-4)
    (rows,), start = heard[1]
    assert_within(pipeline.dit.stem.embed_audio(rows, start, 9), expected["tokens_window_1"], 1e-4)


def test_a_resumed_job_gives_the_same_frames(pipeline):
    first, *rest = pipeline.windows(inputs := case_inputs("flashtalk_two_steps"))
    resumed = pipeline.windows(inputs, WindowState.from_bytes(first.window_state.to_bytes()))
    assert np.array_equal(all_frames(resumed), all_frames(rest))


@pytest.mark.parametrize(("preset", "steps"), [("standard", 4), ("fast", 2)])
def test_defaults(preset, steps):
    settings = read_inputs(PORTRAIT, SPEECH, Settings(preset=preset), FLASHTALK).settings
    assert (settings.window, settings.motion_frames, settings.steps, settings.shift) == (33, 5, steps, 5)


@pytest.mark.parametrize(
    "setting",
    [
        {"window": 81},
        {"first_window": 17},
        {"motion_frames": 9},
        {"preset": "expressive"},
        {"preset": "draft"},
        {"text_guidance": 2},
        {"audio_guidance": 2},
    ],
    ids=str,
)
def test_a_setting_that_it_was_not_trained_for(setting):
    with pytest.raises(InputError, match="flashtalk") as refusal:
        read_inputs(PORTRAIT, SPEECH, Settings(**setting), FLASHTALK)
    assert [refusal.value.field] == list(setting)


@pytest.mark.parametrize("key", [{"window": 81}, {"two_speakers": True}, {"lora_scale": 0.5}], ids=str)
def test_a_profile_that_it_cannot_follow(key):
    with pytest.raises(InputError, match="flashtalk") as refusal:
        Profile(model="flashtalk", **key)
    assert [refusal.value.field] == list(key)


def test_a_window_that_was_not_chosen_follows_the_model():
    assert (replace(Profile(), model="flashtalk").window, replace(FLASHTALK, model="infinitetalk").window) == (33, 81)
    assert replace(Profile(model="flashtalk", window=33), model="infinitetalk").window == 33


def test_it_takes_one_speaker_and_a_still_picture(tmp_path):
    with pytest.raises(InputError, match="flashtalk takes one speaker"):
        read_inputs(PORTRAIT, SPEECH, profile=FLASHTALK, second_audio=SPEECH)
    with pytest.raises(InputError, match="clip is a video, and flashtalk cannot dub"):
        read_inputs(write_video(tmp_path / "clip", [0, 0.04]), SPEECH, profile=FLASHTALK)


def test_inputs_that_were_read_for_the_other_model_are_refused(pipeline):
    with pytest.raises(InputError, match="read for infinitetalk"):
        next(pipeline.windows(read_inputs(PORTRAIT, SPEECH)))
