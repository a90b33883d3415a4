"""A real server with a token: its clients, its stream, and its guard."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest

from tests.support.server import PATIENCE, PICTURE, ROOT, Server, pixels, speech, speech_server

TOKEN = "a-token-for-tests"


@pytest.fixture(scope="module")
def neighbour():
    with speech_server() as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory, neighbour):
    with Server(tmp_path_factory.mktemp("serving"), token=TOKEN, speech={"url": f"{neighbour.url}/v1"}) as server:
        yield server.ready()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_creates_retrieves_lists_downloads_and_deletes(server):
    videos = openai.OpenAI(base_url=f"{server.url}/v1", api_key=TOKEN).videos
    first = videos.create(prompt="Hi.", input_reference=PICTURE, model="sora-2", extra_body={"text": "Hi.", "steps": 1})
    second = server.submit()
    server.ended(first.id)
    job = videos.retrieve(first.id)
    assert (job.status, job.progress, job.prompt, job.size) == ("completed", 100, "Hi.", "32x32")
    assert [each.id for each in videos.list(limit=1)][:2] == [second, first.id]
    assert pixels(videos.download_content(first.id).read()).shape == (29, 32, 32, 3)
    assert videos.download_content(first.id, variant="thumbnail").read().startswith(b"\xff\xd8")
    kept = sorted(path.name.partition("-")[0] for path in (server.jobs / first.id).iterdir())
    assert kept == ["audio", "job.json", "prompt", "source", "thumbnail.jpg", "video.mp4"]
    assert videos.delete(first.id).deleted
    assert not (server.jobs / first.id).exists()
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(first.id)


def test_generate_sh_writes_through_the_server(server, tmp_path):
    (tmp_path / "my speech.wav").write_bytes(speech(1))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"WARMTALK_SERVER": server.url, "WARMTALK_TOKEN": TOKEN, "PATH": path}
    command = [ROOT / "generate.sh", PICTURE, "my speech.wav", "A man sings.", "my clip", "--steps", "1"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=PATIENCE)
    job = server.http.get("/v1/videos").json()["data"][0]
    assert job["prompt"] == "A man sings."
    assert (tmp_path / "my clip.mp4").read_bytes() == server.video(job["id"])

    refused = subprocess.run(command, cwd=tmp_path, env=env | {"WARMTALK_TOKEN": "no"}, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "token is missing or wrong" in refused.stderr

    command[2] = "/dev/stdin"
    piped = subprocess.run(command, cwd=tmp_path, env=env, input=speech(1), capture_output=True)
    sentence = b"stdin is a pipe or a device, not a file."
    assert (piped.returncode, piped.stderr.strip()) == (2, sentence)


def test_ctrl_c_in_the_client_cancels_its_job_and_the_next_one_runs(server, tmp_path, monkeypatch):
    from warmtalk import Settings
    from warmtalk.client import generate_on_server

    def interrupt(fraction, label):
        if label.startswith("Window"):
            raise KeyboardInterrupt

    monkeypatch.setenv("WARMTALK_TOKEN", TOKEN)
    (audio := tmp_path / "long.wav").write_bytes(speech(200))
    with pytest.raises(KeyboardInterrupt):  # left to run, one window would take hundreds of forwards
        settings = Settings(steps=100, audio_guidance=2, text_guidance=2, window=241)
        generate_on_server(server.url, PICTURE, audio, settings, tmp_path / "out.mp4", on_progress=interrupt)
    job, worker = server.http.get("/v1/videos").json()["data"][0], server.worker()
    assert server.ended(job["id"])["status"] == "cancelled"
    assert len(pixels(server.video(server.submit()))) == 17
    assert (server.job(job["id"])["windows_done"], server.worker()) == (0, worker)
    assert list(tmp_path.iterdir()) == [audio]


def test_the_stream_starts_before_the_job_ends_and_has_the_same_frames(server):
    with ExitStack() as stack:
        with server.paused() as reaches:
            job_id = server.submit(windows=8, steps=4)
            chunks = stack.enter_context(server.http.stream("GET", f"/v1/videos/{job_id}/stream")).iter_bytes()
            reaches(job_id, lambda job: job["windows_done"])
            first = next(chunks)
            assert server.job(job_id)["status"] == "in_progress"
        streamed = first + b"".join(chunks)
    whole = server.video(job_id)
    assert len(pixels(whole)) == 101
    assert np.array_equal(pixels(streamed), pixels(whole))
    assert server.http.get(f"/v1/videos/{job_id}/stream").content == whole
    assert server.http.get(f"/v1/videos/{job_id}/content", headers={"Range": "bytes=4-7"}).content == b"ftyp"


def test_dubbing_and_two_speakers(server):
    clip = ("clip.mkv", PICTURE.with_name("clip.mkv").read_bytes())
    dubbed = server.submit(windows=2, files={"input_reference": clip})
    two = {"input_reference": ("a", PICTURE.with_name("pair.png").read_bytes()), "second_audio": ("b", speech(1))}
    pair = server.submit(files=two, speaking="in-turn", size="64x32")
    assert [len(pixels(server.video(job_id))) for job_id in (dubbed, pair)] == [29, 34]


def test_a_job_is_counted_and_logged_and_hears_the_workers_warnings(server):
    for earlier in server.http.get("/v1/videos").json()["data"]:
        server.logged(earlier["id"])
    completed = server.metric('warmtalk_jobs_total{status="completed"}')
    job = server.ended(server.submit(prompt="word " * 3000))
    server.logged(job["id"])
    assert f"{job['id']} completed" in server.log
    assert server.log.count(job["id"]) == 1
    assert "512" in str(job["notes"])
    assert server.metric('warmtalk_jobs_total{status="completed"}') == completed + 1
    assert server.metric('warmtalk_stage_seconds_sum{stage="denoise"}') > 0
    assert (server.metric("warmtalk_jobs_queued"), server.metric("warmtalk_ready")) == (0, 1)


def test_a_download_that_meets_a_deletion_is_whole_or_not_found(server):
    def download(url):
        """Until it is gone."""
        bodies = set()
        while (response := server.http.get(url)).status_code == 200:
            bodies.add(response.content)
        return response.status_code, bodies

    with ThreadPoolExecutor(6) as clients:
        for job_id in [server.submit() for _ in range(6)]:
            video = server.video(job_id)
            downloads = clients.map(download, [f"/v1/videos/{job_id}/{route}" for route in ("content", "stream")] * 3)
            server.http.delete(f"/v1/videos/{job_id}").raise_for_status()
            assert all(status == 404 and bodies <= {video} for status, bodies in downloads)

    server.video(job_id := server.submit())
    (server.jobs / job_id / "video.mp4").unlink()  # what a deletion does first
    assert server.http.get(f"/v1/videos/{job_id}/content").status_code == 404


def test_without_ray_nothing_of_it_is_imported(server):
    for pid in (server.process.pid, server.worker()):
        libraries = Path(f"/proc/{pid}/maps").read_text()
        assert "/numpy/" in libraries and "/ray/" not in libraries


def test_every_route_but_two_needs_the_token(server):
    import gradio

    from app.server.http.api import router

    ours = {route.path for route in router.routes}
    gradios = set(gradio.routes.App.create_app(gradio.Blocks(analytics_enabled=False)).openapi()["paths"])
    assert len(ours) >= 9
    assert len(gradios) > 40
    job_id = server.submit()
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        with httpx.Client(base_url=server.url, headers=headers, timeout=PATIENCE) as stranger:
            for route in ours | gradios - {"/login", "/logout"}:  # these only set and clear the cookie
                for method in ("GET", "POST", "DELETE"):
                    status = stranger.request(method, re.sub("{.*?}", job_id, route)).status_code
                    assert (status == 401) == (route not in ("/health", "/ready")), (method, route)
    assert server.ended(job_id)["status"] == "completed"


def test_gradio_reads_no_file_and_fetches_nothing(server, neighbour):
    server.ended(job_id := server.submit())
    neighbour.asked.clear()
    for path in (f"file={neighbour.url}", f"file={server.jobs / job_id / 'source'}", f"proxy={neighbour.url}"):
        assert server.http.get(f"/gradio_api/{path}").status_code == 404
    for path in ("upload", "queue/join"):
        assert server.http.post(f"/gradio_api/{path}").status_code == 404
    assert not neighbour.asked
    assert server.http.get("/config").json()["analytics_enabled"] is False
