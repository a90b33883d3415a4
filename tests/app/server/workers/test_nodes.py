"""A second Ray node joins a running server's cluster, takes a job, and is lost in the middle of it."""

import os
import signal
import tempfile
import time
from contextlib import suppress

import pytest

from tests.support.cluster import STORE_BYTES, require_isolation
from tests.support.server import Server, descendants, is_worker

pytestmark = pytest.mark.ray

NODE = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": STORE_BYTES}
WINDOWS = 40
DENOISED = 'warmtalk_stage_seconds_count{stage="denoise"}'


@pytest.fixture(scope="module")
def cluster():
    """`ray start` joins no second node while Ray keeps to loopback, but Ray's own test cluster does."""
    require_isolation()
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster(shutdown_at_exit=False)  # or Ray's reaper would kill the whole process group
        try:
            cluster.add_node(**NODE, include_dashboard=False)
            yield cluster
        finally:
            for node in cluster.list_all_nodes():
                signal_all(processes(node), signal.SIGKILL)
            cluster.shutdown()


@pytest.fixture(scope="module")
def server(cluster, tiny_folder, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("nodes"), weights=str(tiny_folder), server={"ray": cluster.address}) as server:
        yield server.ready()
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def undisturbed(server):
    return [server.video(server.submit(windows=WINDOWS, seed=seed)) for seed in range(2)]


def processes(node):
    return [pid for _, process in node.live_processes() for pid in descendants(process.pid)]


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_node_that_joins_takes_a_job_and_when_it_is_lost_the_head_finishes_it(server, cluster, undisturbed, loss):
    server.until(lambda: server.status()["workers"] == 1, "the head alone")
    node = cluster.add_node(**NODE)
    server.until(lambda: server.status()["workers"] == 2, "a replica on the new node")
    pids = processes(node)
    assert sum(map(is_worker, pids)) == 1

    denoised, ids = server.metric(DENOISED), [server.submit(windows=WINDOWS, seed=seed) for seed in range(2)]
    server.until(lambda: all(server.job(job_id)["windows_done"] >= 2 for job_id in ids), "a job on each node")
    signal_all(pids, loss)
    lost_at = time.monotonic()
    (note,) = server.until(
        lambda: [note for job_id in ids for note in server.job(job_id)["notes"] if note.startswith("Resumed")],
        "the loss to be noticed",
    )
    print(f"noticed after {time.monotonic() - lost_at:.1f} s: {note}")
    assert "after the worker died" in note

    assert [server.video(job_id) for job_id in ids] == undisturbed
    assert server.metric(DENOISED) - denoised == 2 * WINDOWS  # none was made twice
    server.until(lambda: server.status()["workers"] == 1, "the server to count one worker")
    assert server.http.get("/ready").status_code == 200
    signal_all(pids, signal.SIGKILL)
    cluster.remove_node(node, allow_graceful=False)
