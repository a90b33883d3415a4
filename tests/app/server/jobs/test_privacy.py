"""What users send is kept from the machine's other users, and is gone once its job is deleted."""

import json
import sqlite3
import tarfile
import threading
from contextlib import closing

import pytest

from app.server.jobs.runner import JobRunner
from app.server.workers.messages import EncodedWindow, WorkerDiedError
from bootstrap.restore.privacy import protect_workspace
from tests.support.damage import zero
from tests.support.permissions import open_to_others
from tests.support.server import ROOT, post
from tests.support.service import api_client, open_service
from warmtalk.config.workspace import Workspace
from warmtalk.weights.derived.calibration import DRAWN

pytestmark = pytest.mark.usefixtures("open_umask")

SECRET = "The merger is on Friday."


def files_with_the_secret(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_no_file_of_a_queued_running_or_ended_job_is_open_to_others(service, http):
    def one_window(request, emit, stopped):
        emit(EncodedWindow(0, b"fragment", b"state", {"denoise": 1}))
        raise WorkerDiedError("it was killed")

    queue, (_, cancelled, _) = service.queue, post(http, windows=2, takes=3).json()["takes"]
    JobRunner(queue, service.estimator, service.metrics, threading.Event()).run(queue.take(0), one_window)
    http.post(f"/v1/videos/{cancelled}/cancel").raise_for_status()
    assert {"queue.sqlite-wal", "carry-1.safetensors"} <= {path.name for path in queue.folders.root.rglob("*")}
    assert open_to_others(queue.folders.root) == []


def test_an_older_workspace_is_made_private_with_its_damaged_database(tmp_path):
    with tarfile.open(ROOT / "tests/data/released/jobs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    paths = Workspace(tmp_path)
    (paths.jobs / "queue.sqlite-wal").unlink()
    zero(paths.job_database, 0)
    assert open_to_others(paths.jobs)
    with closing(open_service(tmp_path)):
        assert (paths.jobs / "queue.sqlite.damaged").exists()
        assert open_to_others(paths.jobs) == []


@pytest.mark.parametrize(("sample", "is_private"), [("me.png and me.wav", True), (DRAWN, False)])
def test_what_was_made_from_a_users_own_sample_is_private(tmp_path, sample, is_private):
    paths = Workspace(tmp_path, "flashtalk")
    for folder in (paths.calibration, paths.proof):
        folder.mkdir()
    paths.proof_video.touch()
    (paths.calibration / "calibration.json").write_text(json.dumps({"sample": sample}))
    assert protect_workspace(tmp_path) == []
    assert len(open_to_others(paths.calibration, paths.proof)) == (0 if is_private else 4)


@pytest.mark.parametrize("prompt", [SECRET, SECRET * 500], ids=["short", "of several pages"])
@pytest.mark.parametrize("was_damaged", [False, True])
def test_a_deleted_jobs_words_are_in_no_file(tmp_path, prompt, was_damaged):
    paths = Workspace(tmp_path)
    with closing(open_service(tmp_path)) as service:
        http = api_client(service)
        kept, deleted = post(http).json()["id"], post(http, prompt=prompt).json()["id"]
    if was_damaged:
        zero(paths.job_database, 0)
    with closing(open_service(tmp_path)) as service:
        http = api_client(service)
        http.post(f"/v1/videos/{deleted}/cancel").raise_for_status()
        assert "queue.sqlite-wal" in files_with_the_secret(tmp_path)
        assert http.delete(f"/v1/videos/{deleted}").json()["deleted"]
        assert files_with_the_secret(tmp_path) == []
        assert http.get(f"/v1/videos/{kept}").is_success


def test_the_words_that_an_older_release_left_behind_go_at_start_up(tmp_path):
    open_service(tmp_path).close()
    with closing(sqlite3.connect(Workspace(tmp_path).job_database)) as database:
        database.executescript(
            f"PRAGMA secure_delete = OFF; INSERT INTO jobs (job) VALUES ('{SECRET * 500}'); DELETE FROM jobs"
        )
    assert files_with_the_secret(tmp_path)
    with closing(open_service(tmp_path)):
        assert files_with_the_secret(tmp_path) == []


def test_a_job_whose_files_cannot_be_removed_is_not_called_deleted(service, http, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    http.post(f"/v1/videos/{(job_id := post(http).json()['id'])}/cancel")
    with monkeypatch.context() as patch:
        patch.setattr("os.unlink", refuse)
        assert http.delete(f"/v1/videos/{job_id}").status_code == 503
    assert http.delete(f"/v1/videos/{job_id}").json()["deleted"]
    assert not list(service.queue.folders.root.rglob(job_id))
