"""Today's server opens the jobs folder that each release wrote. tests/data/README.md says how they were made."""

import json
import tarfile

import numpy as np
import pytest

from tests.support.server import ROOT, Server, pixels

RELEASED = ROOT / "tests/data/released"


@pytest.fixture(scope="module", params=[RELEASED, RELEASED / "ffa8985"], ids=["373523e", "ffa8985"])
def release(request):
    return request.param


@pytest.fixture
def jobs(release):
    """Each as that release's API last showed it."""
    return json.loads((release / "jobs.json").read_text())


@pytest.fixture
def stored(release):
    def read(job, name):
        with tarfile.open(release / "jobs.tar.xz") as archive:
            return archive.extractfile(f"jobs/{job['id']}/{name}").read()

    return read


def assert_includes(actual, expected):
    """A later release may add keys."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_includes(actual[key], value)
        else:
            assert actual[key] == value, key


@pytest.fixture(scope="module")
def server(release, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("upgraded"))
    with tarfile.open(release / "jobs.tar.xz") as archive:
        archive.extractall(server.jobs.parent, filter="data")
    with server:
        yield server


def test_every_job_is_listed_in_its_order(server, jobs, stored):
    listed = server.http.get("/v1/videos", params={"order": "asc", "limit": 4}).json()["data"]
    assert [job["id"] for job in listed] == [job["id"] for job in jobs.values()]
    for job, before in zip(listed, jobs.values(), strict=True):
        assert_includes(job, {key: before[key] for key in ("created_at", "settings", "files", "windows", "seconds")})
        thumbnail = server.http.get(f"/v1/videos/{job['id']}/content?variant=thumbnail")
        assert thumbnail.content == stored(job, "thumbnail.jpg")


def test_the_completed_video_is_served_byte_for_byte(server, jobs, stored):
    job = jobs["completed"]
    assert_includes(server.job(job["id"]), job)
    assert server.video(job["id"]) == stored(job, "video.mp4")


def test_the_cancelled_job_stays_cancelled(server, jobs):
    job = jobs["cancelled"]
    server.ended(jobs["queued"]["id"])
    assert_includes(server.job(job["id"]), job)
    assert server.http.get(f"/v1/videos/{job['id']}/content").status_code == 409


def test_the_queued_job_is_made(server, jobs):
    assert len(pixels(server.video(jobs["queued"]["id"]))) == 34


def test_the_half_made_job_resumes_where_it_stopped(server, jobs, stored):
    job = jobs["half_made"]
    resumed, made_before = pixels(server.video(job["id"])), pixels(stored(job, "stream.mp4"))
    assert (len(made_before), len(resumed)) == (29, 65)
    assert np.array_equal(resumed[:29], made_before)

    server.ended(jobs["queued"]["id"])
    server.logged(jobs["queued"]["id"])
    assert server.metric('warmtalk_stage_seconds_count{stage="denoise"}') == 3 + 3, "a stored window was made again"

    files = {"input_reference": ("face.png", stored(job, "source")), "audio": ("speech.wav", stored(job, "audio"))}
    uninterrupted = pixels(server.video(server.submit(files=files, prompt=job["prompt"], seed=job["settings"]["seed"])))
    # Not bit for bit: the stored windows came from another CPU, and H.264 amplifies a difference in rounding.
    assert np.abs(resumed[29:].astype(int) - uninterrupted[29:]).mean() < 3
