"""What the API takes and refuses, and the queue's rules. No worker is started, so jobs stay queued."""

import time

import pytest

from app.server.workers.messages import WorkerProgress
from tests.support.server import PICTURE, post, speech
from warmtalk import InputError, Settings
from warmtalk.client import generate_on_server
from warmtalk.config.settings import parse_settings


def leftovers(service):
    return [*service.queue.folders.scratch.iterdir(), *service.queue.folders.scratch.parent.glob("video_*")]


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"sede": 1}, 400, "'sede' is not a setting"),
        ({"seed": "many"}, 400, "seed must be a whole number"),
        ({"size": "33x32"}, 400, "multiples of 16"),
        ({"preset": "best"}, 400, "preset must be one of fast, draft"),
        ({"text": "Hello."}, 400, "audio or text, not both"),
        ({"files": {"audio": None}}, 400, "speech is missing"),
        ({"files": {"input_reference": None}}, 400, "picture is missing"),
        ({"files": {"audio": None}, "audio": "speech.wav"}, 400, "opens no path, and fetches no URL"),
        ({"input_reference[image_url]": "http://127.0.0.1/a.png"}, 400, "opens no path, and fetches no URL"),
        ({"files": {"audio": ("../notes é.txt", b"words")}}, 400, "notes é.txt is not"),
        ({"files": {"audio": ("big.wav", bytes(1_100_000))}}, 413, "big.wav is too large"),
        ({"files": {"image": ("face.png", bytes(2_000_000))}}, 400, "'image' is not a field for a file"),
        ({"prompt": "a" * 2_000_000}, 413, "text is too large"),
        ({"files": {"second_audio": ("b.wav", speech(1))}}, 400, "--two-speakers"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(http, service, request_, status, words):
    response = post(http, **request_)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert not leftovers(service)


@pytest.mark.parametrize(
    ("picture", "audio", "stem"),
    [("me.jpg", "a.wav", "me"), ("me.MP4", "a.wav", "me-dubbed"), ("me.jpg", "me.mp4", "me-talking")],
)
def test_no_download_is_named_as_an_input(http, picture, audio, stem):
    job = post(http, files={"input_reference": (picture, PICTURE.read_bytes()), "audio": (audio, speech(1))}).json()
    thumbnail = http.get(f"/v1/videos/{job['id']}/content", params={"variant": "thumbnail"})
    assert job["filename"] == f"{stem}.mp4" and f"{stem}-thumbnail.jpg" in thumbnail.headers["content-disposition"]


def test_a_body_that_is_not_a_whole_form_is_refused(http, service):
    form = {"content-type": "multipart/form-data; boundary=b"}
    cut = b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\nRIFF'
    for headers, body, words in [({}, b"{}", "Send multipart"), (form, cut, "cut short")]:
        assert words in http.post("/v1/videos", content=body, headers=headers).json()["error"]["message"]
    assert not leftovers(service)


def test_a_job_keeps_its_resolved_settings_and_hears_of_an_unwarmed_shape(http):
    job = post(http, windows=3, preset="expressive", seed=2**63 - 1, shift="", model="sora-2").json()
    assert (job["status"], job["windows"], job["seconds"], job["queue_position"]) == ("queued", 3, "1.64", 1)
    assert job["settings"].items() >= {"audio_guidance": 2, "shift": 5, "seed": 2**63 - 1, "size": "32x32"}.items()
    assert "not warmed" not in str(job["notes"])
    assert "48x32 was not warmed" in post(http, size="48x32").json()["notes"][-1]
    assert "window was not warmed" in post(http, window=21).json()["notes"][-1]
    assert http.get(f"/v1/videos/{job['id']}/content").status_code == 409
    assert http.get("/ready").status_code == 503


@pytest.mark.parametrize("listed", [False, True])
def test_a_job_that_starts_while_it_is_read_keeps_a_status_and_position_that_agree(http, service, monkeypatch, listed):
    job_id, forecast = post(http).json()["id"], service.forecast

    def start_and_forecast(jobs):
        service.queue.take(0)
        return forecast(jobs)

    monkeypatch.setattr(service, "forecast", start_and_forecast)
    job = http.get("/v1/videos").json()["data"][0] if listed else http.get(f"/v1/videos/{job_id}").json()
    assert (job["status"], job["queue_position"]) == ("queued", 1)
    assert service.queue.store.get(job_id).status == "in_progress"


@pytest.mark.filterwarnings("ignore:.*timeout.*")  # of which the test client has no need
def test_the_client_takes_strings_for_paths_and_says_what_the_server_is_doing(http, service, monkeypatch, tmp_path):
    def show(fraction, label):
        labels.append(label)
        if len(labels) == 2:
            service.status.set_ready("CPU")
        elif len(labels) == 3:
            raise KeyboardInterrupt

    labels = []
    monkeypatch.setattr("warmtalk.client._connect", lambda *_: http)
    service.status.set_starting(WorkerProgress(0, "Warming 32x32"))
    (audio := tmp_path / "speech.wav").write_bytes(speech(1))
    with pytest.raises(KeyboardInterrupt):
        generate_on_server("", str(PICTURE), str(audio), Settings(), str(tmp_path / "out.mp4"), on_progress=show)
    assert labels[1:] == ["Number 1 in the queue, while the server is warming 32x32", "Number 1 in the queue"]


def test_the_client_refuses_a_large_file_before_it_uploads(http, monkeypatch, tmp_path):
    monkeypatch.setattr("warmtalk.client._connect", lambda *_: http)
    http.event_hooks = {"request": [lambda request: request.method == "GET" or pytest.fail("uploaded")]}
    (audio := tmp_path / "long.wav").write_bytes(speech(100))
    with pytest.raises(InputError, match=r"long.wav is too large: .* the limit is 0.001 GB"):
        generate_on_server("", PICTURE, audio, Settings(), tmp_path / "out.mp4")


def test_a_bad_picture_is_refused_at_once_though_its_text_is_spoken_later(http):
    refused = post(http, files={"input_reference": ("cut.png", PICTURE.read_bytes()[:99]), "audio": None}, text="Hi.")
    assert "cut.png is damaged" in refused.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_field_from_a_unicode_file_is_read_as_it_was_typed(http, encoding):
    answer = post(http, files={"prompt": ("prompt.txt", "Un café, 你好".encode(encoding))})
    assert answer.json()["prompt"] == "Un café, 你好"


@pytest.mark.parametrize(("words", "encoding"), [("Un café", "cp1252"), ("Привет", "cp1251"), ("你好", "gbk")])
def test_a_field_in_a_legacy_encoding_is_refused_by_name(http, words, encoding):
    error = post(http, files={"audio": None, "text": ("words.txt", words.encode(encoding))}).json()["error"]
    assert error["param"] == "text" and "UTF-8" in error["message"]


def test_half_an_emoji_in_a_prompt_is_replaced():
    assert parse_settings({"prompt": "Hi \ud83d"}).prompt == "Hi ?"


def test_a_full_queue_refuses_until_a_job_is_cancelled(http, service):
    first, _, third, _ = (post(http).json()["id"] for _ in range(4))
    refused = post(http)
    assert refused.status_code == 429
    assert int(refused.headers["retry-after"]) >= 1
    assert http.delete(f"/v1/videos/{first}").json()["status"] == "cancelled"
    assert http.get(f"/v1/videos/{third}").json()["queue_position"] == 2
    assert post(http).status_code == 200
    assert http.delete(f"/v1/videos/{first}").json()["deleted"]
    assert http.get(f"/v1/videos/{first}").status_code == 404
    assert len(leftovers(service)) == 4


def test_only_finished_jobs_expire_and_only_at_their_age(http, service):
    old, recent, waiting = (post(http).json()["id"] for _ in range(3))
    for job_id in (old, recent):
        http.post(f"/v1/videos/{job_id}/cancel")
    service.queue.store.update(old, ("cancelled",), finished_at=time.time() - 86401)
    service.queue.store.update(waiting, ("queued",), created_at=0)
    service.delete_expired()
    assert [job["id"] for job in http.get("/v1/videos").json()["data"]] == [waiting, recent]
    assert {path.name for path in leftovers(service)} == {waiting, recent}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "http://localhost:3000", "sec-fetch-site": "same-site"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}, 403),
        ({"origin": "http://other.test:7860", "host": "other.test:7860"}, 403),  # a name pointed at 127.0.0.1
        ({"origin": "http://localhost:7860"}, 200),
        ({"origin": "http://localhost:9000", "sec-fetch-site": "same-origin"}, 200),  # these three: through proxies
        ({"origin": "http://studio.test:8080", "host": "studio.test"}, 200),
        ({"origin": "http://studio.test:8080", "x-forwarded-host": "studio.test:8080"}, 200),
    ],
)
def test_only_our_own_page_can_submit(http, headers, status):
    http.headers.update(headers)
    assert post(http).status_code == status


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_a_listing_goes_on_after_a_job_that_has_been_deleted(http, order):
    ids = [post(http).json()["id"] for _ in range(4)][:: 1 if order == "asc" else -1]
    http.post(f"/v1/videos/{ids[1]}/cancel")
    assert http.delete(f"/v1/videos/{ids[1]}").json()["deleted"]
    page = http.get("/v1/videos", params={"order": order, "after": ids[1], "limit": 1}).json()
    assert ([job["id"] for job in page["data"]], page["has_more"]) == ([ids[2]], True)

    unknown = http.get("/v1/videos", params={"after": "video_from_before_a_restart"})
    assert (unknown.status_code, unknown.json()["error"]["param"]) == (400, "after")
