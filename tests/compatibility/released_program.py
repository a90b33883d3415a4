"""A user's program, written against the released docs: their Python names, flags, variables and routes.

It must pass on every later release. So add to it, and adapt it only by an upgrade step that CHANGELOG.md gives.

    python released_program.py CHECKOUT     in an empty folder, with `warmtalk` on the PATH

What needs a GPU or a Ray cluster is only checked to be accepted.
"""

import io
import json
import logging
import math
import os
import re
import struct
import subprocess
import sys
import threading
import time
import wave
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import av
import httpx
import torch
from openai import OpenAI
from PIL import Image

import warmtalk
from warmtalk.client import generate_on_server
from warmtalk.kernels import hopper
from warmtalk.speech import Voice, speak

SETTINGS = {
    "preset": "draft",
    "size": "48x32",
    "seed": 7,
    "crf": 20,
    "steps": 1,
    "shift": 3.0,
    "schedule": "upstream",
    "text_guidance": 2.0,
    "audio_guidance": 1.5,
    "negative_prompt": "blur",
    "apg": True,
    "apg_momentum": -0.5,
    "apg_norm_threshold": 10.0,
    "window": 13,
    "first_window": 9,
    "motion_frames": 5,
    "color_correction": 0.5,
    "speaking": "together",
    "boxes": "0,0,48,64;48,0,96,64",
}
PROFILE = {
    "workspace": "workspace",
    "weights": None,
    "tiny": True,
    "stand_in": False,
    "lora_scale": 1,
    "loras": [],
    "two_speakers": True,
    "backend": "auto",
    "attention": "auto",
    "compile": True,
    "cuda_graphs": False,
    "gpus": 1,
    "gpu_memory_gb": 78,
    "sizes": ["32x32"],
    "window": 13,
    "motion_frames": 5,
    "first_window": 13,
}
LIMITS = {"audio_minutes": 5, "megapixels": 10, "upload_gb": 0.001}
SERVER = {"queue": 8, "keep_days": 1, "hosts": ["talk.test"], "ray": None, "replicas": None}
MODEL_FLAGS = (
    "--profile p.yaml --workspace w --weights w --backend fp8 --attention hopper --gpus 2 --lora-scale 0 "
    "--lora a.pt:0.5 --lora b.pt --two-speakers --tiny --stand-in"
)
JOB_KEYS = (
    "id prompt size seconds status progress created_at completed_at expires_at error settings files notes windows "
    "windows_done queue_position seconds_left run_seconds stage_seconds"
)
METRICS = (
    "ready workers jobs_queued jobs_in_progress jobs_total video_seconds_total wait_seconds run_seconds stage_seconds "
    "gpu_memory_bytes worker_restarts_total"
)
FRAMES = 15  # in speech.wav


def tone():
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(b"".join(struct.pack("<h", int(8000 * math.sin(i / 9))) for i in range(640 * FRAMES)))
    return data.getvalue()


def count_frames(video):
    with av.open(io.BytesIO(video) if isinstance(video, bytes) else video) as container:
        return sum(1 for _ in container.decode(video=0))


def run(arguments, *more, status=0, **variables):
    """Standard output, or standard error if the command is expected to fail."""
    command = ["warmtalk", *arguments.split(), *more]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert ended.returncode == status, (command, ended.returncode, ended.stdout, ended.stderr)
    return ended.stderr if status == 2 else ended.stdout


def wait_for(condition):
    deadline = time.monotonic() + 400
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


@contextmanager
def raises(kind):
    try:
        yield
    except kind as error:
        assert isinstance(error, warmtalk.WarmtalkError)
    else:
        raise AssertionError(f"no {kind.__name__}")


