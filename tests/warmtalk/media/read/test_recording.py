"""Any recording reaches the model as the same 16 kHz signal, unshifted and at a standard loudness."""

import tracemalloc

import numpy as np
import pyloudnorm
import pytest
from safetensors.numpy import load_file

from tests.support.media_samples import VALUES, likeness, voice, write_audio
from warmtalk.media.read.recording import loudness, read_recording


@pytest.fixture
def path(tmp_path):
    return tmp_path / "MISLEADING.AAC"


def test_digital_silence_leaves_no_subnormal_floats_in_the_meter(monkeypatch):
    filtered, apply = [], pyloudnorm.IIRfilter.apply_filter
    monkeypatch.setattr(pyloudnorm.IIRfilter, "apply_filter", lambda *it: filtered.append(apply(*it)) or filtered[-1])
    loudness(np.pad(voice(1), (0, 7 * 16_000)))
    assert np.abs(filtered)[np.nonzero(filtered)].min() >= np.finfo(float).smallest_normal


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("gain", [1, 0.01])
def test_the_silent_tail_is_found_at_any_level_and_outlasts_the_samples(tmp_path, normalize, gain):
    tone = gain * 0.3 * np.sin(np.arange(16_000) / 9)
    recording = read_recording(write_audio(tmp_path / "tone.wav", np.pad(tone, (0, 8_000))), normalize=normalize)
    assert recording.without_samples().delayed(100).silent_tail == 8_000


