"""The webhook, against a receiver on loopback. OpenAI's client checks the signatures."""

import base64
import threading
import time
from contextlib import closing, contextmanager, suppress

import openai
import pytest

from app.server import webhook
from tests.support.loopback import QuietHandler, local_server
from tests.support.server import post, until
from tests.support.service import api_client, open_service
from warmtalk import InputError

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"


@pytest.fixture
def receiver(monkeypatch):
    """It answers with its `statuses` in turn, and then with 204. For "trickle", its headers never end."""

    class Receiver(QuietHandler):
        def do_POST(self):
            self.messages.append((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            status = self.statuses.pop(0) if self.statuses else 204
            self.send_response(200 if status == "trickle" else status)
            with suppress(ConnectionError):
                while status == "trickle":
                    self.send_header("Padding", "more")
                    self.flush_headers()
                    time.sleep(0.05)
                self.end_headers()

    Receiver.messages, Receiver.statuses = [], []
    monkeypatch.setenv(webhook.SECRET_VARIABLE, SECRET)
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(webhook, "POLL_SECONDS", 0.01)
    with local_server(Receiver) as Receiver.url:
        yield Receiver


@contextmanager
def delivering(service):
    sender, closed = webhook.Webhook(service.serving.webhook, service.status), threading.Event()
    (thread := threading.Thread(target=sender.run, args=[service.queue.store, closed])).start()
    try:
        yield
        until(lambda: not any(job.webhook_due for job in service.queue.store.all()), "the deliveries")
    finally:
        closed.set()
        thread.join()


def cancelled_job(service):
    http = api_client(service)
    return http.post(f"/v1/videos/{post(http).json()['id']}/cancel").json()["id"]


def test_a_message_is_signed_retried_and_outlives_a_restart(tmp_path, receiver):
    receiver.statuses += [500, 302]
    with closing(open_service(tmp_path, webhook=receiver.url)) as service:
        job_id = cancelled_job(service)
    for _ in range(2):
        with closing(open_service(tmp_path, webhook=receiver.url)) as service, delivering(service):
            pass
    assert len(receiver.messages) == 3

    webhooks = openai.OpenAI(api_key="unused", base_url=receiver.url, webhook_secret=SECRET).webhooks
    (event,) = {(each.id, each.type, each.data.id) for each in (webhooks.unwrap(*sent) for sent in receiver.messages)}
    assert event[1:] == ("video.cancelled", job_id)
    body, headers = receiver.messages[0]
    with pytest.raises(openai.InvalidWebhookSignatureError):
        webhooks.unwrap(body.replace(b"cancelled", b"completed"), headers)


def test_a_message_that_is_given_up_is_announced_without_the_address(tmp_path, receiver):
    receiver.statuses += [503] * 9
    with closing(open_service(tmp_path, webhook=f"{receiver.url}/private")) as service:
        with delivering(service):
            cancelled_job(service)
        notes = " ".join(service.status.as_json()["notes"])
    assert len(receiver.messages) == 3
    assert "answered 503" in notes and "given up" in notes and "private" not in notes


def test_a_slow_answer_holds_up_no_other_message(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1000)
    receiver.statuses += ["trickle"]
    with closing(open_service(tmp_path, webhook=receiver.url)) as service, delivering(service):
        store, slow = service.queue.store, cancelled_job(service)
        until(lambda: receiver.messages, "the first message")
        quick = cancelled_job(service)
        until(lambda: not store.get(quick).webhook_due, "the second message")
        assert store.get(slow).webhook_due
        service.queue.delete(store.get(slow))


def test_the_time_limit_is_a_total_and_the_note_goes_once_the_receiver_is_back(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (1000,))
    receiver.statuses += ["trickle"]
    with closing(open_service(tmp_path, webhook=receiver.url)) as service, delivering(service):
        failing = cancelled_job(service)
        (note,) = until(lambda: service.status.as_json()["notes"], "the note")
        assert note.startswith("The webhook did not answer within 1 s.")
        monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1000)
        cancelled_job(service)
        until(lambda: not service.status.as_json()["notes"], "the note to go")
        service.queue.delete(service.queue.store.get(failing))


@pytest.mark.parametrize("secret", ["", "whsec_c2hvcnQ=", "whsec_é", SECRET.removeprefix("whsec_")])
def test_a_webhook_needs_a_sound_secret(tmp_path, receiver, monkeypatch, secret):
    monkeypatch.setenv(webhook.SECRET_VARIABLE, secret)
    with pytest.raises(InputError, match=webhook.SECRET_VARIABLE):
        open_service(tmp_path, webhook=receiver.url)
