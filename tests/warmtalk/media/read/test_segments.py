"""A recording is read whole however it was streamed, cut, joined or tagged. One that really was cut off is refused."""

import struct

import av
import numpy as np
import pytest

from tests.support.media_samples import likeness, voice, write_audio, write_video
from warmtalk import InputError
from warmtalk.media.read.recording import read_recording
from warmtalk.media.read.source import read_source

FORMATS = {  # codec, container
    "wav": ("pcm_s16le", "wav"),
    "w64": ("pcm_s16le", "w64"),
    "aiff": ("pcm_s16be", "aiff"),
    "caf": ("pcm_s16be", "caf"),
    "au": ("pcm_s16be", "au"),
    "flac": ("flac", "flac"),
    "mp3": ("libmp3lame", "mp3"),
    "m4a": ("aac", "ipod"),
    "opus": ("libopus", "ogg"),
    "webm": ("libopus", "webm"),
}
ID3V1 = b"TAG" + b"A title".ljust(90, b"\0") + b"2024" + bytes(30) + b"\xff"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "upload"


def encoded(path, format, samples=None, rate=16_000, **options):
    return write_audio(path, samples, rate, *FORMATS[format], **options).read_bytes()


def read(path, data):
    path.write_bytes(data)
    return read_recording(path)


def id3v2(body=b"TIT2\0\0\0\x06\0\0\x03title"):
    return b"ID3\x04\0\0" + bytes(len(body) >> shift & 0x7F for shift in (21, 14, 7, 0)) + body


def ape(header=True):
    item = struct.pack("<II", 600, 0) + b"Comment\0" + b"x" * 600
    head, foot = (b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, f) for f in (0xA000_0000, header << 31))
    return head * header + item + foot


def hum(seconds=1.0):
    """Loud at both ends, and a whole number of periods, so that any fault at a join is a click."""
    return 0.3 * np.sin(2 * np.pi * 200 * np.arange(round(16_000 * seconds)) / 16_000)


def largest_step(speech):
    return np.abs(np.diff(speech)).max() / np.abs(speech).max()


@pytest.mark.parametrize("length", [0, 10**9, 2 * 10**9, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF])
@pytest.mark.parametrize(
    ("format", "before", "skip", "number"),
    [("wav", b"data", 0, "<I"), ("aiff", b"SSND", 0, ">I"), ("au", b".snd", 4, ">I"), ("caf", b"data", 0, ">Q")],
)
def test_a_placeholder_for_the_length(path, format, before, skip, number, length):
    data = bytearray(encoded(path, format))
    struct.pack_into(number, data, data.index(before) + 4 + skip, length)
    recording = read(path, data)
    assert recording.frames == 25 and likeness(recording.speech, voice()) > 0.999


@pytest.mark.parametrize("format", [format for format in FORMATS if format not in ("m4a", "mp3")])
def test_audio_written_to_a_pipe(path, format):
    recording = read(path, encoded(path, format, piped=True))
    assert (recording.frames, recording.notes) == (25, ()) and likeness(recording.speech, voice()) > 0.99


@pytest.mark.parametrize("format", ["avi", "matroska", "flv", "mpegts", "nut"])
def test_video_written_to_a_pipe(path, format):
    assert read_source(write_video(path, format=format, piped=True)).seconds == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("kept", [slice(0, 20), slice(10, 30), slice(20, None)], ids=["start", "middle", "end"])
@pytest.mark.parametrize("format", ["flac", "mp3"])
def test_a_lossless_cut_keeps_the_header_of_the_original(path, format, kept):
    data = encoded(path, format, voice(4))
    with av.open(path) as container:
        packets = [packet for packet in container.demux() if packet.size]
        seconds = float(sum(packet.duration * packet.time_base for packet in packets[kept]))
    cut = data[: packets[0].pos] + b"".join(map(bytes, packets[kept]))
    recording = read(path, cut)
    assert recording.frames == pytest.approx(25 * seconds, abs=3)
    assert "shorter than its header says" in recording.notes[-1]
    with pytest.raises(InputError, match="truncated"):
        read(path, cut[: -packets[kept][-1].size // 2])


@pytest.mark.parametrize("between", [b"", ID3V1 + id3v2()], ids=["bare", "tagged"])
@pytest.mark.parametrize("format", FORMATS)
def test_files_joined_end_to_end(path, format, between):
    pieces = [voice(1, pitch=pitch) for pitch in (170, 230, 140)]
    speech = read(path, between.join(encoded(path, format, piece) for piece in pieces)).speech
    assert len(speech) == pytest.approx(48_000, abs=3)
    assert likeness(speech, np.concatenate(pieces)) > 0.98


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("format", ["wav", "aiff", "au", "flac"])
def test_a_join_does_not_click(path, format, piped):
    speech = read(path, 3 * (id3v2() + encoded(path, format, hum(), piped=piped) + ID3V1)).speech
    assert len(speech) == 48_000 and largest_step(speech) < 1.1 * largest_step(hum())


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "opus"])
def test_joined_files_may_differ_in_rate_and_channels(path, format):
    stereo = encoded(path, format, [voice(1, 24_000, 230)] * 2, 24_000)
    speech = read(path, encoded(path, format) + stereo).speech
    assert likeness(speech, np.concatenate([voice(), voice(pitch=230)])) > 0.98


