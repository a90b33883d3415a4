"""Retakes, prompts over time, takes, and dubbing that keeps the source's motion."""

from dataclasses import replace

import av
import numpy as np
import pytest
import torch

from tests.support.media_samples import difference, likeness, sound_of, voice, write_audio, write_video
from tests.support.reference import PORTRAIT, all_frames
from warmtalk import InputError, Profile, Settings, generate, read_inputs
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.pipeline.core import WindowState
from warmtalk.pipeline.generation import encode_windows, fragment_encoder

QUICK = Settings(size="32x32", steps=1, window=17, motion_frames=5)  # new frames from 0, 17, 29, 41


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("editing") / "speech.wav", voice(2))


@pytest.fixture(scope="module")
def original(tiny_pipeline, speech):
    generate(tiny_pipeline(), read_inputs(PORTRAIT, speech, QUICK), path := speech.with_name("original.mp4"))
    return path


def decoded(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def retake(speech, video, profile=None, **settings):
    return read_inputs(PORTRAIT, speech, replace(QUICK, size=None, seed=1, **settings), profile, continue_from=video)


@pytest.mark.parametrize(("at", "copied"), [(1.16, 29), (0.96, 21), (0.2, 1)])
def test_a_retake_keeps_the_earlier_frames_and_its_sound_in_sync(tiny_pipeline, speech, original, tmp_path, at, copied):
    generate(tiny_pipeline(), retake(speech, original, at=at), new := tmp_path / "retake.mp4")
    before, after, kept = decoded(original), decoded(new), round(25 * at)
    assert len(after) == 50 and np.array_equal(after[:copied], before[:copied])
    assert difference(after[:kept], before[:kept]) < 1 and difference(after[kept:], before[kept:]) > 10
    assert likeness(sound_of(new)[0][0], voice(2)) > 0.99


@torch.no_grad()
def test_the_join_is_that_between_any_two_windows(tiny_pipeline, speech, tmp_path):
    """From a lossless copy of the first window, the second is that of a job resumed on those frames."""
    pipeline, plain = tiny_pipeline(), read_inputs(PORTRAIT, speech, QUICK)
    first = next(pipeline.windows(plain))
    with av.open(tmp_path / "first.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=32, height=32, pix_fmt="bgr0")
        for pixels in first.frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
    inputs = retake(speech, tmp_path / "first.mkv")
    assert inputs.planned_windows() == plain.planned_windows()[1:] and np.array_equal(
        inputs.kept.motion, first.frames[-5:]
    )
    motion = pipeline.encode((torch.from_numpy(first.frames[-5:]).permute(3, 0, 1, 2) / 255 - 0.5) * 2)
    resumed = pipeline.windows(plain, WindowState(1, motion, torch.Generator().manual_seed(1).get_state()))
    assert np.array_equal(next(pipeline.windows(inputs)).frames, next(resumed).frames)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"model": "flashtalk"}, ["original.mp4 was made by infinitetalk, and is continued by flashtalk"]),
        ({"lora_scale": 0.5}, ["original.mp4 was made with other LoRAs or strengths than those that continue it"]),
    ],
)
def test_a_retake_by_another_model_has_a_note(speech, original, changes, expected):
    inputs = read_inputs(PORTRAIT, speech, Settings(at=1), Profile(tiny=True, **changes), continue_from=original)
    assert [note.partition(", so the look")[0] for note in inputs.notes if "the look" in note] == expected


def test_a_retake_has_the_earlier_prompts_unless_it_gives_its_own(tiny_pipeline, speech, tmp_path):
    settings = replace(QUICK, prompt="A man sings.", prompt_at=("1 He bows.",))
    generate(tiny_pipeline(), read_inputs(PORTRAIT, speech, settings, soundtrack=speech), song := tmp_path / "song.mp4")
    same, other = (
        retake(speech, song, tiny_pipeline().profile, at=0.5),
        retake(speech, song, at=0.5, prompt="A man talks."),
    )
    assert (same.settings.prompt, same.settings.prompt_at) == ("A man sings.", ("1 He bows.",))
    assert (other.settings.prompt, other.settings.prompt_at) == ("A man talks.", ())
    assert [each.name for each in same.recordings] == ["song.mp4"]


def test_any_video_can_be_extended(tiny_pipeline, speech, tmp_path):
    foreign = write_video(
        tmp_path / "phone.mp4", np.arange(30) / 30, rate=30, store=lambda image: image.resize((30, 42))
    )
    inputs = read_inputs(PORTRAIT, speech, QUICK, continue_from=foreign)
    generate(tiny_pipeline(), inputs, tmp_path / "longer.mp4")
    frames = decoded(tmp_path / "longer.mp4")
    assert frames.shape == (50, 42, 30, 3) and difference(frames[20], decoded(foreign)[24]) < 6


