"""A seeded random run of kills, hangs, damage, cancels and deletes.

Every job must end as its undisturbed video, or fail with a cause that really befell it. The seed fixes the faults and
their order; which window each one hits depends on the machine's timing. CHAOS_SEED chooses another.
"""

import os
import random
import re
import signal
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from tests.support.damage import cut, remove, zero
from tests.support.server import HANGABLE, Server, speech_server

SEED = int(os.environ.get("CHAOS_SEED", 1))
BACKLOG = 3  # unfinished jobs before each fault
REQUESTS = [
    *({"seed": seed, "windows": 5 + 2 * seed} for seed in range(4)),
    {"text": "Good morning.", "files": {"audio": None}},
]
FAULTS = {  # and how often each happens
    "kill_worker": 4,
    "freeze_worker": 2,
    "deadlock_worker": 2,
    "kill_server": 2,
    "stop_server": 1,
    "damage_database": 4,
    "damage_stream": 8,
    "damage_window_state": 6,
    "damage_input": 4,
    "damage_video": 3,
    "cancel": 6,
    "delete": 6,
}


class Chaos:
    def __init__(self, server, rng):
        self.server, self.rng = server, rng
        self.requests = {server.submit(**request): index for index, request in enumerate(REQUESTS)}
        self.undisturbed = [server.video(job_id) for job_id in self.requests]
        self.outcomes = {}  # by job
        self.befell = defaultdict(Counter)  # by job

    def jobs(self, **query):
        return self.server.http.get("/v1/videos", params={"limit": 1000, "order": "asc"} | query).json()["data"]

    def fill_queue(self):
        for _ in range(BACKLOG - len(self.jobs(status="unfinished"))):
            index = self.rng.randrange(len(REQUESTS))
            self.requests[self.server.submit(**REQUESTS[index])] = index

    def running(self):
        """The id of a job that has stored a window, and has more to go."""

        def under_way():
            self.fill_queue()
            return [job["id"] for job in self.jobs(status="in_progress") if 0 < job["windows_done"] < job["windows"]]

        return self.server.until(under_way, "a job to be under way")[0]

    def judge_ended_jobs(self):
        """Before a later deletion can hide how they ended."""
        for job in self.jobs():
            if job["completed_at"] and job["id"] not in self.outcomes:
                self.outcomes[job["id"]] = self.judge(job["id"])

    def judge(self, job_id):
        return outcome(self.server, job_id, self.befell[job_id], self.undisturbed[self.requests[job_id]])

    def kill_worker(self, how=signal.SIGKILL):
        self.server.ready()  # a job can still show as in progress while the last worker is being replaced
        self.running()
        self._count_crash()
        os.kill(worker := self.server.worker(), how)
        if self.rng.random() < 0.3:
            self.cancel()
        self.server.until(lambda: self.server.worker() not in (worker, None), "the worker to be replaced")
        if self.rng.random() < 0.5:
            self._damage_resume_state()

    def freeze_worker(self):
        self.kill_worker(signal.SIGSTOP)

    def deadlock_worker(self):
        self.kill_worker(signal.SIGUSR1)

    def kill_server(self, how=signal.SIGKILL, meanwhile=None):
        self.running()
        if how == signal.SIGKILL:
            self._count_crash()
        self.server.stop(how)
        assert "Traceback" not in self.server.log
        (meanwhile or self._damage_resume_state)()
        self.server.start()

    def stop_server(self):
        self.kill_server(signal.SIGTERM)

    def damage_database(self):
        def damage():
            self._damage(self.rng.choice([self.server.jobs / "queue.sqlite", *self.server.jobs.glob("*.sqlite-wal")]))

        self.kill_server(self.rng.choice([signal.SIGKILL, signal.SIGTERM]), damage)

    def damage_stream(self):
        self._damage(self.server.jobs / self.running() / "stream.mp4", "windows")

    def damage_window_state(self):
        for window_state in (self.server.jobs / self.running()).glob("carry-*"):
            self._damage(window_state, "windows")

    def damage_input(self):
        role = self.rng.choice(["source", "audio"])
        self._damage(self.server.jobs / self._any_job("unfinished") / role, role)

    def damage_video(self):
        self._damage(self.server.jobs / self._any_job("completed") / "video.mp4", "video")

    def cancel(self):
        job_id = self._any_job("unfinished")
        self.befell[job_id]["cancel"] = self.server.cancel(job_id)["status"] == "cancelled"

    def delete(self):
        """Of an unfinished job as often as not, so that the deletion meets the job's last writes."""
        job_id = self._any_job(self.rng.choice(["unfinished", "completed"]))
        while not self.server.http.delete(f"/v1/videos/{job_id}").raise_for_status().json()["deleted"]:
            pass
        self.befell[job_id]["delete"] += 1

    def _any_job(self, status):
        jobs = self.server.until(lambda: self.fill_queue() or self.jobs(status=status), f"a job that is {status}")
        return jobs[int(self.rng.random() * len(jobs))]["id"]

    def _count_crash(self):
        for job in self.jobs(status="unfinished"):
            self.befell[job["id"]]["crash"] += 1

    def _damage_resume_state(self):
        for stream in self.server.jobs.glob("video_*/stream.mp4"):
            carries = sorted(stream.parent.glob("carry-*"), key=lambda path: int(path.stem.partition("-")[2]))
            self._damage(self.rng.choice([stream, *carries[-1:]]), "windows")

    def _damage(self, path, kind=None):
        def zero_some(path):
            zero(path, int(self.rng.random() * path.stat().st_size), 300)

        with suppress(FileNotFoundError):
            self.rng.choice([cut, remove, zero_some, zero_some])(path)
            self.befell[path.parent.name][kind] += 1


