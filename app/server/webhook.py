"""Tells the operator's address of each job that ends, in a message signed as Standard Webhooks describes."""

import base64
import binascii
import hmac
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from app.server.jobs.disk import DISK_ERRORS
from app.server.jobs.record import JobRecord
from app.server.jobs.store import JobStore
from warmtalk.errors import InputError

SECRET_VARIABLE = "WARMTALK_WEBHOOK_SECRET"
RETRY_SECONDS = (2, 10, 60, 300, 1800, 7200, 21600)  # after each attempt that fails
TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.2


class Webhook:
    """Delivery is at least once: a job stays `webhook_due`, across restarts, until the receiver has answered."""

    def __init__(self, url: str, on_note: Callable[[str], None]) -> None:
        self._url, self._key, self._on_note = url, _signing_key(), on_note

    def run(self, store: JobStore, closed: threading.Event) -> None:
        retries: dict[str, tuple[int, float]] = {}  # by job: the failures so far, and when to try again
        while not closed.wait(POLL_SECONDS):
            for job in (job for job in store.all() if job.webhook_due and not closed.is_set()):
                failures, due = retries.get(job.id, (0, 0))
                if time.monotonic() < due:
                    continue
                if (failure := self._send(job)) and failures < len(RETRY_SECONDS):
                    self._on_note(f"The webhook {failure}. Each message is tried {len(RETRY_SECONDS) + 1} times.")
                    retries[job.id] = failures + 1, time.monotonic() + RETRY_SECONDS[failures]
                    continue
                if failure:
                    self._on_note("The webhook was given up for at least one job, whose end it has not been told.")
                retries[job.id] = failures, float("inf")  # in case the disk refuses what follows
                with suppress(*DISK_ERRORS):
                    store.update(job.id, (job.status,), webhook_due=False)
                    del retries[job.id]

    def _send(self, job: JobRecord) -> str | None:
        """What went wrong, as a clause without the address, which may hold a secret."""
        event_id, now = job.id.replace("video_", "evt_"), str(int(time.time()))
        event = {"id": event_id, "object": "event", "type": f"video.{job.status}"}
        body = json.dumps(event | {"created_at": int(job.finished_at or 0), "data": {"id": job.id}})
        signature = base64.b64encode(hmac.digest(self._key, f"{event_id}.{now}.{body}".encode(), "sha256")).decode()
        headers = {"webhook-id": event_id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}
        headers["content-type"] = "application/json"
        try:
            with httpx.stream("POST", self._url, content=body, headers=headers, timeout=TIMEOUT_SECONDS) as response:
                return None if response.is_success else f"answered {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            return f"did not answer ({type(error).__name__})"


def _signing_key() -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    with suppress(binascii.Error, ValueError):
        if len(key := base64.b64decode(secret.removeprefix("whsec_"), validate=True)) >= 24 and secret[:6] == "whsec_":
            return key
    raise InputError(f"server.webhook needs {SECRET_VARIABLE}: set it to whsec_$(openssl rand -base64 32).")
