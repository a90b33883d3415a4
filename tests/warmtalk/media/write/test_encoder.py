"""The stream has every frame and all the sound, whole after each window; and so has the MP4 that is made from it."""

import io
import wave
from itertools import pairwise

import av
import numpy as np
import pytest

from warmtalk.config.geometry import Size
from warmtalk.errors import GenerationError
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.encoder import LEAD_FRAMES, FragmentEncoder
from warmtalk.media.write.mp4 import mp4_writer, stream_to_mp4
from warmtalk.media.write.soundtrack import Soundtrack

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
    encoder = FragmentEncoder(SIZE, Soundtrack([recording], 77), 18, "Noise.", first_frame=CUTS[first])
    return [encoder.encode(FRAMES[start:end], last=end == 77) for start, end in pairwise(CUTS[first:])]


def decoded(data, kind):
    with av.open(io.BytesIO(data)) as container:
        return list(container.decode(**{kind: 0}))


def test_each_window_plays_as_soon_as_it_is_there_with_no_gap(recording):
    pieces = fragments(recording)
    for count, end in enumerate(CUTS[1:], 1):
        so_far = b"".join(pieces[:count])
        pictures, sound = decoded(so_far, "video"), decoded(so_far, "audio")
        assert [round(25 * picture.time) - LEAD_FRAMES for picture in pictures] == list(range(end))
        assert [round(picture.to_ndarray(format="rgb24").mean() / 3) for picture in pictures] == pytest.approx(
            list(range(end)), abs=1
        )
        assert set(np.diff([block.pts for block in sound])) == {1024}
        assert sound[-1].time + 1024 / recording.rate >= (end + LEAD_FRAMES) / 25


def test_a_resumed_stream_has_the_same_bytes(recording):
    whole = fragments(recording)
    for first in (1, 2, 3):
        assert fragments(recording, first) == whole[first:]


def test_the_server_and_generate_write_the_same_file(recording, tmp_path):
    (tmp_path / "stream").write_bytes(b"".join(fragments(recording)))
    stream_to_mp4(tmp_path / "stream", tmp_path / "from_stream.mp4", 77)
    with mp4_writer(tmp_path / "direct.mp4", 77) as append:
        for fragment in fragments(recording):
            append(fragment)
    assert (tmp_path / "from_stream.mp4").read_bytes() == (tmp_path / "direct.mp4").read_bytes()


def test_a_stream_that_lacks_a_window_gives_no_file(recording, tmp_path):
    (tmp_path / "stream").write_bytes(b"".join(fragments(recording)[:-1]))
    with pytest.raises(GenerationError, match="76 of its 77 frames"):
        stream_to_mp4(tmp_path / "stream", tmp_path / "joined.mp4", 77)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["stream", "tone.wav"]