def outcome(server, job_id, befell, undisturbed):
    """How the job ended, which what befell it must explain."""
    if befell["delete"]:
        assert server.http.get(f"/v1/videos/{job_id}").status_code == 404
        assert not (server.jobs / job_id).exists()
        return "deleted"
    job, content = server.ended(job_id), server.http.get(f"/v1/videos/{job_id}/content")
    assert (job["status"] == "cancelled") == bool(befell["cancel"]), job
    if job["status"] == "cancelled":
        return "cancelled"
    if job["status"] == "completed":
        if befell["video"] and content.status_code in (404, 410):
            return "video damaged, and withheld"
        assert content.content == undisturbed, job
        return "equal after a fault" if re.search("Resumed|Started again", str(job["notes"])) else "equal"
    message = job["error"]["message"]
    if crashes := re.search(r"given up after (\d+) crashes", message):
        assert befell["crash"] >= int(crashes[1]), job
        return "failed: crashes"
    if "windows were damaged 3 times" in message:
        assert befell["windows"] >= 3, job
        return "failed: windows"
    assert any(befell[role] and f"copy of {name} has been damaged" in message for role, name in job["files"].items()), (
        job
    )
    return "failed: input"


@pytest.mark.soak
def test_every_job_ends_as_its_undisturbed_video_or_fails_with_its_true_cause(tmp_path):
    faults = list(Counter(FAULTS).elements())
    (rng := random.Random(SEED)).shuffle(faults)
    limits = {"unresponsive_seconds": 8, "stall_seconds": 12}
    with (
        speech_server() as voice,
        Server(tmp_path, wrapper=HANGABLE, server=limits, speech={"url": voice.url}) as server,
    ):
        chaos = Chaos(server, rng)
        for fault in faults:
            print(fault)
            getattr(chaos, fault)()
            if rng.random() < 0.6:  # or most jobs would be cancelled or deleted before they could show what they make
                server.ended(chaos.running())
            chaos.judge_ended_jobs()
        outcomes = Counter(({job_id: chaos.judge(job_id) for job_id in chaos.requests} | chaos.outcomes).values())
        kept = {job_id for job_id in chaos.requests if not chaos.befell[job_id]["delete"]}
        assert {job["id"] for job in chaos.jobs()} == {path.name for path in server.jobs.glob("video_*")} == kept
    print(f"Seed {SEED}, {len(faults)} faults, {len(chaos.requests)} jobs: {dict(outcomes)}")
    assert "Traceback" not in server.log
    assert outcomes["equal after a fault"] >= 5
