"""The MP4 shows the frames and plays the original sound, in sync; a failure leaves the folder as it was."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest

from tests.support.media_samples import likeness, picture, sound_of, voice, write_audio, write_mp4
from warmtalk.errors import GenerationError, InputError
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.mp4 import check_video_output, mp4_writer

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


@pytest.fixture(params=["unnamed file", "named file"])
def untouched(request, monkeypatch, out):
    """An earlier video, which must be all that the folder holds after the test."""
    if request.param == "named file":
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)  # so that opening with it fails
    out.write_bytes(b"earlier")
    yield out
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == b"earlier"


def seconds(path):
    with av.open(path) as container:
        return [float(stream.duration * stream.time_base) for stream in container.streams]


def test_format_colour_and_metadata(out, record):
    whole = write_mp4(out, [record()], 25, comment="Seed 7.").read_bytes()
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
    write_mp4(out, [record(np.outer(gains, voice(1.03, rate)), rate, layout=layout)], 25)
    sound, found_rate = sound_of(out)
    original = voice(1.03, kept_rate)
    assert found_rate == kept_rate
    assert seconds(out) == pytest.approx([1, 1.03], abs=1e-4)
    assert sound[:, : len(original)] @ original / (original @ original) == pytest.approx(kept_gains, abs=0.03)
    loudest = sound[np.abs(kept_gains).argmax()]
    assert np.abs(np.correlate(loudest[: len(original)], original[50:-50])).argmax() == 50


@pytest.mark.parametrize("frames", [5, 40])
def test_the_sound_is_cut_or_padded_to_the_frames(out, record, frames):
    assert seconds(write_mp4(out, [record()], frames)) == pytest.approx([frames / 25] * 2)


@pytest.mark.parametrize("gain", [0.5, 2.2])
def test_two_recordings_together(out, record, gain):
    first, second = gain * voice(1, 48_000), gain * voice(0.6, 48_000, 230)
    write_mp4(out, [record([first, first], 48_000), record(gain * voice(0.6, 16_000, 230))], 25)
    total = first + np.pad(second, (0, len(first) - len(second)))
    sound, _ = sound_of(out)
    assert [likeness(channel, total) > 0.995 for channel in sound] == [True, True]
    assert np.abs(sound).max() == pytest.approx(min(np.abs(total).max(), 0.89), rel=0.1)


def test_two_recordings_in_turn(out, record):
    first, second = voice(0.51, 48_000), voice(0.5, 48_000, 230)
    write_mp4(out, [record(first, 48_000), record(voice(0.5, 22_050, 230), 22_050)], 25, in_turn=True)
    (sound,), _ = sound_of(out)
    assert likeness(sound, np.concatenate([first, second])) > 0.995
    assert np.correlate(sound[len(first) - 50 :][: len(second) + 100], second).argmax() == 50
    assert seconds(out) == pytest.approx([1, 1.01])


def test_sound_and_picture_are_interleaved(out, record):
    with av.open(write_mp4(out, [record(voice(15))], 375)) as container:
        stored = sorted(
            (packet.pos, float(packet.dts * packet.time_base)) for packet in container.demux() if packet.size
        )
    assert np.abs(np.diff([time for _, time in stored])).max() < 1


def test_the_same_frames_give_the_same_file_with_the_usual_permissions(out, record):
    recording = record()
    assert (
        write_mp4(out, [recording], 25, [NOISE]).read_bytes() == write_mp4(out, [recording], 25, [NOISE]).read_bytes()
    )
    assert out.stat().st_mode == recording.path.stat().st_mode


@pytest.mark.parametrize("lacking", ["unnamed files", "hard links"])
def test_plainer_file_systems(out, record, monkeypatch, lacking):
    expected = write_mp4(out, [record()], 25).read_bytes()
    out.write_bytes(b"earlier")
    if lacking == "unnamed files":
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)
    else:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    assert write_mp4(out, [record()], 25).read_bytes() == expected
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_the_callers_own_error_passes_through(untouched, error):
    with pytest.raises(error), mp4_writer(untouched, 50):
        raise error


@pytest.mark.parametrize("frames", [24, 26])
def test_the_wrong_number_of_frames(untouched, record, frames):
    with pytest.raises(GenerationError, match=f"25 of its {frames} frames"):
        write_mp4(untouched, [record()], frames, [NOISE])


@pytest.mark.parametrize("windows", [1, 40])
def test_no_room_on_the_disk(untouched, record, windows):
    recording, before = record(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with pytest.raises(GenerationError, match=r"out\.mp4 could not be written: File too large"):
            write_mp4(untouched, [recording], 25 * windows, [NOISE] * windows)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_recording_that_was_deleted(untouched, record):
    recording = record()
    recording.path.unlink()
    with pytest.raises(GenerationError, match=f"{recording.name} cannot be read"):
        write_mp4(untouched, [recording], 25)


def test_a_killed_process_leaves_nothing(out, record):
    try:
        os.close(os.open(out.parent, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    script = """if True:
        import os, sys, pathlib, numpy
        from tests.support.media_samples import write_mp4
        from warmtalk.media.read.recording import Recording

        def windows():
            yield from numpy.random.randint(0, 256, (3, 25, 128, 96, 3), "u1")
            os.kill(os.getpid(), 9)

        recording = Recording(pathlib.Path(sys.argv[2]), "", numpy.zeros(16000), (), 16000, ("FC",), 1)
        write_mp4(pathlib.Path(sys.argv[1]), [recording], 900, windows())
    """
    ended = subprocess.run([sys.executable, "-c", script, out, record().path], cwd=Path(__file__).parents[4])
    assert ended.returncode == -9
    assert not list(out.parent.iterdir())


def test_check_output(out):
    check_video_output(out)
    os.mkfifo(out)
    for path, cause in [
        (out, "a pipe"),
        (out.parent, "a folder"),
        (out.parent / "missing/out.mp4", "does not exist"),
        (out.with_name("x" * 300), "too long"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_video_output(path)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_check_output_in_an_unwritable_folder(out):
    out.parent.chmod(0o555)
    with pytest.raises(InputError, match="Permission denied"):
        check_video_output(out)
