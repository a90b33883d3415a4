"""One server with a small disk and 1024 file descriptors, under more clients than it can take."""

import errno
import http.client
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.server import PATIENCE, PICTURE, Server, children, long_recording, pixels, post, speech_server

STALL_SECONDS = 3
TEXT = {"files": {"audio": None}, "text": "A sentence that would take three seconds, too."}
FORM_START = b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a.wav"\r\n\r\n' + bytes(50_000)
UPLOADS = {"api": "POST /v1/videos", "page": f"PUT /page/uploads/{'0' * 32}"}


@pytest.fixture(scope="module")
def voice():
    with speech_server() as voice:
        yield voice


@pytest.fixture(scope="module")
def server(tmp_path_factory, voice):
    folder = tmp_path_factory.mktemp("overload")
    (jobs := folder / "workspace/tiny/jobs").mkdir(parents=True)
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@"', jobs]
    can_mount = subprocess.run([*small_disk, "true"], capture_output=True).returncode == 0
    wrapper = ["prlimit", "--nofile=1024", *small_disk * can_mount]
    profile = {"server": {"upload_stall_seconds": STALL_SECONDS}, "speech": {"url": voice.url}}
    with Server(folder, wrapper=wrapper, **profile) as server:
        server.jobs, server.has_small_disk = Path(f"/proc/{server.process.pid}/root{jobs}"), can_mount
        yield server.ready()
    assert "Traceback" not in server.log


@pytest.fixture
def send(server):
    """Opens a connection and sends these bytes. It stays open until the test ends."""

    def send(data):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
        connection.sendall(data)
        return connection

    with ExitStack() as stack:
        yield send


@pytest.fixture
def slow_voice(voice):
    voice.asked.clear()
    voice.answering.clear()
    yield voice
    voice.answering.set()


def head(request, length=0):
    content = f"Content-Length: {length}\r\nContent-Type: multipart/form-data; boundary=b"
    return f"{request} HTTP/1.1\r\nHost: localhost\r\n{content}\r\n\r\n".encode()


