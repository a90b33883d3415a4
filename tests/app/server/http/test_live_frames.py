"""The format `frames`, utterances' events, and what an operator relies on, through the real WebSocket."""

import numpy as np
import pytest

from tests.support.live import WINDOW_FRAMES, session, speech_for
from tests.support.media_samples import likeness, sound_of
from tests.support.server import pixels

FRAME_BYTES = 2 * 960  # at 24 kHz


@pytest.fixture
def server(live_server):
    return live_server


def fields(messages, *names):
    return [tuple(message[name] for name in names) for message in messages]


def test_frames_come_by_the_clock_with_the_very_samples_and_the_recording_is_what_was_sent(server, tmp_path):
    first, second = speech_for(1.2, 24_000), speech_for(0.3, 24_000)[:-2]
    with session(server, format="frames", idle=True, sample_rate=24_000) as live:
        for speech in (first, second):
            live.next("frame")
            live.socket.send(speech)
            live.send("flush")
            live.next("speech_ended")
        (recording := tmp_path / "recording.mp4").write_bytes(server.video(live.end()))
    frames = live.frames
    assert [frame["index"] for frame in frames] == list(range(len(frames)))
    assert [frame["index"] for frame in frames if frame["keyframe"]] == list(range(0, len(frames), 50))
    assert frames[0]["picture"][:7] == b"\0\0\0\1\x67\x42\xc0"  # an SPS of Constrained Baseline
    assert frames[-1]["at"] - frames[0]["at"] > 0.9 * len(frames) / 25

    sound = b"".join(frame["sound"] for frame in frames)
    events = zip((first, second), live.of_type("speech_started"), live.of_type("speech_ended"), strict=True)
    for number, (speech, started, ended) in enumerate(events):
        assert live.messages[live.messages.index(started) + 1]["index"] == started["frame"]
        assert sound[started["frame"] * FRAME_BYTES : ended["frame"] * FRAME_BYTES].rstrip(b"\0") == speech.rstrip(
            b"\0"
        )
        assert (ended["utterance"], ended["seconds"], ended["interrupted"]) == (number, len(speech) / 48_000, False)
    assert b"".join(frame["speech"] for frame in frames) == first + second

    assert np.array_equal(pixels(recording.read_bytes()), live.pixels())
    (kept,), _ = sound_of(recording)
    assert likeness(kept[: len(sound) // 2], np.frombuffer(sound, "<i2") / 2**15) > 0.95
    assert server.metric("warmtalk_live_delay_seconds_count") >= 2


@pytest.mark.parametrize("idle", [True, False])
def test_an_interruption_silences_at_once_and_accounts_for_every_utterance(server, live_speech, idle):
    live_speech.go_on.clear()
    with session(server, format="frames", idle=idle) as live:
        live.socket.send(speech_for(20))
        live.send("text", text="Please wait.")
        live.send("text", text="This one never reaches the worker.")
        live.next("speech_started"), live.next("frame")
        live.send("interrupt")
        live.send("interrupt")
        cut = live.next("interrupted")["frame"]
        live.next("interrupted")
        live.socket.send(after := speech_for(0.25))
        live.end()
    live_speech.go_on.set()
    said = sum(len(frame["speech"]) for frame in live.frames[:cut]) / 32_000
    assert 0 < said < 10 and b"".join(frame["speech"] for frame in live.frames[cut:]) == after
    assert all(frame["sound"] == frame["speech"].ljust(1280, b"\0") for frame in live.frames)
    assert fields(live.of_type("speech_ended"), "utterance", "seconds", "interrupted") == [
        (0, said, True),
        (1, 0, True),
        (2, 0, True),
        (3, 0.28, False),
    ]
    assert fields(live.of_type("speech_started"), "utterance") == [(0,), (3,)]


def test_the_mp4_format_has_the_events_too(server):
    with session(server) as live:
        live.socket.send(speech_for(0.5))
        live.send("flush")
        live.send("text", text="Hello.")
        live.end()
    assert fields(live.of_type("speech_started"), "utterance", "frame") == [(0, 0), (1, WINDOW_FRAMES)]
    assert fields(live.of_type("speech_ended"), "frame", "seconds") == [(14, 0.56), (61, pytest.approx(1.32))]


@pytest.mark.parametrize("kind", ["frames", "mp4"])
def test_without_a_recording_nothing_is_kept(server, kind):
    with session(server, format=kind, record=False, settings={"prompt": "A private prompt."}) as live:
        job_id = live.next("ready")["id"]
        live.socket.send(speech_for(1))
        live.send("flush")
        live.next("speech_ended")
        stored = {path.name for path in (server.jobs / job_id).iterdir() if path.stat().st_size}
        assert stored == {"job.json"} and server.job(job_id)["files"] == {}
        assert live.end() is None
    assert server.http.get(f"/v1/videos/{job_id}").status_code == 404 and not list(server.jobs.rglob(job_id))


def test_a_client_takes_its_slot_back_with_its_key(server):
    with session(server, format="frames", idle=True, key="call-1") as dead:
        dead.next("frame")
        for start, code in (
            ({"key": "call-2"}, "no_worker"),
            ({}, "no_worker"),
            ({"key": "call-1", "image": ""}, "invalid_input"),
        ):
            with session(server, **start) as refused:
                assert refused.next("error")["code"] == code
        dead.next("frame")
        with session(server, format="frames", idle=True, key="call-1") as live:
            assert live.next("frame")["index"] == 0
            assert dead.next("error")["code"] == "replaced"
            assert np.array_equal(pixels(server.video(dead.next("ended")["id"])), dead.pixels())
            assert server.metric("warmtalk_live_sessions_in_progress") == 1
            live.end()
    assert server.metric('warmtalk_live_sessions_total{outcome="replaced"}') == 1


@pytest.mark.parametrize("start", [{"format": "webm"}, {"key": ""}, {"record": "no"}, {"recrod": False}])
def test_a_refused_start_names_its_field(server, start):
    with session(server, **start) as live:
        assert [live.next("error")["param"]] == list(start)
