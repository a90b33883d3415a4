"""Music under a voice. Each is a tone of its own pitch, so that its level in the mix can be measured."""

import tracemalloc

import numpy as np
import pytest

from tests.support.media_samples import write_audio
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.soundtrack import Soundtrack

VOICE_HZ, MUSIC_HZ = 400, 600  # which a loudness meter weighs alike


def tone(hertz, seconds, rate, peak):
    return (peak * np.cos(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


@pytest.fixture
def mix(tmp_path):
    """Ten seconds, in which the voice speaks from 2 to 5, with a short gap. The music is stereo."""

    def mix(voice_peak=0.3, music_peak=0.9, music_seconds=1.5, frames=250):
        speech = tone(VOICE_HZ, 10, 16_000, voice_peak)
        speech[:32_000] = speech[56_000:62_400] = speech[80_000:] = 0
        voice = read_recording(write_audio(tmp_path / "voice.wav", speech))
        stereo = np.stack([tone(MUSIC_HZ, music_seconds, 24_000, music_peak)] * 2)
        music = read_recording(write_audio(tmp_path / "music.wav", stereo, 24_000), is_speech=False)
        return Soundtrack([voice], frames, music=music.without_samples())

    return mix


def decibels(sound, hertz, at):
    part = sound[round(at * 24_000) :][:2400, 0]
    return 20 * np.log10(abs(part @ np.exp(2j * np.pi * hertz * np.arange(2400) / 24_000)) / 1200 + 1e-9)


@pytest.mark.parametrize(("music_peak", "music_seconds"), [(0.9, 1.5), (0.02, 14)])
def test_any_music_is_ducked_to_the_same_level_and_fitted_to_length(mix, music_peak, music_seconds):
    sound = np.concatenate(list(mix(music_peak=music_peak, music_seconds=music_seconds)))
    assert sound.shape == (240_000, 2)
    voice = decibels(sound, VOICE_HZ, 2.5)
    assert voice == pytest.approx(20 * np.log10(0.3), abs=0.05)
    in_pauses, under_speech = (0.5, 6.5, 7.7), (1.95, 2.5, 3.65, 4.85)
    assert [decibels(sound, MUSIC_HZ, at) - voice for at in in_pauses] == pytest.approx([-8] * 3, abs=1.5)
    assert [decibels(sound, MUSIC_HZ, at) - voice for at in under_speech] == pytest.approx([-20] * 4, abs=1.5)
    assert np.abs(sound[-240:]).max() < 0.001


def test_a_loop_that_ends_at_another_phase_does_not_click(mix):
    sound = np.concatenate(list(mix(music_seconds=0.7 + 0.5 / MUSIC_HZ)))[:36_000, 0]
    assert np.abs(np.diff(sound)).max() < 1.1 * np.abs(sound).max() * 2 * np.pi * MUSIC_HZ / 24_000


def test_a_voice_at_full_scale_does_not_clip(mix):
    assert max(np.abs(block).max() for block in mix(voice_peak=0.999)) == pytest.approx(0.89)


def test_memory_does_not_grow_with_the_video(mix):
    def peak_bytes(seconds):
        soundtrack = mix(music_seconds=14, frames=25 * seconds)
        tracemalloc.start()
        try:
            assert sum(map(len, soundtrack)) == 24_000 * seconds
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(120) < 1.2 * peak_bytes(30)
