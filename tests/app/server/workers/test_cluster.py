"""The server on a real Ray cluster: what it refuses, and how it fares when it or the cluster dies."""

import re
import shutil
import socket
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, free_port
from tests.support.server import PATIENCE, Server, post, speech
from warmtalk.weights.layout import MULTI_ADAPTER

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with Cluster(cpus=1) as cluster:
        yield cluster


def test_an_address_that_is_not_rays_is_refused(cluster, tmp_path):
    def refusal(address):
        return Server(tmp_path, flags=["--ray", address]).refusal()

    assert "ray must be HOST:PORT" in refusal("ray://127.0.0.1:10001")
    assert "Nothing answers at 127.0.0.1" in refusal(f"127.0.0.1:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not let us join" in refusal(f"127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("token", [["-u", "RAY_AUTH_TOKEN"], ["RAY_AUTH_TOKEN=another"]], ids=["none", "wrong"])
def test_a_server_without_the_clusters_token_is_told_so(cluster, tmp_path, token):
    assert "needs its token" in Server(tmp_path, wrapper=["env", *token], flags=["--ray", cluster.address]).refusal()


def test_a_cluster_with_no_gpu_is_refused(cluster, tmp_path):
    assert "has no GPU" in Server(tmp_path, wrapper=["env", f"WARMTALK_RAY={cluster.address}"]).refusal()


def test_a_replica_that_cannot_load_says_why_and_the_server_exits(cluster, tmp_path):
    with Server(tmp_path, weights="nowhere", server={"ray": cluster.address, "replicas": 2}) as server:
        assert server.process.wait(PATIENCE) == 1
    assert "room for 1 of the 2 replicas" in server.log
    assert server.log.splitlines()[-1] == (
        f"A replica could not start on {socket.gethostname()}: "
        f"There is no folder of weights at {tmp_path}/nowhere: check --weights."
    )
    assert "Traceback" not in server.log
    assert cluster.serve_status() == ([], [])


def test_a_killed_server_starts_again_on_the_same_cluster_and_its_job_resumes(cluster, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "weights")
    (tmp_path / "weights" / MULTI_ADAPTER).unlink()
    with Server(tmp_path, weights="weights", server={"ray": cluster.address, "replicas": 1}) as server:
        server.ready()
        assert "--two-speakers" in post(server.http, files={"second_audio": ("b.wav", speech(1))}).text
        job_id = server.submit(windows=30, seed=1)
        server.reaches(job_id, lambda job: job["windows_done"])
        server.process.kill()
        server.process.wait()
        server.start()
        assert server.video(job_id) == server.video(server.submit(windows=30, seed=1))
        assert server.job(job_id)["notes"][-1].endswith("after the server was killed.")
        assert len(cluster.replicas()) == 1


def test_there_is_a_replica_for_each_gpu_until_the_cluster_dies(tmp_path):
    with Cluster(cpus=4, gpus=2) as cluster:
        refusal = Server(tmp_path, gpus=4, server={"ray": cluster.address}).refusal()
        assert "No node of the Ray cluster offers a CPU and 4 GPUs" in refusal
        with Server(tmp_path, server={"ray": cluster.address}) as server:
            server.until(lambda: server.status()["workers"] == 2, "two replicas")
            given = [Path(f"/proc/{worker}/environ").read_text() for worker in cluster.replicas().values()]
            assert sorted(re.search(r"\0CUDA_VISIBLE_DEVICES=([^\0]*)", env)[1] for env in given) == ["0", "1"]
            job_id = server.submit(windows=20, window=241, steps=100)
            server.reaches(job_id, lambda job: job["status"] == "in_progress")
            cluster.kill()
            assert server.process.wait(PATIENCE) == 1
    assert "The Ray cluster has not answered" in server.log
    assert "Traceback" not in server.log
