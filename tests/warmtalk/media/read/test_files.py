"""Names mean nothing, bad files are refused in one sentence, and no file leads to another."""

import os
import socket
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.support.media_samples import SIZE, cut, marker, picture, voice, write_audio, write_mp4, write_video
from warmtalk.config.limits import Limits
from warmtalk.errors import InputError
from warmtalk.media.read import audio, files
from warmtalk.media.read.recording import read_recording
from warmtalk.media.read.source import read_source

either_reader = pytest.mark.parametrize("read", [read_source, read_recording])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "upload-0001"


def assert_refused(read, path, cause, **limits):
    with pytest.raises(InputError, match=cause) as refusal:
        read(path, Limits(**limits), "my file")
    message = str(refusal.value)
    assert message.startswith("my file ") and message.endswith(".") and ". " not in message


@pytest.mark.parametrize(
    "name",
    ["a (1) v2.final", "主播 テスト", 'it\'s "x"', "-y", "$(echo x)", "concat:x", "pipe:0", "%03d.png", "caf\udce9"],
)
def test_awkward_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = Path(name)
    picture().save(path, "PNG")
    assert read_source(path).size == SIZE
    assert marker(read_source(write_video(path, [0, 0.04])).frame(1, SIZE)) == 1
    write_mp4(path, [read_recording(write_audio(path, voice(0.2)))], 5)
    assert read_source(path).seconds == pytest.approx(0.2)
    assert list(Path().iterdir()) == [path]


@either_reader
def test_what_is_no_media_file(path, read):
    assert_refused(read, path, "does not exist")
    assert_refused(read, path.parent, "a folder")
    os.mkfifo(path)
    assert_refused(read, path, "a pipe")
    path.unlink()
    path.touch()
    assert_refused(read, path, "empty")
    path.write_text("Notes for Monday's recording.\n" * 100)
    assert_refused(read, path, "is not (an audio file|a picture or a video)")
    with pytest.raises(InputError, match=r"^upload-0001 "):
        read(path)


def test_the_wrong_kind_of_media(path):
    assert_refused(read_recording, write_video(path, [0]), "no audio")
    assert_refused(read_source, write_audio(path, None, 44_100, "libmp3lame", "mp3", beside="cover"), "no picture")
    picture().save(path, "WEBP")
    assert_refused(read_recording, path, "not an audio file")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF"])
def test_truncated_pictures(path, format):
    Image.effect_noise(SIZE, 50).save(path, format)
    assert_refused(read_source, cut(path), "truncated|incomplete")


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "HEIF"])
def test_a_picture_whose_download_did_not_finish(path, format):
    pillow_heif.register_heif_opener()
    Image.effect_noise(SIZE, 50).save(path, format)
    whole = path.read_bytes()
    path.write_bytes(whole + bytes(1000))
    assert read_source(path).size == SIZE
    path.write_bytes(whole[:-1000] + bytes(1000))
    assert_refused(read_source, path, "unfinished download")


@pytest.mark.parametrize(
    ("codec", "format", "options"),
    [
        ("pcm_s16le", "wav", {}),
        ("pcm_s16le", "wav", {"rf64": "always"}),
        ("pcm_s16be", "aiff", {}),
        ("pcm_s16be", "caf", {}),
        ("pcm_s16be", "au", {}),
        ("flac", "flac", {}),
        ("libmp3lame", "mp3", {}),
        ("aac", "ipod", {}),
        ("aac", "ipod", {"movflags": "faststart"}),
        ("libopus", "ogg", {}),
        ("libopus", "webm", {}),
    ],
)
def test_truncated_recordings(path, codec, format, options):
    write_audio(path, voice(2), 16_000, codec, format, options=options)
    assert_refused(read_recording, cut(path, 0.8), "truncated|incomplete")


@pytest.mark.parametrize(
    "made", [{}, {"options": {"movflags": "faststart"}}, {"format": "matroska"}, {"format": "avi"}]
)
def test_truncated_videos(path, made):
    assert_refused(read_source, cut(write_video(path, **made)), "truncated|incomplete")


def test_data_after_the_end_is_no_damage(path):
    path.write_bytes(write_video(path).read_bytes() + b"a phone's own trailer")
    assert read_source(path).seconds == 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_samples_that_are_not_finite(path, value):
    samples = voice()
    samples[5000] = value
    assert_refused(read_recording, write_audio(path, samples, codec="pcm_f32le"), "NaN")


def test_too_short(path):
    assert_refused(read_recording, write_audio(path, voice()[:3199]), "too short: 0.199 s")
    path.write_bytes(path.read_bytes().partition(b"data")[0] + b"data" + bytes(4))
    assert_refused(read_recording, path, "no audio")


@pytest.mark.parametrize("made", [{}, {"piped": True}, {"codec": "libopus", "format": "webm", "piped": True}])
def test_too_long_is_refused_without_decoding(path, monkeypatch, made):
    write_audio(path, voice(3), **made)
    assert read_recording(path, Limits(audio_minutes=0.05)).frames == 75
    monkeypatch.delattr(audio, "AudioReader")
    assert_refused(read_recording, path, "too long.* 0.04 minutes", audio_minutes=0.04)


def test_a_length_that_only_decoding_shows(path):
    write_audio(path, format="matroska", retime=lambda seconds: seconds + 100_000 * (seconds >= 0.5))
    assert_refused(read_recording, path, "too long", audio_minutes=1)


def test_too_many_pixels_are_judged_from_the_header(path):
    picture().save(path, "PNG")
    png, header = path.read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0)
    path.write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    assert_refused(read_source, path, "too large: 100000x100000 pixels.* 100 megapixels")
    assert_refused(read_source, write_video(path, [0]), "too large: 96x128 pixels", megapixels=0.01)


@either_reader
def test_too_many_bytes(path, read):
    os.truncate(write_audio(path), 2_100_000_000)
    assert_refused(read, path, "too large: 2.1 GB.* 2 GB")


@pytest.mark.parametrize("limits", [{"audio_minutes": 0}, {"megapixels": "many"}, {"upload_gb": float("nan")}])
def test_limits_are_checked(limits):
    with pytest.raises(InputError, match=next(iter(limits))):
        Limits(**limits)


@either_reader
@pytest.mark.parametrize("recognised", [True, False])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile '{}'\n"),
    ],
    ids=["hls", "concat"],
)
def test_playlists_lead_nowhere(tmp_path, monkeypatch, read, recognised, name, text):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "other.mp4", codec="aac", format="mp4", beside="video")
    playlist = tmp_path / name
    playlist.write_text(text.format("other.mp4"))
    with av.open(playlist) as container:
        assert next(container.decode(audio=0)).samples  # left to itself, FFmpeg follows it
    if not recognised:
        monkeypatch.setattr(files, "_PLAYLISTS", ())  # the safety must not rest on the friendlier message

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in ("other.mp4", tmp_path / "other.mp4", f"http://127.0.0.1:{listener.getsockname()[1]}/other.mp4"):
            playlist.write_text(text.format(target))
            assert_refused(read, playlist, "playlist" if recognised else "in any format")
        with pytest.raises(BlockingIOError):
            listener.accept()
