"""Jobs outlive their worker, their server and a full disk."""

import errno
import os
import shutil
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from app.server.jobs.store import JobStore
from tests.support.server import PATIENCE, Server, parent, post, until

JOB = {"windows": 10, "steps": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("crashes")) as server:
        yield server.ready()


def kill_worker(server, job_id):
    """Returns the job once the server has noticed, going by what lasts: it is queued for only a moment."""
    before = str(server.job(job_id)["notes"]).count("Resumed")
    os.kill(server.worker(), signal.SIGKILL)
    return server.reaches(job_id, lambda job: job["completed_at"] or str(job["notes"]).count("Resumed") > before)


def stored(server, job_id, scratch):
    """A job of a server that is down. Read from a copy, since opening the database would recover it for the server."""
    for file in server.jobs.glob("queue.sqlite*"):
        shutil.copy(file, scratch)
    with closing(JobStore(scratch / "queue.sqlite")) as store:
        return store.get(job_id)


def test_a_job_gives_the_same_video_though_the_worker_and_then_the_server_are_killed(server, tmp_path):
    with server.paused() as reaches:
        job_id, undisturbed = server.submit(**JOB), server.submit(**JOB)
        reaches(job_id, lambda job: job["windows_done"] >= 1)
        done = kill_worker(server, job_id)["windows_done"]

    worker = server.until(server.worker, "another worker")
    with server.paused() as reaches:
        done = reaches(job_id, lambda job: job["windows_done"] > done)["windows_done"]
        server.process.kill()
        server.process.wait()
    until(lambda: parent(worker) is None, "the worker to go with its server")
    kept = stored(server, job_id, tmp_path).windows_done
    assert done <= kept < 10
    with (server.jobs / job_id / "stream.mp4").open("ab") as stream:
        stream.write(b"half of a window")
    server.start()

    assert server.video(job_id) == server.video(undisturbed)
    assert "the worker died (it was killed by SIGKILL)" in server.job(job_id)["notes"][-2]
    assert server.job(job_id)["notes"][-1] == f"Resumed at window {kept + 1}, after the server was killed."
    made_since = f'warmtalk_stage_seconds_count{{stage="denoise"}} {20 - kept}.0'
    assert made_since in server.http.get("/metrics").text


def test_a_job_that_keeps_killing_the_worker_fails_and_the_next_runs(server):
    fatal, following = server.submit(windows=20, window=241, steps=100), server.submit()
    for _ in range(3):
        server.reaches(fatal, lambda job: job["status"] == "in_progress")
        job = kill_worker(server, fatal)
    assert job["status"] == "failed"
    assert "given up after 3 crashes" in job["error"]["message"]
    assert server.ended(following)["status"] == "completed"


def test_stopping_the_server_is_quiet_and_leaves_the_job_queued_and_blameless(server, tmp_path):
    job_id = server.submit(windows=200, steps=10)
    with server.http.stream("GET", f"/v1/videos/{job_id}/stream") as response:
        chunks = response.iter_bytes()
        next(chunks)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(PATIENCE)
    assert "Traceback" not in server.log
    job = stored(server, job_id, tmp_path)
    assert (job.status, job.deaths) == ("queued", 0)
    assert job.windows_done > 0


def test_a_full_disk_fails_one_job_and_harms_no_other(tmp_path):
    (jobs := tmp_path / "workspace/tiny/jobs").mkdir(parents=True)
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"', jobs]
    if subprocess.run([*small_disk, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a small disk in a namespace of its own")
    with Server(tmp_path, wrapper=small_disk) as server:
        jobs = Path(f"/proc/{server.process.pid}/root{jobs}")
        video = server.video(earlier := server.submit())
        job_id = server.submit(windows=200)
        server.reaches(job_id, lambda job: job["windows_done"])

        def fill():
            with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC), filler.open("ab") as file:
                file.write(bytes(2**24))
            return True

        filler = jobs / "filler"
        job = server.reaches(job_id, lambda job: fill() and job["completed_at"])
        assert job["status"] == "failed"
        assert "disk could not take" in job["error"]["message"]
        server.logged(job_id)  # its windows are gone by now, and have left room
        fill()
        refused = post(server.http)
        assert (refused.status_code, refused.json()["error"]["code"]) == (507, "disk_full")
        assert {path.name for path in jobs.glob("video_*")} == {earlier, job_id}
        assert server.video(earlier) == video

        filler.unlink()
        assert server.video(server.submit()) == video


def test_a_server_that_cannot_load_says_why_and_exits(tmp_path):
    with Server(tmp_path, cuda_graphs=True) as server:
        assert server.process.wait(PATIENCE) == 1
    assert "cuda_graphs needs a CUDA GPU" in server.log
    assert "Traceback" not in server.log