@pytest.mark.parametrize("tag", [id3v2(), ID3V1, ape(), ape(header=False)], ids=["id3v2", "id3v1", "ape", "ape footer"])
def test_a_tag_between_the_frames_of_a_stream_is_not_heard(path, tag):
    data = encoded(path, "mp3", hum(2), options={"write_xing": "0"})
    with av.open(path) as container:
        middle = [packet.pos for packet in container.demux()][25]
    untagged, tagged = read(path, data), read(path, data[:middle] + tag + data[middle:])
    assert tagged.notes == () and np.array_equal(tagged.speech, untagged.speech)


@pytest.mark.parametrize("format", FORMATS)
def test_tags_around_a_file_are_not_heard(path, format):
    cover = id3v2(b"APIC" + np.random.default_rng(0).bytes(50_000))
    data = encoded(path, format)
    plain, tagged = read(path, data), read(path, cover + id3v2() + data + ape() + ID3V1)
    assert tagged.notes == () and np.array_equal(tagged.speech, plain.speech)


@pytest.mark.parametrize("format", FORMATS)
def test_the_last_of_several_files_may_not_be_cut_off(path, format):
    data = encoded(path, format, voice(2))
    with pytest.raises(InputError, match=r"truncated|incomplete"):
        read(path, id3v2() + data + data[: len(data) * 4 // 5 + 1])


def test_a_pause_in_a_voice_note_keeps_its_length(path):
    """AMR stores a pause as one frame of comfort noise, then a byte for each frame that has no data."""
    random = np.random.default_rng(0)
    noise = b"".join(b"\x3c" + random.bytes(31) for _ in range(50))  # a second, at 12.2 kbit/s
    pause = b"\x44" + bytes(5) + b"\x7c" * 49
    before, during, after = read(path, b"#!AMR\n" + noise + pause + noise).speech.reshape(3, 16_000)
    assert min(before.std(), after.std()) > 0.01 and np.abs(during[400:-400]).max() < 1e-3


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_joined_videos_are_refused_by_name(path, format):
    path.write_bytes(2 * write_video(path, format=format).read_bytes())
    with pytest.raises(InputError, match="several video files joined"):
        read_source(path)


def test_silence_around_the_sentences_that_follow_a_stale_header(path):
    sentence = np.pad(voice(0.6), 4800)
    first = encoded(path, "wav", sentence)
    assert len(read(path, first + 2 * first[-2 * len(sentence) :]).speech) == 3 * len(sentence)


@pytest.mark.parametrize("format", ["flac", "mp3", "m4a", "opus", "webm"])
def test_zeros_after_a_file_are_padding_and_zeros_within_it_are_an_unfinished_download(path, format):
    data = encoded(path, format, voice(3), options={"movflags": "faststart"} if format == "m4a" else None)
    assert read(path, data + bytes(4096)).frames == 75
    with pytest.raises(InputError, match=r"truncated|incomplete|unfinished"):
        read(path, data[: len(data) // 2].ljust(len(data), b"\0"))


def test_a_flac_may_keep_the_header_of_its_wav(path):
    header, flac = b"riff" + encoded(path, "wav")[:44], encoded(path, "flac")
    assert read(path, flac[:42] + b"\x02" + len(header).to_bytes(3) + header + flac[42:]).frames == 25


def test_a_fault_in_the_demuxer_is_one_sentence(path):
    with pytest.raises(InputError, match=r"truncated|incomplete"):
        read(path, write_audio(path, voice(9, 48_000), 48_000, "wavpack", "wv").read_bytes()[:-3000])
