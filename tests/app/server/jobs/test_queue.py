"""The queue with several workers, or with none: offers, crashes, estimates and flags. None of it needs Ray."""

import threading

import pytest

from app.server.jobs.runner import JobRunner
from app.server.workers.messages import EncodedWindow, WorkerDiedError, WorkerProgress
from tests.support.dubbing import detect_drawn, draw, write_clip
from tests.support.server import Server, post


def submit(http, count):
    return [post(http).json()["id"] for _ in range(count)]


def column(http, key):
    return [job[key] for job in http.get("/v1/videos?order=asc").json()["data"]]


def test_a_job_on_offer_is_still_queued_and_holds_back_the_next(service, http):
    first, second = submit(http, 2)
    offer = service.queue.offer(0)
    assert (offer.job.id, service.queue.offer(0)) == (first, None)
    assert column(http, "queue_position") == [1, 2]
    assert "warmtalk_jobs_in_progress 0.0" in http.get("/metrics").text
    service.queue.begin(offer)
    assert service.queue.offer(0).job.id == second
    assert column(http, "status") == ["in_progress", "queued"]


def test_a_job_that_comes_back_goes_before_the_one_on_offer(service, http):
    first, _ = submit(http, 2)
    queue = service.queue
    running, offer = queue.take(0), queue.offer(0)
    queue.record_crash(running.job, "the worker died")
    queue.release(running)
    assert offer.stop.is_set()
    queue.release(offer)
    assert queue.offer(0).job.id == first


@pytest.mark.parametrize("accepted", [False, True])
def test_a_death_counts_against_a_job_only_if_the_worker_had_accepted_it(service, http, accepted):
    def die(request, emit, stopped):
        if accepted:
            emit(WorkerProgress(0))
        raise WorkerDiedError("it was killed")

    (job_id,) = submit(http, 1)
    JobRunner(service.queue, service.estimator, service.metrics, threading.Event()).run(service.queue.offer(0), die)
    job = service.queue.store.get(job_id)
    assert (job.status, job.deaths, job.started_at is not None) == ("queued", accepted, accepted)


@pytest.mark.parametrize(("advances", "crashes"), [(False, 3), (True, 8)])
def test_a_job_is_given_up_after_three_crashes_at_one_window_or_eight_in_all(service, http, advances, crashes):
    def die(request, emit, stopped):
        if advances:
            emit(EncodedWindow(queue.store.get(job_id).windows_done, b"fragment", b"carry", {"denoise": 1}))
        raise WorkerDiedError("it was killed")

    queue, job_id = service.queue, post(http, windows=10).json()["id"]
    for _ in range(crashes):
        JobRunner(queue, service.estimator, service.metrics, threading.Event()).run(queue.take(0), die)
    expected = f"The job was given up after {crashes} crashes; at the last, the worker died (it was killed)."
    assert queue.store.get(job_id).error == expected


def test_estimates_share_the_queue_among_the_workers_that_are_warm(service, http):
    submit(http, 4)
    running = service.queue.take(0)
    running.fraction = 0.5
    service.estimator.record(running.job.settings, {"denoise": 10})
    for workers, seconds_left in [(1, [5, 15, 25, 35]), (2, [5, 10, 15, 20]), (8, [5, 10, 10, 10])]:
        service.status.set_ready("CPU", workers)
        assert column(http, "seconds_left") == seconds_left
        assert http.get("/v1/status").json()["workers"] == workers
    assert service.retry_after() == 5

    service.status.set_starting(WorkerProgress(0, "Starting the worker"))
    assert column(http, "seconds_left") == [None] * 4
    assert "warmtalk_workers 0.0" in http.get("/metrics").text


def test_a_shot_that_passes_through_adds_nothing_to_a_dubs_estimate(service, http, tmp_path, monkeypatch):
    monkeypatch.setattr("warmtalk.request.face_region.detector_for", lambda _: detect_drawn)
    face, landscape = [draw((192, 128), 0, [(96, 60, 48)])] * 60, [draw((192, 128), 1)] * 120
    for frames in (face, face + landscape):
        clip = write_clip(tmp_path / "clip.mp4", frames).read_bytes()
        post(http, files={"input_reference": ("clip.mp4", clip)}, region="face").raise_for_status()
    service.estimator.record(service.queue.take(0).job.settings, {"denoise": 10})
    service.status.set_ready("CPU", 2)
    short, long = column(http, "seconds_left")
    assert short == long > 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--replicas", "2"], "name one with --ray"), (["--ray", "auto", "--replicas", "0"], "of at least 1, not 0")],
)
def test_a_number_of_replicas_that_cannot_be_is_refused(tmp_path, flags, words):
    assert words in Server(tmp_path, flags=flags).refusal()


def test_ray_without_its_extra_is_refused(tmp_path):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError")  # as if it were not installed
    server = Server(tmp_path, wrapper=["env", f"PYTHONPATH={tmp_path}"], flags=["--ray", "127.0.0.1:1"])
    assert "--ray needs the ray extra" in server.refusal()