class SpeechServer(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sent = self.path, self.headers["Authorization"], request["model"], request["voice"]
        self.send_response(200 if sent == ("/v1/audio/speech", "Bearer key", "tts-1", "alloy") else 400)
        self.end_headers()
        self.wfile.write(tone())


@contextmanager
def serving():
    variables = {"WARMTALK_PROFILE": "profile.yaml", "WARMTALK_HOST": "127.0.0.1", "WARMTALK_PORT": "0"}
    log = Path("server.log")
    with log.open("w") as file:
        process = subprocess.Popen(["warmtalk", "serve"], env=os.environ | variables, stdout=file, stderr=file)

    def url_if_ready():
        assert process.poll() is None, "the server ended"
        url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())
        with suppress(httpx.ConnectError):  # a server that is ending, which the next call reports
            return url and httpx.get(f"{url[0]}/ready", timeout=400).is_success and url[0]

    try:
        yield wait_for(url_if_ready)
    finally:
        process.terminate()
        process.wait()
        print(log.read_text())


def use_the_restore():
    for extra, expected in (("--check", "needed"), ("", "done"), ("--check", "ok")):
        printed = run(f"restore --profile profile.yaml --only weights --json {extra}", status=int(expected == "needed"))
        (step,) = json.loads(printed)["steps"]
        assert (step["name"], step["status"]) == ("weights", expected) and step["detail"]
    steps = json.loads(run("doctor --json", WARMTALK_TINY="1"))["steps"]
    assert [step["name"] for step in steps] == ["host", "stack", "weights", "calibrate", "prepare", "engines", "prove"]
    assert "gone.wav" in run("restore --tiny --calibrate-with face.png gone.wav", status=2)


def use_the_flags_and_variables():
    assert run("--version").startswith("warmtalk ")
    cluster = "--host 127.0.0.1 --port 1 --ray auto --replicas 2"
    for command in (  # an unknown flag is refused before --help is looked at
        "generate",
        "restore",
        "doctor",
        "bench --size 48x32 --windows 1 --no-baselines --shares --json",
        f"up {cluster} --calibrate-with face.png speech.wav",
    ):
        run(f"{command} {MODEL_FLAGS} --help")
    assert "WARMTALK_RAY" in run(f"serve {cluster} {MODEL_FLAGS} --help", COLUMNS="200")
    run("serve --no-such-flag --help", status=2)

    assert "Ray" in run("serve --tiny --port 0", status=2, WARMTALK_REPLICAS="2")
    for variables, cause in [
        ({"WORKSPACE": "elsewhere"}, "elsewhere"),
        ({"WEIGHTS": "elsewhere"}, "elsewhere"),
        ({"TINY": "1", "STAND_IN": "1"}, "stand_in"),
        ({"BACKEND": "tensorrt", "GPUS": "2"}, "gpus"),
        ({"ATTENTION": "quick"}, "quick"),
        ({"LORA_SCALE": "9"}, "lora_scale"),
        ({"LORAS": "style.pt:9"}, "style.pt"),
        ({"TWO_SPEAKERS": "maybe"}, "two-speakers"),
    ]:
        named = {f"WARMTALK_{name}": value for name, value in variables.items()}
        assert cause in run("generate face.png speech.wav -o never.mp4", status=2, **named)


