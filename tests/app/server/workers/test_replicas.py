"""Two real Ray Serve replicas on the CPU. The server sees none of their workspace, and they see none of its."""

import hashlib
import os
import shutil
import signal
import struct

import numpy as np
import pytest

from tests.support.cluster import STORE_BYTES, Cluster
from tests.support.server import ENDLESS, PATIENCE, PICTURE, Server, pixels, speech, until

pytestmark = pytest.mark.ray

DENOISED = 'warmtalk_stage_seconds_count{stage="denoise"}'


@pytest.fixture(scope="module")
def cluster():
    with Cluster(cpus=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def running(cluster, tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    shutil.copytree(tiny_folder, folder / "workspace/weights")
    own_disk = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', folder / "workspace"]
    flags = ["--ray", cluster.address, "--replicas", "2"]
    with Server(folder, wrapper=own_disk, flags=flags, weights="workspace/weights") as server:
        yield server


@pytest.fixture
def server(running):
    running.until(lambda: running.status()["workers"] == 2, "two replicas")
    return running


@pytest.fixture(scope="module")
def alone(tiny_folder, tmp_path_factory):
    """The server without Ray."""
    with Server(tmp_path_factory.mktemp("alone"), weights=str(tiny_folder)) as server:
        yield server


def statuses(server, ids):
    jobs = {job["id"]: job["status"] for job in server.http.get("/v1/videos").json()["data"]}
    return [jobs[job_id] for job_id in ids]


def resumptions(job):
    return [note for note in job["notes"] if note.startswith("Resumed")]


def test_forty_jobs_give_the_frames_of_one_process_though_a_replica_is_killed_midway(server, cluster, alone):
    requests = [{"seed": seed, "windows": 30 if seed in (19, 20) else 1 + seed % 3} for seed in range(40)]
    denoised = server.metric(DENOISED) if DENOISED in server.http.get("/metrics").text else 0
    replicas = cluster.replicas()
    for worker in replicas.values():
        os.kill(worker, signal.SIGSTOP)
    ids = [server.submit(**request) for request in requests]
    for worker in replicas.values():
        os.kill(worker, signal.SIGCONT)

    def both_long_jobs_are_under_way():
        now = statuses(server, ids)
        assert set(now[len(now) - now.count("queued") :]) <= {"queued"}, "a job has passed an earlier one"
        return all(server.job(job_id)["windows_done"] >= 2 for job_id in ids[19:21])

    server.until(both_long_jobs_are_under_way, "the long jobs")
    os.kill(min(replicas), signal.SIGKILL)
    videos = [server.video(job_id) for job_id in ids]

    (note,) = (note for job_id in ids for note in resumptions(server.job(job_id)))
    assert note.endswith("after the worker died (its replica was lost).")
    assert 3 <= int(note.split()[3].rstrip(",")) <= 30
    assert server.metric(DENOISED) - denoised == sum(request["windows"] for request in requests)  # none was made twice
    assert server.metric("warmtalk_worker_restarts_total") == 1
    expected = [alone.video(job_id) for job_id in [alone.submit(**request) for request in requests]]
    assert len(set(expected)) == 40
    for video, reference in zip(videos, expected, strict=True):
        assert np.array_equal(pixels(video), pixels(reference))


def test_neither_side_sees_the_others_disk_and_the_replicas_say_that_two_may_speak(server, alone):
    pair = {"input_reference": ("a", PICTURE.with_name("pair.png").read_bytes()), "second_audio": ("b", speech(1))}
    clip = {"input_reference": ("clip.mkv", PICTURE.with_name("clip.mkv").read_bytes())}
    for request in ({"files": pair, "size": "64x32"}, {"files": clip, "windows": 2}):
        assert server.video(server.submit(seed=1, **request)) == alone.video(alone.submit(seed=1, **request))
    assert not server.jobs.exists()
    assert os.listdir(f"/proc/{server.process.pid}/root{server.folder}/workspace") == ["tiny"]  # noqa: PTH208


def test_a_file_larger_than_the_object_store_arrives_whole(server):
    wav, size = speech(2), 3 * STORE_BYTES
    padded = b"RIFF" + struct.pack("<I", len(wav) + size) + wav[8:36] + b"JUNK" + struct.pack("<I", size)
    padded += bytes(size) + wav[36:]
    video = server.video(server.submit(seed=1, files={"audio": ("large.wav", padded)}))
    assert hashlib.sha256(padded).hexdigest().encode() in video  # the replica records what it read
    assert np.array_equal(pixels(video), pixels(server.video(server.submit(seed=1, windows=2))))


def test_jobs_wait_as_queued_and_cancelling_frees_a_replica_within_its_window(server, cluster):
    replicas = cluster.replicas()
    ids = first, second, offered, last = [*(server.submit(**ENDLESS) for _ in range(3)), server.submit()]
    server.until(lambda: len(cluster.busy()) == 2, "both replicas to work")
    server.until(lambda: statuses(server, ids) == ["in_progress"] * 2 + ["queued"] * 2, "two to run and two to wait")
    assert [server.metric(f"warmtalk_{name}") for name in ("workers", "jobs_in_progress", "jobs_queued")] == [2, 2, 2]

    for job_id in (offered, first):
        server.http.post(f"/v1/videos/{job_id}/cancel")
    assert server.ended(last)["status"] == "completed"
    assert statuses(server, ids[:3]) == ["cancelled", "in_progress", "cancelled"]
    assert (server.job(second)["windows_done"], server.job(offered)["run_seconds"]) == (0, None)
    server.http.post(f"/v1/videos/{second}/cancel")
    server.until(lambda: not cluster.busy(), "the replicas to drop their files")
    assert cluster.replicas() == replicas


def test_a_job_that_keeps_killing_workers_fails_and_with_none_left_the_server_says_so(server, cluster):
    fatal = server.submit(**ENDLESS)
    for deaths in range(3):
        server.reaches(fatal, lambda job: job["status"] == "in_progress")
        (worker,) = server.until(cluster.busy, "a replica to work").values()
        os.kill(worker, signal.SIGKILL)
        job = server.reaches(fatal, lambda job, deaths=deaths: job["error"] or len(resumptions(job)) > deaths)
        if deaths == 1:
            server.until(lambda: server.http.get("/ready").status_code == 503, "the server to be unready")
            assert (server.status()["workers"], server.metric("warmtalk_ready")) == (0, 0)
            assert (server.job(fatal)["status"], server.job(fatal)["seconds_left"]) == ("queued", None)
    assert (
        "given up after 3 crashes; at the last, the worker died (it was killed by SIGKILL)" in job["error"]["message"]
    )
    assert server.ended(server.submit())["status"] == "completed"


def test_a_cluster_has_one_server_and_no_proxy(server, cluster, tmp_path):
    assert (
        "Another server is using this Ray cluster"
        in Server(tmp_path, flags=["--ray", cluster.address, "--replicas", "1"]).refusal()
    )
    assert cluster.serve_status() == (["warmtalk"], [])


def test_stopping_the_server_is_quiet_and_removes_its_application(server, cluster):
    job_id = server.submit(**ENDLESS)
    server.reaches(job_id, lambda job: job["status"] == "in_progress")
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert cluster.serve_status() == ([], [])
    until(lambda: not cluster.replicas(), "the replicas to end")
    assert "Traceback" not in server.log
