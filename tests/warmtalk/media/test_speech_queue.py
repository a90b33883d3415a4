"""However speech arrives, each window gets the same samples, in step with the sound and with the clock."""

import io
import time
import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.media_samples import voice, write_audio
from tests.support.speech import in_pieces, pcm, write_wav
from warmtalk import InputError
from warmtalk.config.geometry import Size
from warmtalk.media.read.recording import read_recording
from warmtalk.media.speech_queue import JITTER_FRAMES, SAMPLE_RATES, SpeechQueue
from warmtalk.media.write.encoder import FragmentEncoder
from warmtalk.media.write.soundtrack import LiveSoundtrack

FRAMES, SAMPLES = 28, 17_920  # in a chunk


def speech_queue(rate=16_000, frames=FRAMES, minutes=60):
    """The queue, and the chunks that have all their speech."""
    queue = SpeechQueue(rate, frames, minutes)
    return queue, iter(lambda: queue.take(0) if queue.has_chunk() else None, None)


def level(samples):
    return np.full(samples, 0.5, np.float32)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(rate=st.sampled_from(SAMPLE_RATES), seconds=st.floats(0.21, 5), seed=st.integers(0, 2**32))
def test_any_pieces_give_the_samples_of_the_file(tmp_path_factory, rate, seconds, seed):
    speech, (queue, chunks) = pcm(voice(seconds, rate)), speech_queue(rate)
    recording = read_recording(write_wav(tmp_path_factory.getbasetemp() / "live.wav", speech, rate), normalize=False)
    for piece in in_pieces(speech, seed):
        queue.feed(piece, 0)
    queue.ended = True
    chunks = list(chunks)
    heard = np.concatenate([chunk.speech for chunk in chunks])
    assert sum(chunk.frames for chunk in chunks) == recording.frames
    assert np.array_equal(heard[: len(recording.speech)], recording.speech[: len(heard)])
    assert speech.startswith(pcm(np.concatenate([chunk.sound for chunk in chunks])))


def test_half_a_sample_does_not_outlive_an_interruption():
    queue, chunks = speech_queue()
    queue.feed(pcm(level(100))[:-1], 0)
    queue.clear()
    queue.feed(speech := pcm(voice(1)), 0)
    queue.ended = True
    assert pcm(next(chunks).sound) == speech


@pytest.mark.parametrize("length", [5, 4844, 10**6])
def test_wav_headers_are_refused_wherever_the_pieces_are_cut(tmp_path, length):
    sent = bytes(10) + write_wav(tmp_path / "piece.wav", pcm(level(2400)), 24_000).read_bytes()
    queue, _ = speech_queue(24_000)
    with pytest.raises(InputError, match="WAV"):
        for start in range(0, len(sent), length):
            queue.feed(sent[start : start + length], 0)


@pytest.mark.parametrize("kind, codec", [("Ogg", "libopus"), ("FLAC", "flac"), ("MP3", "mp3"), ("WebM", "libopus")])
def test_a_compressed_file_is_not_played_as_noise(tmp_path, kind, codec):
    file = write_audio(tmp_path / "speech", rate=48_000, codec=codec, format=kind.lower())
    with pytest.raises(InputError, match=kind):
        speech_queue()[0].feed(file.read_bytes(), 0)


def test_a_flush_pads_the_window_and_the_next_utterance_starts_a_new_one():
    queue, chunks = speech_queue()
    for length in (SAMPLES + 100, 300):
        queue.feed(level(length), 0)
        queue.flush()
        queue.flush()
    queue.ended = True
    chunks = list(chunks)
    assert [(np.count_nonzero(each.sound), each.frames) for each in chunks] == [(SAMPLES, 28), (100, 28), (300, 28)]
    assert [chunk.spoken for chunk in chunks] == [range(SAMPLES), range(100), range(300)]


def test_clearing_leaves_nothing_in_the_resampler():
    queue, chunks = speech_queue(48_000, frames=4)
    queue.feed(level(480_000), 0)
    assert next(chunks).sound.all()
    queue.clear()
    after = queue.take(1)
    assert not after.sound.any() and not after.speech.any() and not after.spoken


def test_speech_from_a_microphone_runs_on_with_no_gap():
    (queue, _), sound = speech_queue(frames=8), []
    for frames in (7, 8, 6, 10):  # each window's worth, give or take the network's jitter
        queue.feed(level(640 * frames), 0)
        sound.append(queue.take(0).sound)
    silence, speech = np.split(np.concatenate(sound), [640 * (8 - 7 + JITTER_FRAMES)])
    assert not silence.any() and speech.all()


def test_too_much_speech_and_what_is_not_speech():
    queue, chunks = speech_queue(minutes=0.05)
    queue.feed(level(48_000), 0)
    with pytest.raises(InputError, match=r"limit is 0\.05 minutes"):
        queue.feed(b"\0\0", 0)
    next(chunks)
    queue.feed(level(SAMPLES), 0)
    for wrong, cause in ((np.zeros((9, 2)), "one channel"), (np.zeros(9, int), "int16"), (np.full(9, np.nan), "NaN")):
        with pytest.raises(InputError, match=cause):
            queue.feed(wrong, 0)


@pytest.mark.soak
@pytest.mark.parametrize("rate", [16_000, 24_000, 48_000])
def test_after_ten_minutes_the_sound_is_in_step_and_memory_is_flat(tmp_path, rate):
    """A frame is white if the model hears the click during it."""
    (queue, chunks), soundtrack = speech_queue(rate), LiveSoundtrack(rate)
    encoder, frames = FragmentEncoder(Size(16, 16), soundtrack, 18), 0
    tracemalloc.start()
    with (tmp_path / "live.mp4").open("wb") as file:
        for second in range(603):
            queue.feed(np.where(np.arange(rate) // (rate // 50) == 1, 0.9 * (second == 600), 0), 0)
            while frames + FRAMES < 25 * second:
                chunk, frames = next(chunks), frames + FRAMES
                soundtrack.append(chunk.sound)
                white = 255 * (chunk.speech.reshape(FRAMES, 640).mean(axis=1) > 0.2).astype(np.uint8)
                file.write(encoder.encode(np.tile(white[:, None, None, None], (1, 16, 16, 3)), last=False))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with av.open(io.BytesIO((tmp_path / "live.mp4").read_bytes())) as container:
        seen, heard = [], []
        for frame in container.decode():
            if isinstance(frame, av.VideoFrame):
                seen += [frame.time] * bool(frame.to_ndarray(format="gray").mean() > 128)
            else:
                heard += list(frame.time + np.flatnonzero(frame.to_ndarray()[0] > 0.45) / rate)
    assert seen == [pytest.approx(600.16)] and heard[0] - seen[0] == pytest.approx(0.02, abs=0.002)
    assert peak < 20e6


def test_a_long_piece_does_not_hold_up_the_frames_that_are_due():
    minute, (queue, _) = pcm(voice(60, 24_000)), speech_queue(24_000)
    start = time.thread_time()
    queue.feed(minute, 0)
    assert time.thread_time() - start < 0.04
