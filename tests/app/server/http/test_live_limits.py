"""Servers of their own: with short limits and Piper's voice, or killed."""

import signal
import time

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.live import FLASHTALK, WINDOW_FRAMES, LiveClient, open_socket, session, speech_for
from tests.support.server import PATIENCE, Server, pixels
from tests.support.speech import pcm

pytestmark = pytest.mark.soak

LIMITS = {"upload_stall_seconds": 3, "live_silence_seconds": 15, "live_minutes": 0.4, "live_preset": "fast"}
LIMITS |= {"live_drain_seconds": 6}


@pytest.fixture(scope="module")
def live_running(tmp_path_factory, tiny_folder):
    with Server(tmp_path_factory.mktemp("limits"), weights=str(tiny_folder), server=LIMITS, **FLASHTALK) as server:
        yield server


@pytest.fixture
def server(live_server):
    return live_server


def test_a_client_that_never_starts_or_stays_silent_is_told(server):
    with open_socket(server) as socket:
        assert LiveClient(socket).next("error")["message"] == "No start frame arrived within 3 s."
    with session(server, idle=True) as live:
        live.socket.send(pcm(np.random.default_rng(0).normal(0, 0.002, 60 * 16_000)))  # an open microphone's hiss
        assert live.next("error")["message"] == "There was no speech for 15 s."
        assert len(pixels(server.video(live.next("ended")["id"]))) == WINDOW_FRAMES * len(live.windows)


def test_a_session_ends_at_its_longest(server):
    with session(server) as live:
        live.socket.send(speech_for(100))
        assert live.next("error")["code"] == "too_long"
        assert 24 <= float(server.job(live.next("ended")["id"])["seconds"]) < 30


def test_a_client_that_stops_reading_is_dropped(server):
    with session(server, idle=True, options={"max_queue": 1, "close_timeout": 0}) as live:
        job = server.ended(live.next("ready")["id"])
    assert job["status"] == "completed" and "went away" in job["notes"][-1]


def test_with_piper_a_long_text_starts_as_soon_as_a_short_one_and_can_be_cut(server):
    sentence = "The quick meeting starts at nine, in the small room. "
    with session(server) as live:

        def seconds_to_start(text):
            began = time.monotonic()
            live.send("text", text=text)
            live.next("window")
            return time.monotonic() - began

        seconds_to_start("Hi.")  # loads the voice
        live.send("interrupt")
        long = seconds_to_start(sentence * 900)
        live.send("interrupt")
        live.end()
    print(f"48 minutes of text start after {long:.2f} s")
    assert long < 5 and live.windows[-1]["speech_seconds"] < 10


def test_after_a_kill_a_job_resumes_to_the_same_frames_and_a_sessions_recording_is_kept(server):
    job_id = server.submit(20)
    server.reaches(job_id, lambda job: job["windows_done"] >= 2)
    server.stop(signal.SIGKILL)
    server.start()
    assert server.video(job_id) == server.video(server.submit(20))
    assert "the server was killed" in server.job(job_id)["notes"][-1]

    for how in (signal.SIGKILL, signal.SIGTERM):
        with session(server.ready()) as live:
            job_id = live.next("ready")["id"]
            live.socket.send(speech_for(2))
            live.next("window"), live.next("window")
            server.reaches(job_id, lambda job: job["windows_done"] == 2)
            server.stop(how)
        assert "Traceback" not in server.log
        if how == signal.SIGKILL:
            with (server.jobs / job_id / "recording.mp4").open("ab") as recording:
                recording.write(b"\0\0\1\0moof, cut short")
        server.start()
        assert np.array_equal(pixels(server.video(job_id)), pixels(live.stream))


@pytest.mark.parametrize("ending", ["hang up", "the limit", "a second signal"])
def test_sigterm_lets_a_call_end(server, ending):
    with session(server, format="frames", idle=True) as live:
        job_id = live.next("ready")["id"]
        server.process.terminate()
        stopping = live.next("stopping")
        assert 4 <= stopping["seconds"] <= 6
        assert server.http.get("/ready").json() == {"ready": False, "phase": "stopping"}
        assert server.status()["live_slots"] == 0
        with session(server) as refused:
            assert "is stopping" in refused.next("error")["message"]
        live.socket.send(speech_for(0.25))
        live.send("flush")
        live.next("speech_ended")
        if ending == "hang up":
            assert live.end() == job_id
        else:
            if ending == "a second signal":
                server.process.terminate()
            with pytest.raises(ConnectionClosed, match="1012"):
                live.next("ended")
        assert (live.messages[-1]["at"] - stopping["at"] > 5) == (ending == "the limit")
        server.process.wait(PATIENCE)
    server.start()
    assert np.array_equal(pixels(server.video(job_id))[: len(live.frames)], live.pixels())
    assert ("ended early" in " ".join(server.job(job_id)["notes"])) == (ending != "hang up")


def test_a_session_on_two_ranks_can_be_left_and_another_started(tmp_path, tiny_folder):
    with Server(tmp_path, weights=str(tiny_folder), gpus=2, **FLASHTALK | {"sizes": ["32x32"]}) as server:
        with session(server.ready()) as left:
            left.socket.send(speech_for(10))
            left.next("window")
        server.until(lambda: not server.status()["unfinished"], "the session to end")
        with session(server) as live:
            live.socket.send(speech_for(1))
            assert np.array_equal(pixels(server.video(live.end())), pixels(left.stream)[:WINDOW_FRAMES])
