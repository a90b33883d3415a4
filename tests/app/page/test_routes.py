"""The page's server side, with no browser: what it reads again, what it refuses, and older jobs' settings."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
from fastapi.testclient import TestClient

from app.page import preview
from app.page.form import build_page
from app.page.routes import page_router
from app.page.uploads import KEEP_SECONDS
from app.server.config import ServerConfig
from app.server.http.app import build_api
from app.server.service import Service
from tests.support.budget import tiny_budget
from tests.support.live import START
from tests.support.server import PICTURE, speech
from warmtalk import Limits, Profile
from warmtalk.config.settings import FORM_OPTIONS
from warmtalk.speech import Voice

SOURCE, AUDIO = "a" * 32, "b" * 32
FILES = {"source": {"key": SOURCE, "name": "face.png"}, "audio": {"key": AUDIO, "name": "speech.wav"}}


@pytest.fixture
def service(tmp_path):
    """Never started, so it has no worker."""
    service = Service(Profile(tiny=True, workspace=tmp_path, limits=Limits(upload_gb=0.001)), ServerConfig(), Voice())
    yield service
    service.queue.store.close()


@pytest.fixture
def client(service):
    app = build_api(service, None)
    app.include_router(page_router(service))
    with TestClient(app, base_url="http://localhost") as client:
        client.put(f"/page/uploads/{SOURCE}", content=PICTURE.read_bytes()).raise_for_status()
        client.put(f"/page/uploads/{AUDIO}", content=speech(3)).raise_for_status()
        yield client


def send(client, **form):
    return client.post("/page/form", json={"files": FILES, "text": None, "settings": {}} | form)


def test_a_size_that_the_worker_has_no_room_for_is_refused_by_the_page_the_api_and_live(service, client):
    service.status.budget = tiny_budget(service.profile, 0)
    assert not send(client, settings={"size": "48x48"}).json()["problems"]
    assert "48x48 fits" in send(client, settings={"size": "64x64"}).json()["problems"]["size"]
    files = {"input_reference": PICTURE.read_bytes(), "audio": speech(1)}
    answer = client.post("/v1/videos", files=files, data={"size": "64x64"})
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "size") and "48x48 fits" in answer.text
    service.status.set_ready("a worker")
    with client.websocket_connect("ws://localhost/v1/live") as socket:
        socket.send_json(START | {"settings": {"size": "64x64"}})
        error = socket.receive_json()
    assert error["code"] == "invalid_input" and "48x48 fits" in error["message"]
    assert not service.queue.store.all()


def test_a_check_of_a_dub_gives_its_shots_and_faces(client):
    answer = send(client, settings={"region": "face", "boxes": "0,0,20,20"}).json()
    (shot,) = answer["shots"]
    assert (answer["problems"], shot["end"], shot["skipped"], shot["face"][:2]) == ({}, 41 / 25, None, [0, 0])


def test_a_later_prompt_far_past_the_end_of_a_text_is_refused_before_it_is_spoken(client):
    form = {"files": {"source": FILES["source"]}, "text": "Good morning."}
    assert "past the end" in send(client, **form, settings={"prompt_at": "30 Waves."}).json()["problems"]["prompt_at"]
    near = send(client, **form, settings={"prompt_at": "1 Waves."}).json()
    assert not near["problems"] and "may be past the end" in near["notes"]["prompt_at"][0]


def test_the_second_voice_counts_only_in_a_dialogue(client, service):
    first, second = service.voice.listed
    form = {"files": {"source": FILES["source"]}, "settings": {"voice": second}, "second_voice": first}
    with mock.patch.object(service.submitter, "submit") as submit, mock.patch("app.page.routes.preview_request"):
        submit.return_value.id = "video_1"
        for text in ("Hello.", "(s1) Hello. (s2) Hi."):
            send(client, **form, text=text, submission="1" * 32).raise_for_status()
    assert [call.args[0].settings.voice for call in submit.call_args_list] == [second, f"{second},{first}"]


def test_a_file_that_is_no_script_is_refused_by_name(client):
    for content, cause in ((b"%PDF-1.7", "formatted document"), (b"word " * 300_000, "too large")):
        message = client.post("/page/script?name=talk.txt", content=content).json()["error"]["message"]
        assert message.startswith("talk.txt") and cause in message


def test_typing_reads_each_file_once(client):
    with (
        mock.patch.object(preview, "read_recording", wraps=preview.read_recording) as read_recording,
        mock.patch.object(preview, "read_source", wraps=preview.read_source) as read_source,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = list(pool.map(lambda seed: send(client, settings={"seed": str(seed)}).json(), range(8)))
    assert {answer["video"]["seconds"] for answer in answers} == {41 / 25}
    assert (read_recording.call_count, read_source.call_count) == (1, 1)


def test_a_key_is_no_path_and_sizes_are_limited(client, service):
    assert send(client, files={"source": {"key": "../../queue.sqlite", "name": "x"}}).status_code == 400
    assert client.put("/page/uploads/reserve", content=b"x").status_code == 400
    assert send(client, text="x" * 2**20).status_code == 413
    for content in (bytes(1_000_001), iter([bytes(600_000)] * 2)):  # with a declared length, and without
        assert "too large" in client.put(f"/page/uploads/{'c' * 32}", content=content).json()["error"]["message"]
    client.delete(f"/page/uploads/{AUDIO}")
    assert [path.name for path in (service.queue.folders.scratch / "page").iterdir()] == [SOURCE]
    assert send(client).json() == {"missing": ["audio"]}


def test_an_upload_removes_those_that_have_expired(client, service):
    folder = service.queue.folders.scratch / "page"
    os.utime(folder / SOURCE, (0, time.time() - KEEP_SECONDS - 1))
    client.put(f"/page/uploads/{'c' * 32}", content=b"x").raise_for_status()
    assert send(client).json() == {"missing": ["source"]}


def test_a_job_that_kept_only_resolved_settings_gives_a_form_with_automatic_ones(client, service):
    job_id = send(client, settings={"preset": "draft", "steps": "2"}, submission="1" * 32).json()["job"]
    service.queue.store.update(job_id, ("queued",), requested=None)
    values = client.get(f"/page/jobs/{job_id}/form").json()["values"]
    assert values == {"preset": "draft", "steps": "2", "speech": "audio", "text": None}


def test_a_new_setting_gets_a_field_and_gradio_has_no_event_on_the_server(service):
    with mock.patch.dict(FORM_OPTIONS, mood=replace(FORM_OPTIONS["seed"], name="mood", label="Mood")):
        config = build_page(service.profile, ["anna"]).get_config_file()
    labels = {each["props"].get("elem_id"): each["props"].get("label") for each in config["components"]}
    assert labels["field-mood"] == "Mood"
    assert not [event for event in config["dependencies"] if event["backend_fn"]]
