"""The MP4 shows the frames and plays the original sound, in sync; a failure leaves the folder as it was."""

import os
import resource
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest

from tests.support.media_samples import SIZE, likeness, picture, sound_of, voice, write_audio
from warmtalk.errors import GenerationError, InputError
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.encoder import Encoder
from warmtalk.media.write.mp4 import Mp4Writer, check_output

STILL = np.asarray(picture())[None]
NOISE = np.random.default_rng(0).integers(0, 256, (25, 128, 96, 3), np.uint8)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos/out.mp4"


@pytest.fixture
def record(tmp_path):
    def record(*args, **named):
        return read_recording(write_audio(tmp_path / f"{len(list(tmp_path.iterdir()))}.wav", *args, **named))

    return record


@pytest.fixture(params=["unnamed draft", "named draft"])
def untouched(request, monkeypatch, out):
    """An earlier video, which must be all that the folder holds after the test."""
    if request.param == "named draft":
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)  # so that opening with it fails
    out.write_bytes(b"earlier")
    yield out
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == b"earlier"
    assert "warmtalk-encoder" not in [thread.name for thread in threading.enumerate()]


def write(path, recordings, frames, **options):
    with Mp4Writer(path, SIZE, recordings, frames, **options) as video:
        for start in range(0, frames, 12):
            video.write(STILL.repeat(min(12, frames - start), axis=0))
    return path


def seconds(path):
    with av.open(path) as container:
        return [float(stream.duration * stream.time_base) for stream in container.streams]


def test_format_colour_and_metadata(out, record):
    whole = write(out, [record()], 25, comment="Seed 7.").read_bytes()
    assert whole.index(b"moov") < whole.index(b"mdat")
    with av.open(out) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
        assert container.metadata["comment"] == "AI-generated video, made with warmtalk. Seed 7."
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(25) / 25)
    last = frames[-1]
    assert last.format.name == "yuv420p"
    assert (last.colorspace, last.color_primaries, last.color_trc, last.color_range) == (1, 1, 1, 1)

    red, green, blue = STILL[0, 32, 24] / 255
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    expected = 16 + 219 * luma, 128 + 224 * (blue - luma) / 1.8556, 128 + 224 * (red - luma) / 1.5748
    assert last.to_ndarray(format="yuv444p")[:, 32, 24] == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize(
    ("rate", "layout", "gains", "kept_rate", "kept_gains"),
    [
        (8000, "mono", [1], 8000, [1]),
        (44_100, "stereo", [0.5, -1], 44_100, [0.5, -1]),
        (48_000, "5.1(side)", [0, 0, 1, 0, 0.5, 0], 48_000, [0, 0, 1, 0, 0.5, 0]),
        (192_000, "mono", [1], 48_000, [1]),
        (16_000, "quad", [1, 0, 1, 0], 16_000, [1, 0]),
    ],
)
def test_the_sound_is_the_original_to_the_sample(out, record, rate, layout, gains, kept_rate, kept_gains):
    write(out, [record(np.outer(gains, voice(1.03, rate)), rate, layout=layout)], 25)
    sound, found_rate = sound_of(out)
    original = voice(1.03, kept_rate)
    assert found_rate == kept_rate
    assert seconds(out) == pytest.approx([1, 1.03], abs=1e-4)
    assert sound[:, : len(original)] @ original / (original @ original) == pytest.approx(kept_gains, abs=0.03)
    loudest = sound[np.abs(kept_gains).argmax()]
    assert np.abs(np.correlate(loudest[: len(original)], original[50:-50])).argmax() == 50


@pytest.mark.parametrize("frames", [5, 40])
def test_the_sound_is_cut_or_padded_to_the_frames(out, record, frames):
    assert seconds(write(out, [record()], frames)) == pytest.approx([frames / 25] * 2)


@pytest.mark.parametrize("gain", [0.5, 2.2])
def test_two_recordings_together(out, record, gain):
    first, second = gain * voice(1, 48_000), gain * voice(0.6, 48_000, 230)
    write(out, [record([first, first], 48_000), record(gain * voice(0.6, 16_000, 230))], 25)
    total = first + np.pad(second, (0, len(first) - len(second)))
    sound, _ = sound_of(out)
    assert [likeness(channel, total) > 0.995 for channel in sound] == [True, True]
    assert np.abs(sound).max() == pytest.approx(min(np.abs(total).max(), 0.89), rel=0.1)


def test_two_recordings_in_turn(out, record):
    first, second = voice(0.51, 48_000), voice(0.5, 48_000, 230)
    write(out, [record(first, 48_000), record(voice(0.5, 22_050, 230), 22_050)], 25, in_turn=True)
    (sound,), _ = sound_of(out)
    assert likeness(sound, np.concatenate([first, second])) > 0.995
    assert np.correlate(sound[len(first) - 50 :][: len(second) + 100], second).argmax() == 50
    assert seconds(out) == pytest.approx([1, 1.01])


