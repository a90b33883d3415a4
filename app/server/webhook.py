"""Tells the operator's address of each job that ends, in a message signed as Standard Webhooks describes."""

import asyncio
import base64
import binascii
import hmac
import json
import logging
import os
import threading
import time
from contextlib import suppress

import httpx

from app.server.jobs.record import JobRecord
from app.server.jobs.store import JobStore
from app.server.status import ServerStatus
from warmtalk.errors import InputError
from warmtalk.system.proxy import DIRECT_TO_LOOPBACK

log = logging.getLogger(__name__)

SECRET_VARIABLE = "WARMTALK_WEBHOOK_SECRET"
RETRY_SECONDS = (2, 10, 60, 300, 1800, 7200, 21600)  # after each attempt that fails
TIMEOUT_SECONDS = 10  # for the whole of an attempt
MAX_CONNECTIONS = 64  # each takes a file descriptor, of which the running job needs some
POLL_SECONDS = 0.2
NOTE_TOPIC = "webhook"


class Webhook:
    """Delivery is at least once: a job stays `webhook_due`, across restarts, until the receiver has answered.

    Each message has a task of its own, so that none waits for another's answer.
    """

    def __init__(self, url: str, status: ServerStatus) -> None:
        self._url, self._key, self._status = url, _signing_key(), status
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)

    def run(self, store: JobStore, closed: threading.Event) -> None:
        asyncio.run(self._deliver_all(store, closed))

    async def _deliver_all(self, store: JobStore, closed: threading.Event) -> None:
        deliveries: dict[str, asyncio.Task[None]] = {}  # by job
        async with httpx.AsyncClient(timeout=None, mounts=DIRECT_TO_LOOPBACK) as client, asyncio.TaskGroup() as tasks:
            while not closed.is_set():
                due = {job.id: job for job in store.all() if job.webhook_due}
                for job_id in deliveries.keys() - due.keys():  # delivered, or deleted
                    deliveries.pop(job_id).cancel()
                for job in due.values():
                    if job.id not in deliveries:
                        deliveries[job.id] = tasks.create_task(self._deliver(client, store, job))
                await asyncio.sleep(POLL_SECONDS)
            for delivery in deliveries.values():
                delivery.cancel()

    async def _deliver(self, client: httpx.AsyncClient, store: JobStore, job: JobRecord) -> None:
        attempts = len(RETRY_SECONDS) + 1
        for pause in (0, *RETRY_SECONDS):
            await asyncio.sleep(pause)
            if not (failure := await self._send(client, job)):
                self._status.clear_notes(NOTE_TOPIC)
                break
            self._status.add_note(f"The webhook {failure}. Each message is tried {attempts} times.", NOTE_TOPIC)
        else:
            log.warning(f"The webhook was never told that {job.id} has ended.")
            self._status.add_note("A message to the webhook was given up: the log names its job.", NOTE_TOPIC)
        await asyncio.to_thread(store.update, job.id, (job.status,), webhook_due=False)

    async def _send(self, client: httpx.AsyncClient, job: JobRecord) -> str | None:
        """What went wrong, as a clause without the address, which may hold a secret."""
        try:
            async with self._connections, asyncio.timeout(TIMEOUT_SECONDS):
                body, headers = self._signed_message(job)
                async with client.stream("POST", self._url, content=body, headers=headers) as response:
                    return None if response.is_success else f"answered {response.status_code}"
        except TimeoutError:
            return f"did not answer within {TIMEOUT_SECONDS:g} s"
        except Exception as error:  # httpx lets others than its own through, as for a port above 65535
            return f"did not answer ({type(error).__name__})"

    def _signed_message(self, job: JobRecord) -> tuple[str, dict[str, str]]:
        event_id, now = job.id.replace("video_", "evt_"), str(int(time.time()))
        event = {"id": event_id, "object": "event", "type": f"video.{job.status}"}
        body = json.dumps(event | {"created_at": int(job.finished_at or 0), "data": {"id": job.id}})
        signature = base64.b64encode(hmac.digest(self._key, f"{event_id}.{now}.{body}".encode(), "sha256")).decode()
        headers = {"webhook-id": event_id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}
        return body, headers | {"content-type": "application/json"}


def _signing_key() -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    with suppress(binascii.Error, ValueError):
        if len(key := base64.b64decode(secret.removeprefix("whsec_"), validate=True)) >= 24 and secret[:6] == "whsec_":
            return key
    raise InputError(f"server.webhook needs {SECRET_VARIABLE}: set it to whsec_$(openssl rand -base64 32).")
