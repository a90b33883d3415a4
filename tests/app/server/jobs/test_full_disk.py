"""No write that the disk refuses stops the queue. tests/app/server/test_overload.py fills a real disk."""

import errno
import os
import threading
from contextlib import closing, contextmanager
from unittest.mock import Mock

from app.server.jobs import dispatch
from app.server.jobs.runner import JobRunner
from app.server.workers.messages import WorkerDiedError, WorkerReady
from tests.support.server import post, until
from tests.support.service import api_client, open_service
from warmtalk.errors import GenerationError


@contextmanager
def refusing_writes(store):
    store._database.execute("PRAGMA query_only = ON")
    yield
    store._database.execute("PRAGMA query_only = OFF")


def statuses(service):
    return {job.id: (job.status, job.deaths) for job in service.queue.store.all()}


def test_every_change_of_a_job_holds_and_is_written_once_there_is_room(tmp_path):
    with closing(open_service(tmp_path)) as service:
        queue, http = service.queue, api_client(service)
        failed, crashed, cancelled, deleted = post(http, takes=4).json()["takes"]
        runner = JobRunner(queue, service.estimator, service.metrics, threading.Event())
        with refusing_writes(queue.store):
            runner.run(queue.take(0), Mock(side_effect=GenerationError("It failed.")))
            runner.run(queue.take(0), Mock(side_effect=WorkerDiedError("it was killed")))
            for job_id in (cancelled, deleted):
                assert http.post(f"/v1/videos/{job_id}/cancel").json()["status"] == "cancelled"
            assert http.delete(f"/v1/videos/{deleted}").json()["deleted"]
            assert post(http).status_code == 503
            service.flush_store()
            assert "database cannot be written" in service.status.as_json()["notes"][0]
        service.flush_store()
        assert service.status.as_json()["notes"] == []
        expected = {failed: ("failed", 0), crashed: ("queued", 1), cancelled: ("cancelled", 0)}
        assert statuses(service) == expected
    with closing(open_service(tmp_path)) as service:
        assert (statuses(service), service.status.as_json()["notes"]) == (expected, [])


def test_a_worker_that_has_no_room_to_start_is_tried_again(service, monkeypatch):
    monkeypatch.setattr(dispatch, "DISK_RETRY_SECONDS", 0)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    worker = Mock(is_stalled=lambda: False)
    worker.start.side_effect = [full, *[WorkerDiedError(str(full))] * dispatch.MAX_STARTS, WorkerReady("CPU", [])]
    dispatcher = dispatch.LocalDispatcher(worker, service.queue, service.status, service.estimator, service.metrics)
    (thread := threading.Thread(target=dispatcher.run)).start()
    until(lambda: service.status.phase == "ready" or not thread.is_alive(), "the worker")
    dispatcher.close()
    thread.join()
    assert service.status.phase == "ready"
