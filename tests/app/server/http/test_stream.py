"""The stream has every frame and all the sound, whole after each window; and so has the MP4 that is made from it."""

import io
import wave

import av
import numpy as np
import pytest

from warmtalk.config.settings import Size
from warmtalk.errors import GenerationError
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.mp4 import Mp4Writer
from warmtalk.media.write.soundtrack import Soundtrack
from warmtalk.media.write.stream import LEAD, Fragments, write_whole

SIZE = Size(48, 32)
CUTS = [0, 17, 21, 76, 77]  # with windows shorter than x264's look-ahead, and longer than a GOP
FRAMES = np.broadcast_to(3 * np.arange(77, dtype=np.uint8)[:, None, None, None], (77, 32, 48, 3)).copy()


@pytest.fixture(params=[8000, 44100])
def recording(request, tmp_path):
    rate = request.param
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(int(3.09 * rate)) * 2000 / rate)).astype("int16").tobytes())
    return read_recording(tmp_path / "tone.wav")


def fragments(recording, first=0):
    encoder = Fragments(SIZE, Soundtrack([recording], 77), 77, 18, "Noise.", done=CUTS[first])
    return [encoder.encode(FRAMES[a:b]) for a, b in zip(CUTS[first:], CUTS[first + 1 :], strict=False)]


def decoded(data, kind):
    with av.open(io.BytesIO(data)) as container:
        return list(container.decode(**{kind: 0}))


def test_each_window_plays_as_soon_as_it_is_there_with_no_gap(recording):
    pieces = fragments(recording)
    for count, end in enumerate(CUTS[1:], 1):
        so_far = b"".join(pieces[:count])
        pictures, sound = decoded(so_far, "video"), decoded(so_far, "audio")
        assert [round(25 * picture.time) - LEAD for picture in pictures] == list(range(end))
        assert [round(picture.to_ndarray(format="rgb24").mean() / 3) for picture in pictures] == pytest.approx(
            list(range(end)), abs=1
        )
        assert set(np.diff([block.pts for block in sound])) == {1024}
        assert sound[-1].time + 1024 / recording.rate >= (end + LEAD) / 25


def test_a_resumed_stream_has_the_same_bytes(recording):
    whole = fragments(recording)
    for first in (1, 2, 3):
        assert fragments(recording, first) == whole[first:]


def test_the_whole_file_is_timed_and_sounds_as_one_written_in_one_go(recording, tmp_path):
    (tmp_path / "stream").write_bytes(b"".join(fragments(recording)))
    write_whole(tmp_path / "stream", tmp_path / "joined.mp4", 77)
    with Mp4Writer(tmp_path / "direct.mp4", SIZE, [recording], 77, comment="Noise.") as video:
        video.write(FRAMES)

    def facts(path):
        with av.open(path) as container:
            lengths = [stream.duration * stream.time_base for stream in container.streams]
            about = lengths, container.metadata["comment"], container.streams.video[0].codec_context.colorspace
        times = [frame.time for frame in decoded(path.read_bytes(), "video")]
        return about, times, b"".join(block.to_ndarray().tobytes() for block in decoded(path.read_bytes(), "audio"))

    assert facts(tmp_path / "joined.mp4") == facts(tmp_path / "direct.mp4")


def test_a_stream_that_lacks_a_window_gives_no_file(recording, tmp_path):
    (tmp_path / "stream").write_bytes(b"".join(fragments(recording)[:-1]))
    with pytest.raises(GenerationError, match="76 of its 77 frames"):
        write_whole(tmp_path / "stream", tmp_path / "joined.mp4", 77)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["stream", "tone.wav"]
