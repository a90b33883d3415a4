"""A live session makes the video that `generate` would, as a stream that plays while it grows."""

import gc
import io
import threading
from dataclasses import replace
from itertools import count

import av
import numpy as np
import pytest
import torch

from tests.support.media_samples import likeness, sound_of, voice, write_video
from tests.support.reference import PORTRAIT, all_frames
from tests.support.speech import in_pieces, pcm, write_wav
from warmtalk import InputError, LiveFrame, LiveSession, Settings, read_inputs
from warmtalk.config.windows import window_from
from warmtalk.request.inputs import LiveFeed
from warmtalk.request.rolling_buffer import with_speech

QUICK = Settings(size="16x16", preset="fast")


@pytest.fixture
def pipeline(tiny_pipeline):
    return tiny_pipeline(model="flashtalk")


@pytest.mark.parametrize(("rate", "seconds"), [(16_000, 2.24), (24_000, 1.5), (44_100, 1.14), (48_000, 2.3)])
def test_it_gives_the_frames_of_generate(pipeline, tmp_path, rate, seconds):
    speech = pcm(voice(seconds, rate))
    inputs = read_inputs(PORTRAIT, write_wav(tmp_path / "speech.wav", speech, rate), QUICK, pipeline.profile)
    session = LiveSession(pipeline, PORTRAIT, QUICK, sample_rate=rate, idle=False)

    def talk():
        for piece in in_pieces(speech, seed=rate):
            session.feed(piece)
        session.end()

    windows = list(session.windows(on_ready=threading.Thread(target=talk).start))
    assert np.array_equal(all_frames(windows), all_frames(pipeline.windows(inputs)))
    assert windows[-1].speech_seconds == pytest.approx(seconds, abs=0.04)


@pytest.mark.parametrize("flushed", [False, True])
def test_the_stream_is_one_mp4_with_the_speech(pipeline, tmp_path, flushed):
    session, fragments = LiveSession(pipeline, PORTRAIT, QUICK, sample_rate=24_000, idle=False), []
    session.feed(voice(1.6, 24_000))
    session.flush() if flushed else session.end()

    def on_fragment(fragment, window):
        fragments.append(fragment)
        if window and window.index == 1:
            session.end()

    session.stream(on_fragment)
    with av.open(io.BytesIO(fragments[0])) as first_window:
        assert len(list(first_window.decode(video=0))) == 28
    (path := tmp_path / "live.mp4").write_bytes(b"".join(fragments))
    with av.open(path) as container:
        times = [frame.time for frame in container.decode(video=0)]
    with av.open(path) as container:
        lead = times[0] - next(container.decode(audio=0)).time
    (sound,), rate = sound_of(path)
    sound = sound[round(lead * rate) :]
    assert np.allclose(np.diff(times), 0.04) and len(times) == (56 if flushed else 40)
    assert 0 <= len(sound) - len(times) * 960 < 1024 and likeness(sound, voice(1.6, 24_000)) > 0.99


def test_infinitetalk_can_be_live_too(tiny_pipeline):
    session = LiveSession(tiny_pipeline(), PORTRAIT, Settings(size="16x16", steps=1, window=13, audio_guidance=2))
    session.feed(voice(0.4))
    session.end()
    assert session.window_seconds == 0.16 and [len(window.frames) for window in session.windows()] == [4, 4, 2]


def test_a_session_with_no_speech_makes_nothing(pipeline):
    session, fragments = LiveSession(pipeline, PORTRAIT, QUICK), []
    session.end()
    session.stream(lambda fragment, window: fragments.append(fragment))
    assert fragments == []
    with pytest.raises(InputError, match="has ended"):
        session.feed(b"\0\0")


def test_what_a_session_cannot_start_from(tiny_pipeline, tmp_path):
    with pytest.raises(InputError, match="needs a still picture"):
        LiveSession(tiny_pipeline(), write_video(tmp_path / "clip", [0, 0.04]))
    with pytest.raises(InputError, match="first_window has no effect"):
        LiveSession(tiny_pipeline(), PORTRAIT, Settings(first_window=17))
    with pytest.raises(InputError, match="sample_rate must be one of"):
        LiveSession(tiny_pipeline(), PORTRAIT, sample_rate=17_000)


def test_played_with_idle_off_it_gives_the_frames_of_generate(pipeline, tmp_path):
    speech, outputs = pcm(voice(1.28)), []
    inputs = read_inputs(PORTRAIT, write_wav(tmp_path / "speech.wav", speech, 16_000), QUICK, pipeline.profile)
    session = LiveSession(pipeline, PORTRAIT, QUICK, idle=False)
    session.feed(speech)
    session.end()
    session.play(outputs.append)
    frames = [output.pixels for output in outputs if isinstance(output, LiveFrame)]
    assert np.array_equal(frames, all_frames(pipeline.windows(inputs)))


def test_after_a_cut_the_model_goes_on_from_the_five_frames_that_were_sent(pipeline, monkeypatch):
    encoded, frames, encode = [], [], pipeline.encode
    monkeypatch.setattr(pipeline, "encode", lambda clip, *rest: encoded.append(clip) or encode(clip, *rest))
    session = LiveSession(pipeline, PORTRAIT, QUICK, idle=False)
    session.feed(voice(10))

    def on_output(output):
        if isinstance(output, LiveFrame):
            frames.append(output)
        if isinstance(output, LiveFrame) and output.index == 9:
            session.interrupt()
            session.feed(voice(0.2))
            session.end()

    session.play(on_output)
    assert len(frames) == 10 + 5
    sent = np.stack([frame.pixels for frame in frames[5:10]]).transpose(3, 0, 1, 2)
    assert any(clip.shape == sent.shape and np.abs((clip.numpy() + 1) * 127.5 - sent).max() < 1e-3 for clip in encoded)


def test_an_error_in_the_viewer_ends_the_session(pipeline):
    with pytest.raises(ZeroDivisionError):
        LiveSession(pipeline, PORTRAIT, QUICK).play(lambda _: 1 / 0)


@pytest.mark.parametrize("stage", ["denoise", "decode"])
def test_a_dropped_window_frees_its_tensors_without_the_garbage_collector(pipeline, tmp_path, stage):
    """On a GPU they are gigabytes, and the collector runs by the number of objects."""
    inputs = read_inputs(PORTRAIT, write_wav(tmp_path / "speech.wav", pcm(voice(1)), 16_000), QUICK, pipeline.profile)
    window_spec = with_speech(window_from(0, 28, inputs.settings), voice(1))
    chunks, checks, tensors = [], count(), []

    def window_specs():
        for _ in range(3):
            tensors.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            chunks.clear()
            yield window_spec

    def is_dropped():
        return next(checks) % 2 if stage == "denoise" else bool(chunks)

    gc.collect()
    gc.disable()
    try:
        assert not list(pipeline.windows(replace(inputs, live=LiveFeed(window_specs(), is_dropped, chunks.append))))
    finally:
        gc.enable()
    assert tensors[1] == tensors[2]