def test_sound_and_picture_are_interleaved(out, record):
    with av.open(write(out, [record(voice(15))], 375)) as container:
        stored = sorted(
            (packet.pos, float(packet.dts * packet.time_base)) for packet in container.demux() if packet.size
        )
    assert np.abs(np.diff([time for _, time in stored])).max() < 1


def test_the_same_frames_give_the_same_file_however_they_are_handed_over(out, record):
    recording, results = record(), []
    for step in (25, 7):
        with Mp4Writer(out, SIZE, [recording], 25) as video:
            for start in range(0, 25, step):
                reused = NOISE[start : start + step].copy()
                video.write(reused)
                reused[:] = 0
        results.append(out.read_bytes())
    assert results[0] == results[1]
    assert out.stat().st_mode == recording.path.stat().st_mode


@pytest.mark.parametrize("lacking", ["unnamed files", "hard links"])
def test_plainer_file_systems(out, record, monkeypatch, lacking):
    expected = write(out, [record()], 25).read_bytes()
    out.write_bytes(b"earlier")
    if lacking == "unnamed files":
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)
    else:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    assert write(out, [record()], 25).read_bytes() == expected
    assert list(out.parent.iterdir()) == [out]


def test_write_waits_only_when_the_encoder_is_far_behind(out, record, monkeypatch):
    go, encode = threading.Event(), Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *args: go.wait(10) and encode(*args))
    with Mp4Writer(out, SIZE, [record()], 4) as video:
        for _ in range(3):
            video.write(STILL)
        fourth = threading.Thread(target=video.write, args=[STILL])
        fourth.start()
        fourth.join(0.2)
        assert fourth.is_alive() and not out.exists()
        go.set()
        fourth.join()
    assert out.exists()


def test_an_interrupt(untouched, record):
    with pytest.raises(KeyboardInterrupt), Mp4Writer(untouched, SIZE, [record()], 50) as video:
        video.write(NOISE)
        raise KeyboardInterrupt


@pytest.mark.parametrize(("frames", "cause"), [(24, "more than its 24"), (26, "25 of its 26")])
def test_the_wrong_number_of_frames(untouched, record, frames, cause):
    with pytest.raises(GenerationError, match=cause), Mp4Writer(untouched, SIZE, [record()], frames) as video:
        video.write(NOISE)


@pytest.mark.parametrize("windows", [1, 40])
def test_no_room_on_the_disk(untouched, record, windows):
    recording, before = record(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with (
            pytest.raises(GenerationError, match=r"out\.mp4 could not be written: File too large"),
            Mp4Writer(untouched, SIZE, [recording], 25 * windows) as video,
        ):
            for _ in range(windows):
                video.write(NOISE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_recording_that_has_gone(untouched, record):
    recording = record()
    recording.path.unlink()
    with pytest.raises(GenerationError, match=f"{recording.name} cannot be read"):
        write(untouched, [recording], 25)


def test_a_file_that_lacks_frames_fails_its_check(untouched, record, monkeypatch):
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, frames: encode(self, frames[1:]))
    with pytest.raises(GenerationError, match="22 of 24 frames"):
        write(untouched, [record()], 24)


def test_a_killed_process_leaves_nothing(out, record):
    try:
        os.close(os.open(out.parent, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    script = """if True:
        import os, sys, pathlib, numpy
        from warmtalk.media import mp4, speech
        recording = speech.Recording(pathlib.Path(sys.argv[2]), "", numpy.zeros(16000), (), 16000, ("FC",), 1)
        with mp4.Mp4Writer(pathlib.Path(sys.argv[1]), mp4.Size(16, 16), [recording], 900) as video:
            for _ in range(10):
                video.write(numpy.zeros((50, 16, 16, 3), "u1"))
            os.kill(os.getpid(), 9)
    """
    ended = subprocess.run([sys.executable, "-c", script, out, record().path], cwd=Path(__file__).parents[4])
    assert ended.returncode == -9
    assert not list(out.parent.iterdir())


def test_check_output(out):
    check_output(out)
    os.mkfifo(out)
    for path, cause in [
        (out, "a pipe"),
        (out.parent, "a folder"),
        (out.parent / "missing/out.mp4", "does not exist"),
        (out.with_name("x" * 300), "too long"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_output(path)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_check_output_in_an_unwritable_folder(out):
    out.parent.chmod(0o555)
    with pytest.raises(InputError, match="Permission denied"):
        check_output(out)