@pytest.mark.parametrize(
    ("settings", "field", "cause"),
    [
        ({"at": 2.5}, "at", "past the end of original.mp4"),
        ({"at": 0.1}, "at", "At least 0.2 s"),
        ({}, "continue_from", "Nothing is left to make"),
        ({"at": 1, "output_size": "64x64"}, "continue_from", "cannot be continued at 64x64"),
    ],
)
def test_what_cannot_be_continued(speech, original, settings, field, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        retake(speech, original, **settings)
    assert refusal.value.field == field


def test_a_later_prompt_changes_only_later_windows(tiny_pipeline, speech):
    def windows(**settings):
        return list(tiny_pipeline().windows(read_inputs(PORTRAIT, speech, replace(QUICK, **settings))))

    plain, timed = windows(), windows(prompt_at=[(0.7, "A woman sings.")])
    assert [np.array_equal(a.frames, b.frames) for a, b in zip(plain, timed, strict=True)] == [True, True, False, False]
    assert np.array_equal(
        all_frames(windows(prompt_at=["0 A woman sings."])), all_frames(windows(prompt="A woman sings."))
    )


def test_a_prompt_that_no_window_takes_is_noted(speech):
    inputs = read_inputs(PORTRAIT, speech, replace(QUICK, prompt_at=("0.7 One.", "0:00,8 Two.", "1.9 Three.")))
    assert [note[:19] for note in inputs.notes if "prompt" in note] == ["The prompt at 0.7 s", "The prompt at 1.9 s"]


def test_each_take_records_what_makes_it_again(tiny_pipeline, speech, tmp_path):
    pipeline = tiny_pipeline()
    generate(pipeline, read_inputs(PORTRAIT, speech, replace(QUICK, takes=2, seed="random")), tmp_path / "talk.mp4")
    first, second = (read_provenance(tmp_path / f"talk-{take}.mp4") for take in (1, 2))
    assert second["settings"]["seed"] == first["settings"]["seed"] + 1 != 43
    assert (second["model"]["name"], second["inputs"].keys()) == ("infinitetalk", {"source", "audio"})
    settings = {name: value for name, value in second["settings"].items() if name != "prompt_sha256"}
    generate(pipeline, read_inputs(PORTRAIT, speech, Settings(**settings, prompt=QUICK.prompt)), tmp_path / "again.mp4")
    assert np.array_equal(decoded(tmp_path / "again.mp4"), decoded(tmp_path / "talk-2.mp4"))


@torch.no_grad()
def test_keep_motion_starts_from_the_source(tiny_pipeline, speech, tmp_path):
    pipeline, clip = tiny_pipeline(), write_video(tmp_path / "clip.mp4")

    def second_latent(keep_motion):
        inputs = read_inputs(clip, speech, replace(QUICK, keep_motion=keep_motion))
        return inputs, list(pipeline.windows(replace(inputs, frames=29)))[1].latent[:, 2:]

    inputs, unchanged = second_latent(1)
    frames = torch.from_numpy(np.stack([inputs.picture(index) for index in range(12, 29)]))
    torch.testing.assert_close(
        unchanged, pipeline.encode(frames.permute(3, 0, 1, 2) / 127.5 - 1)[:, 2:], atol=1e-4, rtol=0
    )
    none, some, most = ((second_latent(kept)[1] - unchanged).norm() for kept in (0, 0.5, 0.9))
    assert none > some > most > 0


def test_a_job_with_every_option_resumes_to_the_same_bytes(tiny_pipeline, speech, tmp_path):
    pipeline, clip = tiny_pipeline(), write_video(tmp_path / "clip.mp4")
    settings = replace(QUICK, focus="0.2,0.1", output_size="64x36", keep_motion=0.5, prompt_at=("1.4 A man sings.",))
    generate(pipeline, read_inputs(clip, speech, settings), earlier := tmp_path / "earlier.mp4")
    music = write_audio(tmp_path / "music.wav", voice(2, pitch=300))
    inputs = read_inputs(clip, speech, replace(settings, at=0.6, seed=3), continue_from=earlier, soundtrack=music)

    def run(resume=None):
        made, encoder = [], fragment_encoder(inputs, pipeline.profile, resume.windows_done if resume else 0)
        encode_windows(pipeline.windows(inputs, resume), encoder, lambda window, data, _: made.append((window, data)))
        return made

    (first, _), *rest = run()
    assert [data for _, data in run(WindowState.from_bytes(first.window_state.to_bytes()))] == [
        data for _, data in rest
    ]
