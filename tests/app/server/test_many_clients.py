"""200 jobs from 16 clients: none is lost or mixed up, and neither process grows."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import Server, post


@pytest.mark.soak
def test_200_jobs_from_16_clients(tmp_path):
    def client(number):
        while (response := post(server.http, seed=number % 10)).status_code == 429:
            time.sleep(int(response.headers["retry-after"]))
        job_id = response.raise_for_status().json()["id"]
        server.http.get(f"/v1/videos/{job_id}/stream")  # which ends when the job does
        return job_id, server.video(job_id)

    def usage():
        """Megabytes and open files, of the server and then of the worker."""
        folders = [Path(f"/proc/{pid}") for pid in (server.process.pid, server.worker())]
        sizes = [int(re.search(r"VmRSS:\s*(\d+)", (each / "status").read_text())[1]) // 1000 for each in folders]
        return sizes, [len(list((each / "fd").iterdir())) for each in folders]

    with Server(tmp_path, server={"queue": 12}) as server, ThreadPoolExecutor(16) as clients:
        server.ready()
        results = list(clients.map(client, range(50)))
        before = usage()
        results += clients.map(client, range(50, 200))
        after = usage()
        listed = server.http.get("/v1/videos", params={"limit": 1000}).json()["data"]
    print(f"MB and open files after 50 jobs: {before}; after 200: {after}")
    assert sorted(job["id"] for job in listed) == sorted({job_id for job_id, _ in results})
    assert [job["status"] for job in listed] == ["completed"] * 200
    videos = [video for _, video in results]
    assert videos == videos[:10] * 20
    assert len(set(videos)) == 10
    assert all(late - early < 25 for early, late in zip(before[0], after[0], strict=True))
    assert all(late - early <= 16 for early, late in zip(before[1], after[1], strict=True))  # the clients' connections
