"""Named sizes, and the plan of windows for any length."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmtalk import InputError, Profile, Settings
from warmtalk.config.geometry import BUCKETS, Size
from warmtalk.config.settings import FPS, SAMPLE_RATE, SAMPLES_PER_FRAME
from warmtalk.config.windows import latent_frames, plan_windows
from warmtalk.media.read.recording import Recording
from warmtalk.media.write.soundtrack import Soundtrack

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
SQUARE = Size(500, 500)


@pytest.mark.parametrize(
    "name, picture, size",
    [
        ("480p", (1920, 1080), "896x448"),
        ("480p", (1080, 1920), "448x832"),
        ("480P", (3024, 4032), "576x704"),
        ("480p", (5000, 100), "1216x320"),
        ("480p", (1000, 584), "896x448"),  # upstream's boundary is at .585, where the exact shapes' is at .583
        ("720p", (1920, 1080), "1280x704"),
        ("720p", (1080, 1920), "704x1280"),
        ("720p", SQUARE, "960x960"),
        ("16:9", (1080, 1920), "832x448"),
        ("9:16", SQUARE, "448x832"),
        ("1:1", (1920, 1080), "640x640"),
        ("720p-16:9", SQUARE, "1280x704"),
        ("720p-9:16", SQUARE, "704x1280"),
        ("720p-1:1", (1920, 1080), "960x960"),
        (" 64 × 48", SQUARE, "64x48"),
    ],
)
def test_named_sizes(name, picture, size):
    assert Settings(size=name).resolved(Profile(), Size(*picture)).size == size


@pytest.mark.parametrize("name", BUCKETS)
def test_every_bucket_is_chosen_for_its_own_shape(name):
    sizes = [Size.parse(size) for size in BUCKETS[name].split()]
    assert [Size.choose(name, size) for size in sizes] == sizes


@pytest.mark.parametrize(
    "size, cause", [("1080p", "one of 480p, 720p"), ("", "one of"), ("100x100", "multiples of 16")]
)
def test_an_invalid_size_is_refused(size, cause):
    with pytest.raises(InputError, match=cause):
        Settings(size=size)


@pytest.mark.parametrize(
    "profile, steps, warned",
    [
        (Profile(lora_scale=0), None, True),
        (Profile(lora_scale=0), 40, False),
        (Profile(lora_scale=0, loras=("other.safetensors",)), None, False),
        (Profile(lora_scale=0, tiny=True), None, False),
        (Profile(), None, False),
    ],
)
def test_few_steps_with_no_lora_are_announced(caplog, profile, steps, warned):
    Settings(steps=steps).resolved(profile, SQUARE)
    assert ("With no LoRA, 4 steps" in caplog.text) == warned


@st.composite
def windowings(draw):
    window = draw(st.integers(1, 60))
    first = draw(st.integers(1, window))
    motion = draw(st.integers(0, first - 1))
    chosen = Settings(window=4 * window + 1, first_window=4 * first + 1, motion_frames=4 * motion + 1)
    return chosen.resolved(Profile(), SQUARE)


@seeded
@given(windowings(), st.integers(5, 500) | st.integers(5, 3600 * FPS))
def test_each_frame_is_generated_once(chosen, frames):
    window_specs, made = plan_windows(frames, chosen), 0
    for index, window_spec in enumerate(window_specs):
        assert window_spec.length == (chosen.window if index else chosen.first_window)
        assert window_spec.new.start == (chosen.motion_frames if index else 0)
        assert window_spec.start + window_spec.new.start == made
        assert window_spec.new.start < window_spec.new.stop <= window_spec.length
        assert (
            window_spec.new.stop == window_spec.length or window_spec is window_specs[-1]
        )  # the next window starts from this one's very end
        assert 0 <= 4 * latent_frames(window_spec.new.stop) - 3 - window_spec.new.stop < 4
        made = window_spec.start + window_spec.new.stop
    assert made == frames


@seeded
@given(
    windowings(),
    st.lists(st.integers(SAMPLE_RATE // 5, 1800 * SAMPLE_RATE), min_size=1, max_size=2),
    st.sampled_from([8000, 11025, 16000, 22050, 37800, 44100, 48000, 96000]),
    st.booleans(),
)
def test_sound_and_picture_end_within_a_frame(chosen, lengths, rate, in_turn):
    recordings = [Recording(None, "", range(length), (), rate, ("FC",), 1.0) for length in lengths]
    samples = sum(lengths) if in_turn else max(lengths)
    window_specs = plan_windows(samples // SAMPLES_PER_FRAME, chosen)
    frames = sum(window_spec.new.stop - window_spec.new.start for window_spec in window_specs)
    track = Soundtrack(recordings, frames, in_turn)
    assert 0 <= track.samples * FPS - frames * track.rate < track.rate
    assert abs(track.samples / track.rate - samples / SAMPLE_RATE) <= 1 / FPS