def use_the_library(voice):
    warnings = []
    handler = logging.Handler()
    handler.emit = warnings.append
    logging.getLogger("warmtalk").addHandler(handler)

    profile = warmtalk.Profile(**PROFILE, limits=warmtalk.Limits(**LIMITS))
    assert replace(profile, gpus=4, weights="weights", loras=("style.safetensors:0.7",)).gpus == 4
    settings = warmtalk.Settings(prompt="Two people talk.", **SETTINGS)
    assert asdict(settings).items() >= SETTINGS.items()
    for size in ("16:9", "9:16", "1:1", "720p-16:9", "720p-9:16", "720p-1:1", "480p", "720p"):
        warmtalk.Settings(size=size, preset="expressive", schedule="trimmed")

    inputs = warmtalk.read_inputs(
        source="face.png", audio="speech.wav", settings=settings, profile=profile, second_audio="speech.wav"
    )
    assert isinstance(inputs, warmtalk.Inputs)
    assert (inputs.frames, inputs.settings.size, list(inputs.notes)) == (FRAMES, "48x32", [])

    pipeline = warmtalk.load(profile=profile)
    assert isinstance(pipeline, warmtalk.Pipeline) and any("stand-in" in each.getMessage() for each in warnings)
    progress = []
    seconds = warmtalk.generate(pipeline=pipeline, inputs=inputs, output="library.mp4", on_progress=progress.append)
    assert count_frames("library.mp4") == FRAMES and [each["denoise"] > 0 for each in seconds] == [True, True]
    assert (progress[-1].window, progress[-1].windows, progress[-1].fraction) == (1, 2, 1)

    job = warmtalk.read_job(file="text.json", settings=warmtalk.Settings(steps=1), profile=profile)
    assert isinstance(job, warmtalk.Job) and job.text == "Good morning."
    speak(job.text, Path("spoken.wav"), voice)
    windows = pipeline.windows(replace(job, audio=Path("spoken.wav")).read(profile))
    shapes = [(window.frames.dtype.name, *window.frames.shape) for window in windows]
    assert shapes == [("uint8", 13, 32, 32, 3), ("uint8", 2, 32, 32, 3)]

    with raises(warmtalk.InputError):
        warmtalk.Settings(steps=0)
    with raises(warmtalk.WeightsError):
        warmtalk.load(warmtalk.Profile(weights="jobs"))
    with raises(warmtalk.UnavailableError):
        speak("Good morning.", Path("never.wav"), replace(Voice(), voice="absent.onnx"))
    assert issubclass(warmtalk.GenerationError, warmtalk.WarmtalkError)


def use_the_attention_kernel():
    with raises(warmtalk.UnavailableError):
        hopper.check("cuda")  # the GPU is hidden from this program
    assert all(map(callable, (hopper.attend, hopper.pack, hopper.attend_packed)))
    q, k, v = torch.randn(100, 3, 2, 128, dtype=torch.bfloat16).unbind(1)
    rope = torch.tensor([1.0, 0.0]).repeat(100, 64, 1)
    norm_rope = hopper.NormRope(q_weight=torch.ones(256), k_weight=torch.ones(256), rope=rope)
    assert hopper.simulate(q, k, v).shape == hopper.simulate(q, k, v, norm_rope).shape == q.shape


def use_the_command(url, http):
    flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in SETTINGS.items()]
    run(f"generate face.png speech.wav Hello --second-audio speech.wav --output flags.mp4 --server {url}", *flags)
    (job,) = http.get("/v1/videos", params={"limit": 1}).json()["data"]
    assert job["settings"].items() >= SETTINGS.items() and job["prompt"] == "Hello"

    run(f"generate face.png --text Hello --profile profile.yaml -o text.mp4 --server {url}")
    run("generate --job jobs/ -o videos/ --tiny --steps 1 --window 13")
    script = [Path(sys.argv[1], "generate.sh"), "face.png", "speech.wav", "Hello", "script", "--steps", "1"]
    subprocess.run(script, env=os.environ | {"WARMTALK_SERVER": url}, check=True)
    generate_on_server(url, "face.png", "speech.wav", warmtalk.Settings(steps=1), "client.mp4")
    for name in ("flags", "text", "videos/pair", "script", "client"):
        assert count_frames(f"{name}.mp4") == FRAMES


