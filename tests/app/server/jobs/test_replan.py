"""Jobs that wait through a restart with another model or profile, and requests that are sent again after a change."""

import tarfile
from contextlib import closing, contextmanager

import pytest

from app.server.jobs.record import ResumePoint
from tests.support.server import ROOT, post, speech, until
from tests.support.service import PROFILE, api_client, open_service

FLASHTALK = {"model": "flashtalk", "sizes": ("32x32",)}
OTHER_DEFAULTS = PROFILE | {"sizes": ("48x32",), "window": 21}
SWITCH = "The job was queued for infinitetalk, and the server now runs flashtalk: "


def queued(workspace, windows_done=0, **fields):
    with closing(open_service(workspace)) as service:
        job = post(api_client(service), windows=4, **fields).raise_for_status().json()
        points = [ResumePoint(1, 10, 0, 0)] if windows_done else []
        service.queue.store.update(job["id"], ("queued",), windows_done=windows_done, resume_points=points)
    return job


@contextmanager
def restarted(workspace, profile):
    """With every thread but the dispatcher's, and a worker that counts as ready."""
    with closing(open_service(workspace, profile)) as service:
        service._dispatcher.run = lambda: None
        service.start()
        assert service.queue.offer(0) is None, "a job ran with the last server's settings"
        service.status.set_ready("CPU")
        until(lambda: not service.queue.held or service.failed.is_set(), "the jobs to be replanned")
        assert not service.failed.is_set(), service.status.detail
        yield api_client(service)


@pytest.mark.parametrize(
    ("profile", "windows_done", "note"),
    [
        (FLASHTALK, 0, f"{SWITCH}window is now 33, first_window is now 33."),
        (FLASHTALK, 1, f"{SWITCH}window is now 33, first_window is now 33. The job starts again from window 1."),
        (OTHER_DEFAULTS, 0, "The server was restarted with other settings: size is now 48x32, window is now 21"),
    ],
)
def test_a_job_becomes_what_its_request_would_be_now(tmp_path, profile, windows_done, note):
    before = queued(tmp_path, windows_done, seed="random", steps=2)
    with restarted(tmp_path, profile) as http:
        job = http.get(f"/v1/videos/{before['id']}").json()
        fresh = post(http, windows=4, seed=before["settings"]["seed"], steps=2).json()
    for key in ("status", "model", "settings", "windows", "windows_done"):
        assert job[key] == fresh[key]
    assert job["notes"][-1].startswith(note)


@pytest.mark.parametrize(("profile", "windows_done"), [(PROFILE, 0), (OTHER_DEFAULTS, 1)])
def test_a_job_that_can_go_on_as_it_is_is_left_alone(tmp_path, profile, windows_done):
    before = queued(tmp_path, windows_done)
    with restarted(tmp_path, profile) as http:
        job = http.get(f"/v1/videos/{before['id']}").json()
    assert (job["settings"], job["notes"], job["windows_done"]) == (before["settings"], before["notes"], windows_done)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("window", 17, "window must be 33 for flashtalk, not 17."),
        ("preset", "draft", "preset must be fast or"),
    ],
)
def test_a_job_that_asked_for_what_the_new_model_lacks_fails_with_the_cause(tmp_path, field, value, cause):
    before = queued(tmp_path, **{field: value})
    with restarted(tmp_path, FLASHTALK) as http:
        error = http.get(f"/v1/videos/{before['id']}").json()["error"]
    assert error["message"].startswith(SWITCH + cause) and error["param"] == field


def test_the_first_releases_jobs_are_never_mixed_with_another_model_unannounced(tmp_path):
    with tarfile.open(ROOT / "tests/data/released/jobs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (video,) = tmp_path.glob("jobs/*/video.mp4")
    with restarted(tmp_path, FLASHTALK) as http:
        two_speakers, half_made, *_ = http.get("/v1/videos").json()["data"]
        retake = http.post(f"/v1/videos/{video.parent.name}/remix", json={"at": 0.4}).raise_for_status().json()
        assert http.get(f"/v1/videos/{video.parent.name}").json()["model"] == "infinitetalk"
    assert two_speakers["error"]["message"].startswith(SWITCH)
    assert (half_made["status"], half_made["settings"]["window"], half_made["windows_done"]) == ("queued", 33, 0)
    assert "was made by infinitetalk, and is continued by flashtalk" in str(retake["notes"])


def test_a_remix_that_is_sent_again_gets_its_job_though_the_parent_is_gone(service, http):
    def remix(key, job_id, seed=5, windows=2):
        headers, files = {"Idempotency-Key": key}, {"audio": ("a.wav", speech(windows))}
        return http.post(f"/v1/videos/{job_id}/remix", data={"seed": seed}, files=files, headers=headers)

    parent = post(http).json()["id"]
    first = remix("key", parent).json()["id"]
    service.queue.delete(service.queue.store.get(parent))
    assert remix("key", parent).json()["id"] == first
    others = (
        remix("key", parent, seed=6),
        remix("key", parent, windows=3),
        remix("key", "video_0"),
        remix("new", parent),
    )
    assert [response.status_code for response in others] == [409, 409, 409, 404]


def test_a_request_for_our_other_model_is_refused(http):
    error = post(http, model="flashtalk").json()["error"]
    assert (error["param"], error["message"]) == ("model", "model is flashtalk, and this server runs infinitetalk.")
