"""What the pipeline promises beside the right frames: resuming, stopping, failing loudly, and doing nothing twice."""

from collections import Counter
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

import warmtalk
from tests.support.reference import PORTRAIT, SPEECH, all_frames
from warmtalk import GenerationError, Profile, Settings, UnavailableError
from warmtalk.pipeline.core import WindowState


@pytest.fixture(scope="module")
def pipeline(tiny_pipeline):
    return tiny_pipeline(lora_scale=1.0)


def small(**settings):
    return warmtalk.read_inputs(PORTRAIT, SPEECH, Settings(size="16x16", window=17, motion_frames=5, **settings))


def test_a_resumed_job_gives_the_same_frames(pipeline):
    whole = list(pipeline.windows(small()))
    rest = list(pipeline.windows(small(), resume=WindowState.from_bytes(whole[0].window_state.to_bytes())))
    assert [window.index for window in rest] == [1, 2] and rest[-1].window_state is None
    assert np.array_equal(all_frames(rest), all_frames(whole[1:]))


def test_a_shorter_first_window_is_a_window_of_that_length(pipeline):
    inputs = small(first_window=9, preset="expressive")
    windows = list(pipeline.windows(inputs))
    alone = next(pipeline.windows(replace(inputs, settings=replace(inputs.settings, window=9))))
    assert [len(window.frames) for window in windows] == [9, 12, 12, 4]
    assert np.abs(windows[0].frames.astype(int) - alone.frames).max() <= 1


def test_a_job_can_be_stopped_while_its_audio_is_encoded(pipeline):
    layers_run = []

    def stop_in_the_second_layer(_):
        if layers_run:
            raise InterruptedError

    layers = pipeline.encoders.audio.model.encoder.layers
    hooks = [layer.feed_forward.register_forward_hook(lambda *_: layers_run.append(1)) for layer in layers]
    with pytest.raises(InterruptedError):
        next(pipeline.windows(small(), on_progress=stop_in_the_second_layer))
    for hook in hooks:
        hook.remove()
    assert len(layers_run) == 1 < len(layers)


def test_progress_rises_to_one(pipeline):
    fractions = []
    list(pipeline.windows(small(), on_progress=lambda at: fractions.append(at.fraction)))
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0, 1)


@pytest.mark.parametrize(
    ("settings", "forwards", "prompts"),
    [
        ({}, 4, 1),
        ({"audio_guidance": 2}, 8, 1),
        ({"text_guidance": 3}, 8, 2),
        ({"text_guidance": 3, "audio_guidance": 2}, 12, 2),
    ],
)
def test_nothing_is_computed_twice_or_for_nothing(pipeline, settings, forwards, prompts):
    block, calls = pipeline.dit.blocks[0], Counter()
    watched = {
        "forward": block,
        "text": pipeline.encoders.text.model,
        "text keys": block.cross_attn.k,
        "image": pipeline.encoders.image.model,
        "image keys": block.cross_attn.k_img,
        "time": pipeline.dit.stem.time_embedding,
    }
    hooks = [layer.register_forward_hook(lambda *_, name=name: calls.update([name])) for name, layer in watched.items()]
    windows = len(list(pipeline.windows(small(**settings))))
    for hook in hooks:
        hook.remove()
    once = {"text": prompts, "text keys": prompts, "image": 1, "image keys": 1, "time": 4}
    assert calls == {"forward": windows * forwards, **once}


def test_the_shortest_audio_makes_a_video(pipeline, tmp_path):
    import wave

    with wave.open(str(SPEECH)) as whole, wave.open(str(tmp_path / "short.wav"), "wb") as short:
        short.setparams(whole.getparams())
        short.writeframes(whole.readframes(3200))
    inputs = warmtalk.read_inputs(PORTRAIT, tmp_path / "short.wav", Settings(size="32x32", window=17))
    warmtalk.generate(pipeline, inputs, tmp_path / "out.mp4")
    with av.open(tmp_path / "out.mp4") as video:
        assert len(list(video.decode(video=0))) == 5


def test_values_that_are_not_finite_fail_the_job_and_leave_no_file(pipeline, tmp_path):
    calls = iter(range(100))
    hook = pipeline.dit.blocks[1].register_forward_hook(lambda _, __, x: x * torch.nan if next(calls) == 5 else x)
    try:
        with pytest.raises(GenerationError, match=r"Window 2 of 3 .* not finite"):
            warmtalk.generate(pipeline, small(), tmp_path / "out.mp4")
    finally:
        hook.remove()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "asked",
    [{"backend": "int8"}, {"backend": "fp8"}, {"stand_in": True}, {"cuda_graphs": True}]
    + [{"attention": name} for name in ("hopper", "cudnn", "sage", "xformers", "flash-attn")],
)
def test_what_needs_a_gpu_is_refused_without_one(tiny_folder, monkeypatch, asked):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UnavailableError, match="GPU"):
        warmtalk.load(Profile(weights=tiny_folder, **asked))