def use_the_routes(url, http):
    def expect_error(response, status, code):
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (status, code) and error.keys() >= {"message", "type", "param"}

    assert httpx.get(f"{url}/health").is_success and "text/html" in http.get("/").headers["content-type"]
    expect_error(httpx.get(f"{url}/v1/videos"), 401, "invalid_token")
    expect_error(http.get("/v1/videos/video_0"), 404, "not_found")
    status = http.get("/v1/status").json()
    assert (status["phase"], status["limits"].items() >= LIMITS.items()) == ("ready", True)

    files = {"input_reference": ("face.png", Path("face.png").read_bytes()), "audio": ("speech.wav", tone())}
    expect_error(http.post("/v1/videos", files=files, data={"sed": "1"}), 400, "invalid_input")
    expect_error(http.post("/v1/videos", files=files | {"audio": ("a.wav", bytes(1_100_000))}), 413, "too_large")
    fields = SETTINGS | {"prompt": "", "model": "sora-2", "seconds": "4"}
    job = http.post("/v1/videos", files=files | {"second_audio": ("b.wav", tone())}, data=fields).json()
    assert job.keys() >= set(JOB_KEYS.split()) and job["settings"].items() >= SETTINGS.items()
    video = f"/v1/videos/{job['id']}"
    assert count_frames(http.get(f"{video}/stream").content) == FRAMES
    wait_for(lambda: http.get(video).json()["status"] == "completed")
    assert count_frames(http.get(f"{video}/content").content) == FRAMES
    assert len(http.get(f"{video}/content", headers={"Range": "bytes=0-9"}).content) == 10
    assert Image.open(io.BytesIO(http.get(f"{video}/content?variant=thumbnail").content)).format == "JPEG"

    slow = {"steps": 100, "text_guidance": 2, "audio_guidance": 2, "window": 5, "motion_frames": 1}
    first, second = (http.post("/v1/videos", files=files, data=slow).json()["id"] for _ in range(2))
    assert http.delete(f"/v1/videos/{second}").json()["deleted"] is False
    assert http.post(f"/v1/videos/{first}/cancel").json()["status"] == "cancelled"
    expect_error(http.get(f"/v1/videos/{first}/content"), 409, "conflict")
    later = http.get("/v1/videos", params={"order": "asc", "after": job["id"], "limit": 1}).json()
    assert [each["id"] for each in later["data"]] == [first]
    assert http.delete(video).json()["deleted"] is True

    videos = OpenAI(base_url=f"{url}/v1", api_key=os.environ["WARMTALK_TOKEN"]).videos
    job = videos.create(prompt="A man speaks.", input_reference=Path("face.png"), extra_body={"text": "Good morning."})
    wait_for(lambda: videos.retrieve(job.id).progress == 100)
    videos.download_content(job.id).write_to_file("openai.mp4")
    assert count_frames("openai.mp4") == FRAMES and videos.delete(job.id).deleted

    metrics = http.get("/metrics").text
    assert not [name for name in METRICS.split() if f"# TYPE warmtalk_{name} " not in metrics]


def main():
    os.environ.update(WARMTALK_TOKEN="token", WARMTALK_SPEECH_KEY="key", WARMTALK_KERNEL_CACHE="kernels")
    speech_server = HTTPServer(("127.0.0.1", 0), SpeechServer)
    threading.Thread(target=speech_server.serve_forever, daemon=True).start()
    speech = {"url": f"http://127.0.0.1:{speech_server.server_port}/v1", "model": "tts-1", "voice": "alloy"}

    Image.radial_gradient("L").resize((96, 64)).convert("RGB").save("face.png")
    Path("speech.wav").write_bytes(tone())
    Path("profile.yaml").write_text(json.dumps(PROFILE | {"limits": LIMITS, "server": SERVER, "speech": speech}))
    Path("text.json").write_text(json.dumps({"cond_image": "face.png", "tts_audio": {"text": "Good morning."}}))
    pair = {
        "prompt": "Two people talk.",
        "cond_video": "face.png",
        "cond_audio": {"person1": "speech.wav", "person2": "None"},
        "audio_type": "para",
        "bbox": {"person1": [0, 0, 64, 48], "person2": [0, 48, 64, 96]},
    }
    Path("jobs").mkdir()
    Path("jobs/pair.json").write_text(json.dumps(pair))

    use_the_restore()
    use_the_flags_and_variables()
    use_the_library(Voice(**speech))
    use_the_attention_kernel()
    with serving() as url, httpx.Client(base_url=url, headers={"Authorization": "Bearer token"}, timeout=400) as http:
        use_the_command(url, http)
        use_the_routes(url, http)


if __name__ == "__main__":
    main()
