"""A video that is its own audio stays in sync, and nothing of a source is left out without a word."""

import shutil

import av
import numpy as np
import pytest

from tests.support.media_samples import SIZE, likeness, marker, picture, voice, write_audio, write_video
from warmtalk import InputError, Settings, read_inputs
from warmtalk.config.geometry import Size
from warmtalk.media.write.soundtrack import Soundtrack

SETTINGS = Settings(size=str(SIZE))
SOUND = np.concatenate([np.zeros(8000, np.float32), voice(1.5)])  # it speaks from 0.5 s


def write_clip(folder, format, picture_start, sound_start):
    """In an MP4, a start after zero becomes an empty edit, and one before zero an edit that cuts."""
    parts = write_video(folder / "picture.mp4"), write_audio(folder / "sound.m4a", SOUND, codec="aac", format="mp4")
    with av.open(parts[0]) as video, av.open(parts[1]) as audio, av.open(folder / "clip", "w", format) as clip:
        streams = [clip.add_stream_from_template(each.streams[0]) for each in (video, audio)]
        for part, stream, start in zip((video, audio), streams, (picture_start, sound_start), strict=True):
            for packet in filter(lambda packet: packet.size, part.demux()):
                shift = round(start / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                clip.mux(packet)
    return folder / "clip"


def speech_start(samples):
    return np.correlate(np.pad(samples, (0, 8000))[::8], voice(1.5)[::8]).argmax() / 2000


@pytest.mark.parametrize(
    ("format", "picture_start", "sound_start"),
    [
        ("mp4", 0, 0),
        ("mp4", 0, 0.6),
        ("mp4", 0.3, 0),
        ("mp4", -0.2, 0),
        ("mp4", 0.2, -0.25),
        ("mp4", -0.2, 0.4),
        ("matroska", 1, 1.6),
        ("mpegts", 5.4, 5),
    ],
)
def test_a_clips_own_sound_keeps_its_offset(tmp_path, format, picture_start, sound_start):
    clip = write_clip(tmp_path, format, picture_start, sound_start)
    inputs = read_inputs(clip, shutil.copy(clip, tmp_path / "upload"), SETTINGS)
    spoken_at = speech_start(inputs.waveforms[0])
    assert speech_start(np.concatenate([*Soundtrack(inputs.recordings, inputs.frames)])[:, 0]) == spoken_at
    assert likeness(inputs.waveforms[0][round(16_000 * spoken_at) :], voice(1.5)) > 0.9
    shown = marker(inputs.picture(40)) / 25 - (40 / 25 - spoken_at)  # the picture's own time as the speech starts
    assert picture_start + shown == pytest.approx(sound_start + 0.5, abs=0.015)
    assert any("offset is kept" in note for note in inputs.notes) == (max(picture_start, 0) != max(sound_start, 0))


def test_vocals_wait_with_the_clips_soundtrack_and_other_audio_does_not(tmp_path):
    clip, vocals = write_clip(tmp_path, "mp4", 0, 0.6), write_audio(tmp_path / "vocals.wav", SOUND)
    assert speech_start(read_inputs(clip, vocals, SETTINGS).waveforms[0]) == 0.5
    inputs = read_inputs(clip, vocals, SETTINGS, soundtrack=clip)
    assert inputs.recordings[0].delay == len(inputs.waveforms[0]) - len(SOUND) > 8000


@pytest.mark.parametrize(("seconds", "said"), [(1.2, ["last 0.8 s are left out"]), (2, []), (3, ["ends at 2.0 s"])])
def test_a_voice_of_another_length_than_the_video_is_noted(tmp_path, seconds, said):
    notes = read_inputs(write_video(tmp_path / "clip"), write_audio(tmp_path / "voice", voice(seconds)), SETTINGS).notes
    assert all(words in note for words, note in zip(said, notes, strict=True))


@pytest.fixture
def read_pair(tmp_path):
    picture(Size(320, 180)).save(pair := tmp_path / "pair.png")
    speech = write_audio(tmp_path / "speech.wav")
    return lambda **settings: read_inputs(pair, speech, Settings(**settings), second_audio=speech)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"size": "96x176"}, "Speaker 1 is taken to be in the left half"),
        ({"size": "176x176", "focus": "0.3,0.5"}, "Speaker 2 is taken to be in the right half"),
        ({"size": "320x176", "output_size": "90x160"}, "most of which 90x160 crops away"),
        ({"size": "320x176", "output_size": "90x160", "boxes": "0,0,80,180;130,0,200,180"}, "Speaker 1's box"),
    ],
)
def test_a_speaker_whom_the_crop_removes_is_refused(read_pair, settings, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_pair(**settings)
    assert refusal.value.field == "boxes"


def test_a_box_that_the_crop_halves_is_noted(read_pair):
    assert "Speaker 2's box" in read_pair(size="176x176", boxes="80,0,150,180;220,0,320,180").notes[-1]
    assert not any("box" in note for note in read_pair(size="176x176").notes)