def status(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status


def stray_bytes(server):
    """Of the uploads in the jobs folder, with or without a name."""
    paths = [*(server.jobs / "scratch").rglob("*"), *Path(f"/proc/{server.process.pid}/fd").iterdir()]
    sizes = []
    for path in paths:
        with suppress(FileNotFoundError):
            if "/scratch/" in str(path.resolve()) and path.is_file():
                sizes.append(path.stat().st_size)
    return sum(sizes)


@pytest.mark.soak
def test_streams_and_stalled_uploads_beyond_the_limits_are_refused_and_harm_no_job(server, send):
    expected = server.video(server.submit(windows=6))
    with server.paused() as reaches:
        job_id = server.submit(windows=6)
        reaches(job_id, lambda job: job["windows_done"])
        streams = [status(send(head(f"GET /v1/videos/{job_id}/stream"))) for _ in range(520)]
        assert streams == [200] * 192 + [503] * 328
        uploads = [send(head(UPLOADS["api"], 10**6) + FORM_START[:1000]) for _ in range(200)]
    assert server.video(job_id) == expected
    statuses = [status(upload) for upload in uploads]
    assert set(statuses) == {408, 503}
    assert statuses.count(408) >= 64
    assert not list((server.jobs / "scratch").glob("tmp*"))
    assert server.video(server.submit(windows=6)) == expected


@pytest.mark.soak
def test_connections_that_send_no_request_are_limited_and_then_closed(server, send):
    idle = [send(b"GET /health HT" * (number % 2)) for number in range(450)]
    answers = [connection.recv(12) for connection in idle]
    assert set(answers) == {b"", b"HTTP/1.1 503"}
    assert answers.count(b"") > 350
    assert status(send(head("GET /ready"))) == 200


@pytest.mark.parametrize("route", UPLOADS)
def test_an_upload_that_is_broken_off_leaves_nothing(server, send, route):
    upload = send(head(UPLOADS[route], 10**6) + FORM_START)
    server.until(lambda: stray_bytes(server), "the upload to arrive")
    upload.close()
    server.until(lambda: not stray_bytes(server), "the upload to be removed")
    assert "Traceback" not in server.log


def test_a_client_that_gave_up_gets_no_job(server, send):
    files = {"input_reference": ("a.png", PICTURE.read_bytes()), "audio": ("a.wav", long_recording(20))}
    body = httpx.Request("POST", "", files=files, headers={"Content-Type": "multipart/form-data; boundary=b"}).read()
    before = server.http.get("/v1/videos").json()["first_id"]
    impatient = send(head(UPLOADS["api"], len(body)) + body)
    server.until(lambda: stray_bytes(server) > len(body) - 1000, "the recording to be read, which takes seconds")
    impatient.close()
    server.until(lambda: not stray_bytes(server), "the upload to be removed")
    assert server.http.get("/v1/videos").json()["first_id"] == before


def test_texts_wait_for_a_slow_speech_server_as_jobs_and_hold_nothing_else_up(server, slow_voice):
    jobs = [post(server.http, **TEXT).raise_for_status().json() for _ in range(44)]
    assert {(job["status"], job["seconds"], job["seconds_estimated"]) for job in jobs} == {("queued", "3.04", True)}
    server.until(lambda: len(slow_voice.asked) == 4, "four texts to be sent")
    assert server.ended(server.submit())["status"] == "completed"

    for job in reversed(jobs[1:]):
        assert server.cancel(job["id"])["status"] == "cancelled"
    server.until(lambda: len(children(server.process.pid)) == 2, "only the worker and one speaker to be left")
    slow_voice.answering.set()
    job = server.ended(jobs[0]["id"])
    assert (job["status"], job["seconds"], job["seconds_estimated"]) == ("completed", "1.16", False)
    assert len(slow_voice.asked) == 4


def test_a_full_disk_fails_the_jobs_that_write_and_harms_no_other(server, slow_voice):
    if not server.has_small_disk:
        pytest.skip("needs to mount a small disk in a namespace of its own")

    def fill():
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC), filler.open("ab") as file:
            file.write(bytes(2**25))
        return True

    def fails_for_the_disk(job_id):
        job = server.reaches(job_id, lambda job: fill() and job["completed_at"])
        assert job["error"]["message"] == "The server's disk could not take the job's files: the disk is full."
        server.logged(job_id)  # its windows are gone by now, and have left room
        fill()

    filler = server.jobs / "filler"
    video = server.video(earlier := server.submit())
    server.reaches(cancelled := server.submit(windows=200), lambda job: job["windows_done"])
    windows_kept = server.cancel(cancelled)["windows_done"]
    # With such long prompts the database has to grow, to record anything.
    spoken, running = server.submit(**TEXT, prompt="talk " * 3000), server.submit(windows=200, prompt="sing " * 3000)
    server.reaches(running, lambda job: job["windows_done"])
    (other_writer := server.jobs / "other").hardlink_to(server.jobs / "reserve")  # takes its room as it is freed
    with server.http.stream("GET", f"/v1/videos/{running}/stream") as stream:
        fails_for_the_disk(running)
        with pytest.raises(httpx.RemoteProtocolError):  # so that nobody takes its first windows for the video
            stream.read()
    slow_voice.answering.set()
    fails_for_the_disk(spoken)

    folders = set(server.jobs.glob("video_*"))
    for refused in (post(server.http), post(server.http, **TEXT)):
        assert (refused.status_code, refused.json()["error"]["code"]) == (507, "disk_full")
    assert set(server.jobs.glob("video_*")) == folders
    assert server.video(earlier) == video
    assert len(pixels(server.http.get(f"/v1/videos/{cancelled}/content").content)) == 5 + 12 * windows_kept
    server.until(lambda: "database cannot be written (the disk is full)" in str(server.status()["notes"]), "the note")

    filler.unlink()
    other_writer.unlink()
    assert server.video(server.submit()) == video
    server.until(lambda: "database" not in str(server.status()["notes"]), "the note to go")
