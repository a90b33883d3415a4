"""Finished work on a real server, through the client and the command: options, retakes, and jobs left and fetched."""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import openai
import pytest

from app.cli import main
from tests.app.server.test_resuming import kill_worker
from tests.app.server.test_webhook import SECRET
from tests.support.media_samples import voice, write_audio
from tests.support.server import PICTURE, Server, pixels, speech, speech_server
from warmtalk import GenerationError, InputError, QueueFullError, Settings
from warmtalk.client import Client
from warmtalk.media.read.earlier_video import read_provenance
from warmtalk.request.prompts import text_hash

QUICK = Settings(steps=1)
QUEUE = 3


@pytest.fixture(scope="module")
def voices():
    with speech_server() as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory, voices):
    with speech_server() as receiver:  # which answers any request, and lists it
        profile = {
            "speech": {"url": voices.url, "voice": "anna", "voices": ["ben"]},
            "server": {"queue": QUEUE, "webhook": f"{receiver.url}/ended"},
        }
        secret = ["env", f"WARMTALK_WEBHOOK_SECRET={SECRET}"]
        with Server(tmp_path_factory.mktemp("editing"), wrapper=secret, **profile) as server:
            server.webhook_calls = receiver.asked
            yield server.ready()


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    """In a folder with speech.wav, of three windows, and long.wav, of eight."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARMTALK_SERVER", server.url)
    Path("speech.wav").write_bytes(speech(3))
    Path("long.wav").write_bytes(speech(8))
    with Client(server.url) as client:
        yield client
        for job in client.list():
            client.delete(job["id"])


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        capsys.readouterr()
        found, shown = main.run(line.split()), capsys.readouterr()
        assert found == status, shown.err
        return shown

    return run


def sound_seconds(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return float(container.streams.audio[0].duration * container.streams.audio[0].time_base)


def provenance(mp4):
    Path("recorded.mp4").write_bytes(mp4)
    return read_provenance(Path("recorded.mp4"))


def test_the_client_loads_nothing_heavy():
    check = "import sys, warmtalk.client; sys.exit(bool({'torch', 'gradio', 'numpy', 'fastapi'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.soak
def test_a_video_is_that_of_a_local_run_and_a_dialogue_is_spoken_once(server, client, command, voices):
    text, flags = "(s1)Hello.(s2)Hi.", {"voice": "ben,anna", "prompt_at": [(0.5, "Later.")], "focus": "0.5,0.2"}
    job = client.submit(PICTURE, settings=replace(QUICK, size="64x32", **flags), text=text)
    video = server.video(job["id"])
    assert client.get(job["id"])["files"].keys() == {"source", "audio", "second_audio"}
    command(
        f"generate {PICTURE} --text {text} --voice ben,anna --prompt-at 0.5 Later. --focus 0.5,0.2 --size 64x32 "
        f"--steps 1 --profile {server.folder}/profile.yaml -o local.mp4"
    )
    assert provenance(video) == read_provenance(Path("local.mp4"))
    assert np.array_equal(pixels(video), pixels(Path("local.mp4").read_bytes()))

    voices.asked.clear()
    retake = client.remix(job["id"], at=1.16, prompt="Anew.")
    assert (retake["text"], retake["settings"]["prompt_at"]) == (text, [])
    assert provenance(server.video(retake["id"]))["inputs"]["text"] == provenance(video)["inputs"]["text"]
    assert not voices.asked


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_remix_keeps_the_video_up_to_its_time(server, client):
    job_id = client.submit(PICTURE, "speech.wav", QUICK)["id"]
    old = pixels(b"".join(client.stream(job_id)))
    retake = client.remix(job_id, at=1.16, seed="random")
    new = pixels(server.video(retake["id"]))
    assert (retake["windows"], len(new)) == (1, 41)
    server.until(lambda: server.webhook_calls.count("/ended") >= 2, "the webhook")
    assert np.array_equal(old[:29], new[:29]) and not np.array_equal(old[29], new[29])
    longer = client.remix(job_id, at=1.64, audio="long.wav")
    assert (longer["windows"], longer["seconds"]) == (5, "4.04")
    client.cancel(longer["id"])
    with pytest.raises(InputError, match="Nothing is left to make") as refusal:
        client.remix(job_id, at=1.64)
    assert refusal.value.field == "at"

    whole = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").videos.remix(job_id, prompt="Anew.")
    assert (whole.prompt, client.get(whole.id)["windows"]) == ("Anew.", 3)
    assert client.remix(retake["id"], at=0)["files"].keys() == {"source", "audio"}


def test_a_cancelled_job_keeps_its_windows_and_is_finished_by_a_remix(server, client, command):
    with server.paused() as reaches:
        job_id = client.submit(PICTURE, "long.wav", replace(QUICK, steps=4, seed="random", prompt_at=["0.5 Old."]))[
            "id"
        ]
        reaches(job_id, lambda job: job["windows_done"] >= 2)
        command(f"jobs cancel {job_id}")
    assert "before it was cancelled" in command(f"jobs get {job_id} -o start.mp4").err
    start, job = Path("start.mp4").read_bytes(), client.get(job_id)
    frames = 5 + 12 * job["windows_done"]
    assert (job["has_video"], len(pixels(start)), sound_seconds(start)) == (True, frames, frames / 25)
    with pytest.raises(GenerationError, match="cancelled"):
        list(client.stream(job_id))

    with pytest.raises(InputError, match="prompt_at cannot be emptied"):
        client.remix(job_id, prompt_at=[], audio="long.wav")
    rescue = client.remix(job_id, steps=1, prompt="New.")
    assert (rescue["settings"]["seed"], rescue["settings"]["prompt_at"]) == (job["settings"]["seed"], [])
    whole = server.video(rescue["id"])
    assert (rescue["windows"], len(pixels(whole)), sound_seconds(whole)) == (8 - job["windows_done"], 101, 4.04)
    assert np.array_equal(pixels(whole)[:frames], pixels(start))
    kept = sorted(path.name for path in (server.jobs / job_id).iterdir())
    assert kept == ["audio", "job.json", f"prompt-{text_hash('0.5 Old.')}", "source", "thumbnail.jpg", "video.mp4"]


def test_a_detached_job_is_listed_fetched_and_deleted(server, client, command):
    job = f"generate {PICTURE} speech.wav --steps 1 --takes 2 --server {server.url}"
    first, second = command(f"{job} --detach").out.split()
    assert [line.split()[0] for line in command("jobs list").out.splitlines()] == [second, first]
    assert json.loads(command(f"jobs get {second}").out)["settings"]["seed"] == 43
    command(f"jobs get {second} -o later.mp4")
    assert "Queued video_" in command(f"{job} -o now.mp4").err
    assert Path("later.mp4").read_bytes() == Path("now-2.mp4").read_bytes() != Path("now-1.mp4").read_bytes()
    command(f"jobs delete {first} {second}")
    assert "no such video" in command(f"jobs get {first}", status=2).err
    assert "no effect with --detach" in command(f"{job} --detach -o now.mp4", status=2).err


def test_a_batch_is_queued_as_far_as_there_is_room_and_never_twice(server, client, command):
    Path("jobs.csv").write_text("name,audio,seed\n" + "".join(f"{name},speech.wav,random\n" for name in "abcd"))
    batch = f"generate {PICTURE} --job jobs.csv -o out --steps 1 --server {server.url}"
    with server.paused():
        shown = command(f"{batch} --detach")
        queued = shown.out.split()
        assert len(queued) == QUEUE and "1 found no room" in shown.err
        assert command(f"{batch} --detach").out.split() == queued
        with pytest.raises(QueueFullError):
            client.submit(PICTURE, "speech.wav")
        client.cancel(queued[1])
    command(batch)
    assert sorted(job["status"] for job in client.list()) == ["cancelled", *["completed"] * 4]
    assert Path("out/a.mp4").read_bytes() == server.video(queued[0])

    client.delete(queued[0])
    Path("out/c.mp4").unlink()
    assert "3 of 4 videos are in out already" in command(batch).err
    assert (len(list(Path("out").iterdir())), len(list(client.list()))) == (4, 4)

    Path("mine.mp4").write_text("mine")
    assert "--overwrite" in command(f"jobs get {queued[2]} -o mine.mp4 --server {server.url}", status=2).err
    with pytest.raises(InputError, match="overwrite=True"):
        client.download(queued[2], "mine.mp4")
    assert Path("mine.mp4").read_text() == "mine"
    command(f"jobs get {queued[2]} -o mine.mp4 --overwrite --server {server.url}")
    assert Path("mine.mp4").read_bytes() == Path("out/c.mp4").read_bytes()

    (stored,) = server.folder.rglob(f"{queued[2]}/video.mp4")
    stored.write_bytes(stored.read_bytes()[:-500])
    for name in "cd":
        Path(f"out/{name}.mp4").unlink()
    assert "jobs.csv, row 4 is queued again. The job's video.mp4 has been damaged" in command(batch).err
    assert "4 of 4 videos are in out already" in command(batch).err


@pytest.mark.soak
def test_a_job_with_the_new_options_is_the_same_video_after_a_kill(server, client):
    write_audio("stereo.wav", [voice(3), voice(3, pitch=300)])
    earlier = client.submit(
        PICTURE, "stereo.wav", Settings(steps=1, size="64x32", output_size="96x54", split_channels=True)
    )
    client.download(client.wait(earlier["id"])["id"], "earlier.mp4")
    options = {"prompt_at": [(1.5, "Later.")], "at": 1, "keep_motion": 0.5, "focus": "0.4,0.2", "split_channels": True}
    request = PICTURE.with_name("clip.mkv"), "stereo.wav", Settings(steps=4, seed="random", takes=2, **options)
    with server.paused() as reaches:
        job_id, other = client.submit(*request, soundtrack="long.wav", continue_from="earlier.mp4")["takes"]
        client.cancel(other)
        reaches(job_id, lambda job: job["windows_done"])
        kill_worker(server, job_id)
    assert_as_if_undisturbed(server, client, job_id)


@pytest.mark.soak
def test_a_dialogue_and_a_cancelled_jobs_windows_outlive_the_server(server, client):
    with server.ready().paused() as reaches:
        cancelled = client.submit(PICTURE, "long.wav")["id"]
        reaches(cancelled, lambda job: job["windows_done"] >= 2)
        windows = client.cancel(cancelled)["windows_done"]
        settings = Settings(seed="random", voice="ben", size="64x32", boxes="0,0,9,30;20,0,30,30")
        job_id = client.submit(PICTURE, settings=settings, text="(s1) Hello. (s2) Hi. (s1) Bye.")["id"]
        reaches(job_id, lambda job: job["windows_done"])
        worker = server.worker()
        server.stop(signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)
    server.start()
    assert_as_if_undisturbed(server, client, job_id)
    point = json.loads((server.jobs / cancelled / "job.json").read_text())["resume_points"][-1]
    os.truncate(server.jobs / cancelled / "stream.mp4", point[1] - 1)
    client.download(cancelled, "start.mp4")
    assert f"Only {windows - 1} of its windows" in client.get(cancelled)["notes"][-1]
    assert len(pixels(Path("start.mp4").read_bytes())) == 5 + 12 * (windows - 1)


def assert_as_if_undisturbed(server, client, job_id):
    job = client.wait(job_id)
    assert "Resumed at window" in str(job["notes"])
    resumed, again = server.video(job_id), server.video(client.remix(job_id, seed=job["settings"]["seed"])["id"])
    assert packets(resumed) == packets(again)
    assert provenance(resumed)["settings"] == provenance(again)["settings"]


def packets(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return [(packet.pts, bytes(packet)) for packet in container.demux()]


def test_the_server_speaks_a_commands_texts_and_a_batch_knows_their_videos(server, client, capsys):
    Path("texts.csv").write_text("name,text,voice\na,Hello.,ben\nb,Hello.,en_US-john-medium\n")
    batch = f"generate {PICTURE} --job texts.csv -o out --steps 1 --server {server.url}".split()
    assert main.run(batch) == 1 and "row 3: voice must be one of anna, ben" in capsys.readouterr().err
    (job,) = client.list()
    assert (job["text"], job["settings"]["voice"], job["status"]) == ("Hello.", "ben", "completed")

    client.delete(job["id"])
    assert main.run(batch) == 1 and "1 of 2 videos are in out already" in capsys.readouterr().err
    assert not list(client.list())

    Path("mine.yaml").write_text("speech: {voice: en_US-john-medium}")
    assert main.run([*batch, "--profile", "mine.yaml"]) == 2 and "its voices are anna, ben" in capsys.readouterr().err


@pytest.mark.soak
def test_a_timed_script_with_music_and_subtitles_outlasts_a_crash_and_a_remix(server, client, command, voices):
    Path("es.srt").write_text("1\n00:00:00,200 --> 00:00:00,500\nHola.\n\n2\n00:00:03,000 --> 00:00:09,000\nAdiós.\n")
    write_audio("music.wav", voice(0.5, pitch=900))
    shown = command(
        f"generate {PICTURE} --script es.srt --music music.wav --subtitles --steps 1 -o a.mp4 --server {server.url}"
    )
    srt = Path("a.srt").read_bytes()
    assert srt.endswith("2\n00:00:03,000 --> 00:00:09,000\nAdiós.\n\n".encode()) and "a.mp4 and a.srt" in shown.err

    job_id = client.submit(PICTURE, None, replace(QUICK, subtitles=True), script="es.srt", music="music.wav")["id"]
    server.reaches(job_id, lambda job: job["windows_done"] >= 2)
    kill_worker(server, job_id)
    assert server.video(job_id) == Path("a.mp4").read_bytes()
    assert all(part in str(client.get(job_id)["notes"]) for part in ("overran their time: cue 1", "Resumed"))
    assert server.http.get(f"/v1/videos/{job_id}/content?variant=subtitles").content == srt

    voices.asked.clear()
    client.wait(retake_id := client.remix(job_id, at=8, seed=7)["id"])
    Path("b.srt").write_text("Someone else's.")
    with pytest.raises(InputError, match=r"b\.srt exists"):
        client.download(retake_id, "b.mp4")
    client.download(retake_id, "b.mp4", overwrite=True)
    assert Path("b.srt").read_bytes() == srt and not voices.asked
    recorded_id = client.remix(job_id, audio="speech.wav")["id"]
    assert server.http.get(f"/v1/videos/{recorded_id}/content?variant=subtitles").status_code == 404