def test_loudness_equals_the_reference():
    recording = read_recording(VALUES / "inputs/speech_37.wav")
    assert (recording.frames, recording.notes, recording.speech.dtype) == (37, (), np.float32)
    expected = load_file(VALUES / "audio_encoder.safetensors")["normalized"]
    np.testing.assert_allclose(recording.speech, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seconds", [59.98, 60.12, 60.37, 131.06])
def test_loudness_in_pieces_equals_loudness_at_once(seconds):
    speech = voice(seconds) * np.geomspace(1e-4, 1, round(seconds * 16_000), dtype=np.float32)  # through both gates
    assert loudness(speech) == pytest.approx(pyloudnorm.Meter(16_000).integrated_loudness(speech), abs=1e-3)


@pytest.mark.parametrize(
    "made",
    [
        *[{"codec": f"pcm_{kind}"} for kind in ("u8", "s24le", "s32le", "s64le", "f32le", "f64le", "mulaw")],
        *[{"rate": rate} for rate in (8000, 22_050, 96_000, 192_000)],
        {"piped": True},
        {"options": {"rf64": "always"}},
        {"options": {"rf64": "always"}, "piped": True},
        {"codec": "pcm_s16be", "format": "aiff"},
        {"format": "caf"},
        {"codec": "flac", "format": "flac"},
        {"codec": "flac", "format": "flac", "piped": True},
        {"codec": "libmp3lame", "format": "mp3", "rate": 44_100},
        {"codec": "libmp3lame", "format": "mp3", "rate": 44_100, "beside": "cover"},
        {"codec": "aac", "format": "ipod", "rate": 48_000},
        {"codec": "aac", "format": "ipod", "rate": 8000},
        {"codec": "aac", "format": "mp4", "rate": 48_000, "beside": "video"},
        {"codec": "libopus", "format": "ogg", "rate": 48_000},
        {"codec": "libopus", "format": "webm", "rate": 48_000, "piped": True, "options": {"live": "1"}},
        {"format": "matroska", "retime": lambda seconds: seconds + 7},
    ],
    ids=lambda made: ",".join(str(value) if isinstance(value, str) else key for key, value in made.items()),
)
def test_formats(path, made):
    recording = read_recording(write_audio(path, **made))
    assert (recording.frames, recording.notes) == (25, ())
    assert likeness(recording.speech, voice()) > 0.99
    assert loudness(recording.speech) == pytest.approx(-23, abs=0.01)


def test_opus_whose_container_understates_its_delay(path):
    webm = write_audio(path, None, 48_000, "libopus", "webm").read_bytes()
    delay = b"\x56\xaa\x83" + (6_500_000).to_bytes(3)  # the CodecDelay element, in nanoseconds
    assert delay in webm
    path.write_bytes(webm.replace(delay, delay[:3] + (2_166_667).to_bytes(3)))
    assert likeness(read_recording(path).speech, voice()) > 0.99


def test_tags_in_a_legacy_encoding(path):
    wav = write_audio(path).read_bytes()
    assert b"Lavf" in wav
    path.write_bytes(wav.replace(b"Lavf", "café".encode("latin-1")))
    assert read_recording(path).frames == 25


def test_rate_and_channels_may_change_midstream(path):
    first = write_audio(path, voice(1, 44_100), 44_100, "aac", "adts").read_bytes()
    start = len(read_recording(path).speech)
    second = write_audio(path, [voice(1, 24_000, 230)] * 2, 24_000, "aac", "adts").read_bytes()
    alone = read_recording(path).speech
    path.write_bytes(first + second)
    joined = read_recording(path).speech
    assert len(joined) == pytest.approx(start + len(alone), abs=2)
    assert likeness(joined[start:], alone) > 0.95


def test_a_pause_in_the_timestamps_is_kept(path):
    write_audio(path, format="matroska", retime=lambda seconds: seconds + (seconds >= 0.5))
    assert likeness(read_recording(path).speech, np.insert(voice(), 8000, np.zeros(16_000))) > 0.999


@pytest.mark.parametrize(
    ("gains", "noted"), [((0, 1), False), ((1, 1), False), ((1, -1), True), ((0, 0, 1, 0, 0, 0), False)]
)
def test_speech_is_found_in_any_channel(path, gains, noted):
    recording = read_recording(write_audio(path, np.outer(gains, voice()), codec="flac", format="flac"))
    assert abs(likeness(recording.speech, voice())) > 0.999
    assert loudness(recording.speech) == pytest.approx(-23, abs=0.01)
    assert any("out of phase" in note for note in recording.notes) == noted


def test_different_channels_are_averaged(path):
    left, right = voice(), voice(pitch=260) / 2
    assert likeness(read_recording(write_audio(path, [left, right])).speech, left + right) > 0.9999


@pytest.mark.parametrize("frames", [5, 9, 10, 29, 81, 82, 1125])
def test_every_length_gives_its_frames(path, frames):
    recording = read_recording(write_audio(path, voice(frames / 25)))
    assert recording.frames == frames
    assert recording.speech.std() == pytest.approx(0.07, abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seconds", [0.2, 2])
def test_silence_is_left_alone_and_announced(path, seconds):
    recording = read_recording(write_audio(path, np.zeros((2, round(seconds * 16_000)))))
    assert not recording.speech.any()
    (note,) = recording.notes
    assert "silent" in note


@pytest.mark.parametrize("samples", [np.clip(20 * voice(), -1, 1), voice() * 2**31], ids=["clipped", "unscaled"])
def test_very_loud_recordings(path, samples):
    recording = read_recording(write_audio(path, samples, codec="pcm_f32le"))
    assert loudness(recording.speech) == pytest.approx(-23, abs=0.01)


def test_the_full_rate_signal_is_never_held(path):
    samples = np.tile(voice(1, 96_000), (6, 20))
    write_audio(path, samples, 96_000)
    tracemalloc.start()
    try:
        assert read_recording(path).frames == 500
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < samples.nbytes / 4


@pytest.mark.parametrize(
    "tail", [b"LIST" + (900).to_bytes(4, "little") + b"x" * 900, b"ID3\x04" + b"\x01" * 900, bytes(9000), b"TAG" * 42]
)
def test_what_follows_a_wav_is_not_heard(path, tail):
    path.write_bytes(write_audio(path).read_bytes() + tail)
    assert len(read_recording(path).speech) == 16_000


def test_a_wav_whose_header_is_out_of_date_is_heard_whole(path):
    first_second = write_audio(path).read_bytes()
    path.write_bytes(first_second + write_audio(path, voice(3)).read_bytes()[len(first_second) :])
    speech = read_recording(path).speech
    assert len(speech) == 48_000 and likeness(speech, voice(3)) > 0.999
