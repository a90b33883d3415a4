"""Jobs outlive their worker and their server, and are finished only from intact windows of the same model."""

import os
import shutil
import signal
from contextlib import closing
from dataclasses import replace

import pytest

from app.server.jobs.store import JobStore
from tests.support.damage import cut, remove, zero
from tests.support.dubbing import draw, write_clip
from tests.support.server import ENDLESS, PATIENCE, Server, parent, pixels, until
from warmtalk.config.workspace import Workspace

JOB = {"windows": 6}
DAMAGED = "Started again from window {}, because its stored windows were damaged."
# The file, what happens to it, and whether that spoils only the last of the `{n}` stored windows, or all.
DAMAGE = {
    "stream cut": ("stream.mp4", cut, "last"),
    "stream zeroed at its end": ("stream.mp4", lambda path: zero(path, path.stat().st_size - 200), "last"),
    "stream zeroed at its start": ("stream.mp4", lambda path: zero(path, 900), "all"),
    "stream removed": ("stream.mp4", remove, "all"),
    "carry zeroed": ("carry-{n}.safetensors", lambda path: zero(path, 400), "last"),
    "carry cut": ("carry-{n}.safetensors", cut, "last"),
    "carry removed": ("carry-{n}.safetensors", remove, "last"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("resuming")) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def undisturbed(server):
    return server.video(server.submit(**JOB))


def kill_worker(server, job_id):
    """Returns the job once the server has noticed, going by what lasts: it is queued for only a moment."""
    before = str(server.job(job_id)["notes"]).count("Resumed")
    os.kill(server.worker(), signal.SIGKILL)
    return server.reaches(job_id, lambda job: job["completed_at"] or str(job["notes"]).count("Resumed") > before)


def stop_midway(server, how=signal.SIGTERM):
    """Returns the id of a job that has at least two windows."""
    with server.ready().paused() as reaches:
        job_id = server.submit(**JOB)
        reaches(job_id, lambda job: job["windows_done"] >= 2)
        with server.http.stream("GET", f"/v1/videos/{job_id}/stream"):
            server.stop(how)
    return job_id


def open_store(workspace):
    return closing(JobStore(Workspace(workspace), pytest.fail))


@pytest.mark.soak
def test_a_dub_killed_in_its_second_shot_resumes_to_the_same_video_and_can_be_retaken(server, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", [draw((96, 64), 0)] * 15 + [draw((96, 64), 1)] * 90)
    dub = {"files": {"input_reference": ("clip.mp4", clip.read_bytes())}, "region": "face", "boxes": "30,10,60,46"}
    undisturbed = server.video(server.submit(**dub))
    with server.paused() as reaches:
        job_id = server.submit(**dub)
        reaches(job_id, lambda job: job["windows_done"] >= 2)
        assert 2 <= kill_worker(server, job_id)["windows_done"] < 7
    assert server.video(job_id) == undisturbed
    assert [server.job(job_id)[key] for key in ("size", "seconds", "windows")] == ["96x64", "3.5035", 7]

    retake = server.http.post(f"/v1/videos/{job_id}/remix", json={"at": 2, "seed": 1}).raise_for_status().json()
    before, after = pixels(undisturbed), pixels(server.video(retake["id"]))
    assert before.shape == after.shape and (before[:45] == after[:45]).all() and (before[-1] != after[-1]).any()


def test_a_job_gives_the_same_video_though_the_worker_and_then_the_server_are_killed(server, undisturbed, tmp_path):
    with server.paused() as reaches:
        job_id = server.submit(**JOB)
        reaches(job_id, lambda job: job["windows_done"] >= 1)
        done = kill_worker(server, job_id)["windows_done"]

    worker = server.until(server.worker, "another worker")
    with server.ready().paused() as reaches:
        done = reaches(job_id, lambda job: job["windows_done"] > done)["windows_done"]
        server.stop(signal.SIGKILL)
    until(lambda: parent(worker) is None, "the worker to go with its server")
    shutil.copytree(server.jobs, tmp_path / "jobs")  # since opening the database would recover it for the server
    with open_store(tmp_path) as store:
        kept = store.get(job_id).windows_done
    assert done <= kept < JOB["windows"]
    with (server.jobs / job_id / "stream.mp4").open("ab") as stream:
        stream.write(b"half of a window")
    server.start()

    assert server.video(job_id) == undisturbed
    assert "the worker died (it was killed by SIGKILL)" in server.job(job_id)["notes"][-2]
    assert server.job(job_id)["notes"][-1] == f"Resumed at window {kept + 1}, after the server was killed."
    assert server.metric('warmtalk_stage_seconds_count{stage="denoise"}') == JOB["windows"] - kept


@pytest.mark.soak
def test_a_job_that_keeps_killing_the_worker_fails_and_the_next_runs(server):
    fatal, following = server.submit(**ENDLESS), server.submit()
    for _ in range(3):
        server.reaches(fatal, lambda job: job["status"] == "in_progress")
        job = kill_worker(server, fatal)
    assert job["status"] == "failed"
    assert "given up after 3 crashes" in job["error"]["message"]
    assert server.ended(following)["status"] == "completed"


def test_a_window_that_is_damaged_while_its_job_runs_is_made_again(server, undisturbed):
    with server.paused() as reaches:
        job_id = server.submit(**JOB)
        reaches(job_id, lambda job: job["windows_done"])
        zero(server.jobs / job_id / "stream.mp4", 900)
    assert server.video(job_id) == undisturbed
    assert server.job(job_id)["notes"][-1] == DAMAGED.format(1)


def test_a_damaged_video_is_not_served(server):
    server.video(job_id := server.submit())
    zero(server.jobs / job_id / "video.mp4", 2000)
    for route in ("content", "stream"):
        response = server.http.get(f"/v1/videos/{job_id}/{route}")
        assert response.status_code == 410
        assert "video.mp4 has been damaged" in response.json()["error"]["message"]


@pytest.fixture(scope="module")
def stopped(server, undisturbed):
    """One restart serves many tests: a job is stopped with Ctrl-C and copied, and each copy is damaged differently."""
    job_id = stop_midway(server, signal.SIGINT)
    log, ids = server.log, {}
    with open_store(server.jobs.parent) as store:
        job = store.get(job_id)
        for number, name in enumerate([*DAMAGE, "audio zeroed"]):
            ids[name] = f"video_{number}"
            shutil.copytree(server.jobs / job_id, server.jobs / ids[name])
            store.add(replace(job, id=ids[name]))
    for name, (file, damage, _) in DAMAGE.items():
        damage(server.jobs / ids[name] / file.format(n=job.windows_done))
    zero(server.jobs / ids["audio zeroed"] / "audio", 5000)
    server.start()
    return job, ids, log


@pytest.mark.soak
def test_the_server_stops_quietly_and_the_job_resumes_blameless(server, stopped, undisturbed):
    job, _, log = stopped
    assert "Traceback" not in log
    assert (job.status, job.deaths) == ("queued", 0)
    assert server.video(job.id) == undisturbed
    assert server.job(job.id)["notes"] == job.notes


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_job_starts_again_from_its_last_good_window(server, stopped, undisturbed, name):
    job, ids, _ = stopped
    assert server.video(ids[name]) == undisturbed
    assert server.job(ids[name])["notes"][-1] == DAMAGED.format(job.windows_done if DAMAGE[name][2] == "last" else 1)


def test_a_damaged_input_fails_its_job_by_name(server, stopped):
    error = server.ended(stopped[1]["audio zeroed"])["error"]
    assert error["message"] == "The server's copy of speech.wav has been damaged or removed: submit the job again."


@pytest.mark.soak
def test_a_job_starts_again_when_the_model_has_changed(server, undisturbed):
    job_id = stop_midway(server)
    server.start("--lora-scale", "0")
    assert server.video(job_id) == server.video(server.submit(**JOB)) != undisturbed
    note = server.job(job_id)["notes"][-1]
    assert note == "Started again from window 1, because the server's model has changed (the LoRA's strength)."


def test_a_server_that_cannot_load_says_why_and_exits(tmp_path):
    with Server(tmp_path, cuda_graphs=True) as server:
        assert server.process.wait(PATIENCE) == 1
    assert "cuda_graphs needs a CUDA GPU" in server.log
    assert "Traceback" not in server.log
