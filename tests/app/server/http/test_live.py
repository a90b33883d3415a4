"""Live sessions through the real WebSocket."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from app.cli.profile_file import read_profile
from app.server.jobs import session_video
from app.server.jobs.folder import JobFolder
from app.server.workers.warmup import real_time_report
from tests.support.live import (
    START,
    WINDOW_FRAMES,
    WINDOW_SECONDS,
    LiveClient,
    open_socket,
    session,
    speech_for,
)
from tests.support.media_samples import likeness, sound_of, voice
from tests.support.server import PICTURE, ROOT, pixels
from tests.support.speech import in_pieces, write_wav
from warmtalk import Settings, generate, read_inputs
from warmtalk.client import Client
from warmtalk.config.geometry import Size

REFUSALS = 'warmtalk_live_refusals_total{code="no_worker"}'


@pytest.fixture
def server(live_server):
    return live_server


def test_with_idle_off_it_gives_the_frames_of_generate_and_keeps_them(server, tiny_pipeline, tmp_path):
    speech, pipeline = speech_for(2.5, 24_000), tiny_pipeline(model="flashtalk")
    with session(server, sample_rate=24_000, settings={"seed": 7}) as live:
        for piece in in_pieces(speech, seed=1):
            live.socket.send(piece)
        ready = live.next("ready")
        assert live.end() == ready["id"]

    settings = Settings(size="16x16", preset="fast", seed=7)
    inputs = read_inputs(PICTURE, write_wav(tmp_path / "speech.wav", speech, 24_000), settings, pipeline.profile)
    generate(pipeline, inputs, tmp_path / "generated.mp4")
    expected = pixels((tmp_path / "generated.mp4").read_bytes())
    (kept := tmp_path / "recording.mp4").write_bytes(server.video(ready["id"]))
    assert np.array_equal(pixels(live.stream), expected) and np.array_equal(pixels(kept.read_bytes()), expected)
    (sound,), rate = sound_of(kept)
    assert rate == 24_000 and likeness(sound[:60_000], voice(2.8, rate)[:60_000]) > 0.95

    assert (ready["size"], ready["fps"], ready["window_seconds"]) == ("16x16", 25, WINDOW_SECONDS)
    assert [window["index"] for window in live.windows] == [0, 1, 2]
    assert [window["speech_seconds"] for window in live.windows] == pytest.approx([1.12, 2.24, 2.8])
    job = server.job(ready["id"])
    assert (job["live"], job["seconds"], job["windows"], job["settings"]["steps"]) == (True, "2.8", 3, 2)
    assert server.http.get(f"/v1/videos/{job['id']}/content?variant=thumbnail").is_success


def test_with_idle_on_it_keeps_to_the_clock_and_an_interruption_drops_what_waits(server):
    with session(server, idle=True) as live:
        live.next("ready")
        began = time.monotonic()
        assert live.next("window")["speech_seconds"] == 0
        live.socket.send(speech_for(50))
        while not live.next("window")["speech_seconds"]:
            pass
        live.send("interrupt")
        live.next("window"), live.next("window")
        assert live.windows[-1]["speech_seconds"] == live.windows[-2]["speech_seconds"] < 10
        assert time.monotonic() - began > (len(live.windows) - 1) * WINDOW_SECONDS
        assert len(pixels(server.video(live.end()))) == WINDOW_FRAMES * len(live.windows)


def test_a_text_is_spoken_by_sentence_as_it_streams_in_and_is_cut_by_an_interruption(server, live_speech):
    live_speech.asked.clear()
    live_speech.go_on.clear()
    with session(server) as live:
        live.send("text", text="Please wait for the rest. " + "It is long. " * 100)
        live.next("window")
        assert [(each["input"], each["response_format"]) for each in live_speech.asked] == [
            ("Please wait for the rest.", "pcm")
        ]
        live.send("interrupt")
        live.send("text", text="This is unspeakable.")
        error = live.next("error")
        assert error["code"] == "text_failed" and "answered 400" in error["message"]
        live_speech.go_on.set()
        live.send("text", text="One. Two.")
        live.end()
    assert [each["input"] for each in live_speech.asked[1:]] == ["This is unspeakable.", "One.", "Two."]
    assert live.windows[-1]["speech_seconds"] == pytest.approx(WINDOW_SECONDS + 2 * 1.32, abs=0.04)


def test_a_job_yields_its_worker_and_resumes_to_the_same_frames(server):
    job_id = server.submit(12)
    with open_socket(server) as socket:
        with server.paused() as reaches:
            reaches(job_id, lambda job: job["windows_done"])
            later = server.submit(1)
            socket.send(json.dumps(START))
            server.until(lambda: server.status()["unfinished"] == 3, "the session")
        (live := LiveClient(socket)).next("ready")
        waiting = server.job(job_id)
        assert waiting["status"] == "queued" and 0 < waiting["windows_done"] < waiting["windows"]
        assert "waiting for a live session" in waiting["notes"][-1] and server.status()["live_slots"] == 0
        refusals = server.metric(REFUSALS)
        with session(server) as second:
            assert second.next("error")["code"] == "no_worker"
        assert server.metric(REFUSALS) == refusals + 1
        live.socket.send(speech_for(1))
        live.next("window")
        assert server.job(job_id)["windows_done"] == waiting["windows_done"]
        live.end()
    assert server.video(job_id) == server.video(server.submit(12))
    assert server.job(later)["completed_at"] >= server.job(job_id)["completed_at"]
    assert server.status()["live_slots"] == 1 and "live session" not in str(server.job(job_id)["notes"])


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b"\0\0"], "first frame must be start"),
        (["hello"], "must be JSON with a type"),
        (["[" * 100_000], "must be JSON with a type"),
        ([{"type": "dance"}], "'dance'"),
        ([START | {"idle": "yes"}], "start.idle"),
        ([START | {"format": "webm"}], "start.format"),
        ([START | {"key": ""}], "start.key"),
        ([START | {"rate": 8000}], "start.rate"),
        ([START | {"sample_rate": 0}], "sample_rate must be one of"),
        ([START | {"image": "not base64!"}], "base64"),
        ([START | {"image": "aGVsbG8="}], "the picture"),
        ([START | {"settings": {"preset": "expressive"}}], "preset must be fast or standard"),
        ([START | {"settings": {"steps": {"a": []}}}], "steps must be"),
        ([START | {"settings": {"voice": "/etc/voice.onnx"}}], "voice must be one of"),
        ([START, START], "only once"),
        ([START, {"type": "text"}], "text.text"),
        ([START, bytes(32_000 * 181)], "Too much speech"),
        ([START, *[bytes(32_000 * 100)] * 2], "Too much speech"),
    ],
)
def test_nonsense_and_floods_get_an_error_that_names_the_cause(server, frames, cause):
    with open_socket(server) as socket:
        for frame in frames:
            socket.send(json.dumps(frame) if isinstance(frame, dict) else frame)
        error = LiveClient(socket).next("error")
    assert error["code"] == "invalid_input" and cause in error["message"]


def test_the_token_and_the_origin_are_checked(server):
    cookie = {"Cookie": server.http.post("/login", data={"token": server.token}).headers["set-cookie"].split(";")[0]}
    for headers, path, status in [
        ({}, "/v1/live", 401),
        ({"Authorization": "Bearer wrong"}, "/v1/live", 401),
        (cookie | {"Origin": "http://127.0.0.1:1"}, "/v1/live", 403),
        (cookie, "/health", 403),
    ]:
        with pytest.raises(InvalidStatus) as refusal, open_socket(server, headers, path):
            pass
        assert refusal.value.response.status_code == status
    with open_socket(server, cookie | {"Origin": server.url}) as socket:
        assert socket.response.status_code == 101
    listed = {"Origin": "https://studio.test"}
    with open_socket(server, listed, subprotocols=["warmtalk", f"bearer.{server.token}"]) as socket:
        assert socket.subprotocol == "warmtalk"
    with pytest.raises(InvalidStatus, match="401"), open_socket(server, listed, subprotocols=["bearer.wrong"]):
        pass


def test_a_client_that_vanishes_leaves_its_recording_and_frees_the_worker(server):
    with session(server) as live:
        job_id = live.next("ready")["id"]
        live.socket.send(speech_for(1.5))
        live.next("window")
        live.socket.close_socket()
    assert np.array_equal(pixels(server.video(job_id)), pixels(live.stream))
    assert "ended early" in server.job(job_id)["notes"][-1]
    with session(server) as live:
        empty = live.next("ready")["id"]
        assert live.end() is None and server.http.get(f"/v1/videos/{empty}").status_code == 404


def test_cancelling_its_job_ends_a_session_and_keeps_the_recording(server):
    with session(server) as live:
        job_id = live.next("ready")["id"]
        live.socket.send(speech_for(1))
        live.next("window")
        assert server.cancel(job_id)["status"] == "completed"
        assert live.next("error")["code"] == "cancelled"
        assert len(pixels(server.video(live.next("ended")["id"]))) == WINDOW_FRAMES


@pytest.mark.parametrize("windows", [0, 1])
def test_deleting_a_running_session_leaves_nothing(server, windows):
    with session(server) as live, Client(server.url, server.token) as client:
        job_id = live.next("ready")["id"]
        if windows:
            live.socket.send(speech_for(windows))
            live.next("window")
        client.delete(job_id)
        assert server.http.get(f"/v1/videos/{job_id}").status_code == 404
        assert not list(server.jobs.rglob(job_id))


def test_with_no_room_for_a_copy_the_stream_itself_is_kept(server, tmp_path, monkeypatch):
    with session(server) as live:
        live.socket.send(speech_for(1))
        job = JobFolder(server.jobs / live.end()).read_record()
    (folder := JobFolder(tmp_path)).session_video.write_bytes(live.stream)
    monkeypatch.setattr(session_video, "cut_stream_to_mp4", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    fields = session_video.assemble_recording(job, folder)
    assert fields["frames"] == len(pixels(folder.video.read_bytes())) == WINDOW_FRAMES
    assert "the disk is full" in fields["notes"][-1]


def test_warming_says_whether_it_keeps_real_time(server):
    assert "A live session at 16x16 and 2 steps" in server.log and "a window of 1.12 s takes" in server.log
    profile = read_profile(ROOT / "profiles/live-h100.yaml", {})
    settings = Settings(preset=profile.serving.live_preset).resolved(profile.profile, Size(1920, 1080))
    assert "720x416 and 2 steps keeps real time" in real_time_report(settings, 1.0, 1).label
    warning = real_time_report(settings, 2.24, 1).text
    assert "cannot keep real time" in warning and "12.5 fps" in warning


def run_example(server, speech, output, *flags):
    command = [sys.executable, ROOT / "examples/live.py", PICTURE, speech, output, "--url", server.url, *flags]
    return subprocess.run(command, env=os.environ | {"WARMTALK_TOKEN": server.token}, capture_output=True, text=True)


def test_the_example_runs(server, tmp_path):
    speech, output = write_wav(tmp_path / "speech.wav", speech_for(0.25), 16_000), tmp_path / "live.mp4"
    assert run_example(server, speech, output, "--say", "Hello.").returncode == 0
    assert len(pixels(output.read_bytes())) >= 40


def test_the_example_keeps_a_file_that_it_did_not_make(server, tmp_path):
    speech = write_wav(tmp_path / "speech.wav", speech_for(0.25), 16_000)
    before = speech.read_bytes()
    assert "--overwrite" in run_example(server, speech, speech).stderr and speech.read_bytes() == before


def test_the_example_sends_stereo_as_mono(server, tmp_path):
    both = np.frombuffer(speech_for(0.25), "<i2").repeat(2).tobytes()
    result = run_example(server, write_wav(tmp_path / "stereo.wav", both, 16_000, channels=2), tmp_path / "live.mp4")
    assert result.returncode == 0 and f"'speech_seconds': {WINDOW_SECONDS / 4:g}" in result.stdout


@pytest.mark.parametrize(("speech", "cause"), [(PICTURE, "not a plain 16-bit WAV"), ("gone.wav", "No such file")])
def test_the_example_refuses_a_recording_in_one_line(server, tmp_path, speech, cause):
    result = run_example(server, speech, tmp_path / "live.mp4")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and cause in line


@pytest.mark.soak
def test_if_the_worker_dies_the_client_is_told_and_the_recording_kept_and_a_job_resumes(server):
    job_id = server.submit(20)
    with server.paused() as reaches:
        reaches(job_id, lambda job: job["windows_done"])
    with session(server) as live:
        live.socket.send(speech_for(2.5))
        live.next("window"), live.next("window")
        os.kill(server.worker(), signal.SIGKILL)
        error = live.next("error")
        assert error["code"] == "worker_died" and "SIGKILL" in error["message"]
        kept = pixels(server.video(live.next("ended")["id"]))
    assert len(kept) == 2 * WINDOW_FRAMES and np.array_equal(kept, pixels(live.stream))
    server.until(lambda: not server.status()["workers"], "the death to be noticed")
    with session(server) as live:
        assert live.next("error")["code"] == "no_worker"
    assert server.video(job_id) == server.video(server.submit(20))
