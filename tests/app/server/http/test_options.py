"""Takes, voices, remixes, idempotency keys and other sites. No worker is started, so jobs stay queued."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from app.server.config import ServerConfig
from tests.app.server.http.test_requests import leftovers
from tests.support.server import PICTURE, post, speech
from tests.support.service import api_client, open_service
from warmtalk import InputError

CLIP = ("clip.mkv", PICTURE.with_name("clip.mkv").read_bytes())
NO_AUDIO = {"audio": None}


def listed(http):
    return http.get("/v1/videos", params={"order": "asc"}).json()["data"]


@pytest.mark.parametrize(
    ("request_", "param", "words"),
    [
        ({"voice": "en_US-john-medium"}, "voice", "no effect without a text"),
        ({"voice": "anna", "text": "Hi.", "files": NO_AUDIO}, "voice", "one of en_US-ljspeech-medium, en_US-john"),
        ({"text": "(s1) Hi. (s2) Hello.", "files": NO_AUDIO}, "text", "--two-speakers"),
        ({"text": "(s1) Hi. (s3) Hello.", "files": NO_AUDIO}, "text", "only (s1) and (s2)"),
        ({"split_channels": "true"}, "split_channels", "--two-speakers"),
        ({"boxes": "0,0,9,9"}, "boxes", "--two-speakers"),
        ({"takes": 5}, "takes", "at most 4"),
        ({"seed": "lucky"}, "seed", "or random"),
        ({"focus": "2,0"}, "focus", "from 0 to 1"),
        ({"output_size": "wide"}, "output_size", "output_size"),
        ({"keep_motion": 0.5}, "keep_motion", "still picture"),
        ({"prompt_at": ["0.1 A.", "soon B."]}, "prompt_at", "a time and a prompt"),
        ({"prompt_at": "9 Late."}, "prompt_at", "past the end"),
        ({"at": 1}, "at", "without a video"),
        ({"files": {"continue_from": ("a.png", PICTURE.read_bytes())}}, "continue_from", "a.png is a picture"),
        ({"files": {"continue_from": CLIP}, "at": 99}, "at", "past the end of clip.mkv"),
        ({"files": {"soundtrack": ("mix.mp3", b"words")}}, "soundtrack", "mix.mp3"),
        ({"soundtrack": "mix.mp3"}, "soundtrack", "opens no path"),
        ({"seed": [1, 2]}, "seed", "given twice"),
    ],
)
def test_a_bad_value_is_refused_at_its_field_and_leaves_nothing(http, service, request_, param, words):
    response = post(http, **request_)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]
    assert not leftovers(service)


def test_takes_are_jobs_with_the_next_seeds_and_are_queued_all_or_none(http, service):
    first = post(http, takes=3, seed="random", prompt_at=["0.1 A.", "0.2 B."]).json()
    jobs, seed = listed(http), first["settings"]["seed"]
    assert [job["id"] for job in jobs] == first["takes"] == jobs[2]["takes"]
    assert [(job["settings"]["seed"], job["settings"]["takes"]) for job in jobs] == [(seed + n, 1) for n in range(3)]
    assert jobs[2]["requested_settings"].items() >= {"seed": "random", "prompt_at": ["0.1 A.", "0.2 B."]}.items()
    assert post(http, takes=2).status_code == 429
    assert (len(leftovers(service)), http.get("/v1/status").json()["room"]) == (3, 1)


def test_the_status_lists_the_voices(http):
    assert http.get("/v1/status").json()["voices"] == ["en_US-ljspeech-medium", "en_US-john-medium"]


def test_the_thumbnail_is_framed_as_the_video(http):
    halves = np.zeros((128, 32, 3), np.uint8)
    halves[:64] = 255
    Image.fromarray(halves).save(picture := io.BytesIO(), "PNG")
    for focus, shade in ("0.5,0", 255), ("0.5,1", 0):
        files = {"input_reference": ("a.png", picture.getvalue())}
        job = post(http, files=files, focus=focus, size="32x32", output_size="128x64").json()
        thumbnail = Image.open(io.BytesIO(http.get(f"/v1/videos/{job['id']}/content?variant=thumbnail").content))
        assert (job["size"], thumbnail.size, np.unique(thumbnail).tolist()) == ("128x64", (32, 16), [shade])


def test_a_key_queues_once_even_at_once_with_a_full_queue_or_after_a_restart(tmp_path):
    def send(**fields):
        return post(http, **{"seed": "random", "takes": 2} | fields)

    with closing(open_service(tmp_path, queue=2)) as service, api_client(service) as http:  # so, one event loop
        http.headers["Idempotency-Key"] = "order 17"
        with ThreadPoolExecutor(4) as pool:
            (job_id,) = set(pool.map(lambda _: send().json()["id"], range(4)))
    with closing(open_service(tmp_path, queue=2)) as service:
        (http := api_client(service)).headers["Idempotency-Key"] = "order 17"
        assert send().json()["id"] == job_id
        for other in ({"prompt": "Another."}, {"windows": 2}, {"takes": 1}):
            assert (send(**other).status_code, len(leftovers(service))) == (409, 2)
        http.headers["Idempotency-Key"] = "order 18"
        assert send().status_code == 429


def test_a_remix_is_the_same_request_with_its_changes(http):
    job_id = post(http, seed=7, prompt="Before.", files={"soundtrack": ("mix.wav", speech(1))}).json()["id"]
    remix = f"/v1/videos/{job_id}/remix"
    job = http.post(remix, json={"prompt": "After."}).json()
    assert (job["prompt"], job["settings"]["seed"], job["files"]) == ("After.", 7, listed(http)[0]["files"])
    assert http.get(f"/v1/videos/{job['id']}/content?variant=soundtrack").content == speech(1)

    spoken = http.post(remix, json={"text": "Hello.", "voice": "en_US-john-medium"}).json()
    assert (spoken["text"], spoken["seconds_estimated"], "audio" in spoken["files"]) == ("Hello.", True, False)
    job = http.post(f"/v1/videos/{spoken['id']}/remix", files={"audio": ("long.wav", speech(3))}).json()
    assert (job["text"], job["settings"]["voice"], job["windows"]) == (None, None, 3)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"at": 0.4}', 409, "the job is queued"),
        (b'{"audio": "speech.wav"}', 400, "opens no path"),
        (b'{"text": 5}', 400, "text must be a string"),
        (b'{"seed": {}}', 400, "seed must be"),
        (b'{"\\ud83d": 1}', 400, "is not a setting"),
        (b"[]", 400, "a JSON object"),
        (b"[" * 100_000, 400, "a JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_remix_is_refused_with_its_cause(http, service, body, status, words):
    response = http.post(f"/v1/videos/{post(http).json()['id']}/remix", content=body)
    assert (response.status_code, len(leftovers(service))) == (status, 1)
    assert words in response.json()["error"]["message"]


def test_only_an_allowed_site_may_call_and_it_still_needs_the_token(tmp_path):
    def preflight(origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return http.options("/v1/videos", headers={"origin": origin} | asks)

    with closing(open_service(tmp_path, origins=("https://app.test",))) as service:
        http = api_client(service, "a-token")
        assert preflight("https://app.test").headers["access-control-allow-headers"] == "authorization"
        assert "access-control-allow-origin" not in preflight("https://other.test").headers
        http.headers.update({"origin": "https://app.test", "sec-fetch-site": "cross-site"})
        assert (post(http).status_code, post(http).headers["access-control-allow-origin"]) == (401, "https://app.test")
        http.headers["authorization"] = "Bearer a-token"
        assert post(http).status_code == 200
        http.headers["origin"] = "https://app.test.other.test"
        assert post(http).status_code == 403


@pytest.mark.parametrize("origin", ["*", "app.test", "https://app.test/", "null"])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(InputError, match="origins must be like"):
        ServerConfig(origins=(origin,))
