"""A real server in a subprocess, on loopback, with the tiny weights. The waits are long, for a busy machine."""

import io
import os
import re
import signal
import subprocess
import sys
import threading
import time
import wave
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import av
import httpx
import numpy as np
import yaml

from tests.support.loopback import QuietHandler, local_server

ROOT = Path(__file__).resolve().parents[2]
PICTURE = ROOT / "tests/data/reference/inputs/portrait.png"
PATIENCE = 400  # seconds
# A test may hold the worker still for long. Those of the watchdog set their own limits.
SERVING = {"unresponsive_seconds": 3 * PATIENCE}
ENDLESS = {"windows": 20, "window": 241, "steps": 100}  # a job of which one window takes hundreds of forwards
# A wrapper for a server whose worker's main thread deadlocks on SIGUSR1, while its other threads run on.
HANGABLE = ["env", f"PYTHONPATH={ROOT / 'tests/support/hangable'}"]
PROFILE = {"tiny": True, "workspace": "workspace", "sizes": ["32x32"], "window": 17, "motion_frames": 5}


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return result


def speech(windows):
    """A WAV that fills that many windows."""
    samples = np.arange(640 * (5 + 12 * windows))
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(samples / 9) * np.sin(samples / 1500)).astype("int16").tobytes())
    return data.getvalue()


def long_recording(minutes):
    """A buzz, as a WAV of half a megabyte a minute."""
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes(range(88, 168)) * 6000 * minutes)
    return data.getvalue()


@contextmanager
def speech_server():
    """Speaks any text as two windows, while `answering` is set. `asked` lists the paths of its requests."""

    class Handler(QuietHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            server.asked.append(self.path)
            server.answering.wait()
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(speech(2))

        do_GET = do_HEAD = do_POST

    with local_server(Handler) as url:
        server = SimpleNamespace(url=url, asked=[], answering=threading.Event())
        server.answering.set()
        yield server
        server.answering.set()


def post(client, windows=1, files=None, **fields):
    given = {"input_reference": ("face.png", PICTURE.read_bytes()), "audio": ("speech.wav", speech(windows))}
    given = {name: file for name, file in (given | (files or {})).items() if file}
    return client.post("/v1/videos", data={"steps": 1} | fields, files=given)


def pixels(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def parent(pid):
    """None for a process that has ended."""
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return None if state == "Z" else int(parent)


def children(pid):
    return [each for each in (int(path.name) for path in Path("/proc").glob("[0-9]*")) if parent(each) == pid]


def descendants(pid):
    """With the process itself first."""
    return [pid, *(each for child in children(pid) for each in descendants(child))]


def is_worker(pid):
    with suppress(OSError):
        return b"app.server.workers.process" in Path(f"/proc/{pid}/cmdline").read_bytes()


class Server:
    def __init__(self, folder, command="serve", token=None, wrapper=(), flags=(), **profile):
        self.folder, self.token, self.port = folder, token, 0
        self.jobs = folder / "workspace/tiny/jobs"
        (folder / "profile.yaml").write_text(
            yaml.dump(PROFILE | profile | {"server": SERVING | profile.get("server", {})})
        )
        self._command = [*wrapper, sys.executable, "-m", "app", command, "--profile", folder / "profile.yaml", *flags]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.process.kill()
            print(self.log)

    def _launch(self, *flags):
        env = {name: value for name, value in os.environ.items() if not re.match("WARMTALK_(?!KERNEL_CACHE)", name)}
        env |= {"WARMTALK_TOKEN": self.token or "", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with (self.folder / "log").open("w") as log:
            command = [*self._command, *flags, "--port", str(self.port)]
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)

    def refusal(self):
        """The last words of a server that will not start."""
        self._launch()
        try:
            assert self.process.wait(PATIENCE) == 2, self.log
        finally:
            self.process.kill()
        assert "Traceback" not in self.log
        return self.log.splitlines()[-1]

    def start(self, *flags):
        """Returns once the socket is open. A second start takes the same port."""
        self._launch(*flags)
        self.port = int(self.until(lambda: re.search(r"Serving on http://.*:(\d+)", self.log), "the address")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def until(self, condition, what):
        def checked():
            assert self.process.poll() is None, self.log
            return condition()

        return until(checked, what)

    def ready(self):
        self.until(lambda: self.http.get("/ready").is_success, "the server to be ready")
        return self

    def submit(self, windows=1, files=None, **fields):
        return post(self.http, windows, files, **fields).raise_for_status().json()["id"]

    def job(self, job_id):
        return self.http.get(f"/v1/videos/{job_id}").raise_for_status().json()

    def cancel(self, job_id):
        return self.http.post(f"/v1/videos/{job_id}/cancel").raise_for_status().json()

    def status(self):
        return self.http.get("/v1/status").raise_for_status().json()

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.*)", self.http.get("/metrics").text, re.MULTILINE)[1])

    def reaches(self, job_id, condition):
        return self.until(lambda: condition(job := self.job(job_id)) and job, f"{job_id} to get on")

    def ended(self, job_id):
        return self.reaches(job_id, lambda job: job["completed_at"])

    def logged(self, job_id):
        """A job's line comes a moment after its status: once its folder is tidy, and it has been counted."""
        self.until(lambda: job_id in self.log, f"the line of {job_id}")

    @contextmanager
    def paused(self):
        """Holds the worker still, so that no job outruns a slow test. Yields a `reaches` that lets it on by inches."""
        worker = self.worker()

        def reaches(job_id, condition):
            def inch():
                if condition(job := self.job(job_id)):
                    return job
                os.kill(worker, signal.SIGCONT)
                time.sleep(0.1)
                os.kill(worker, signal.SIGSTOP)
                return None

            return self.until(inch, f"{job_id} to get on")

        os.kill(worker, signal.SIGSTOP)
        try:
            yield reaches
        finally:
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)

    def video(self, job_id):
        job = self.ended(job_id)
        assert job["status"] == "completed", job
        return self.http.get(f"/v1/videos/{job_id}/content").raise_for_status().content

    def worker(self):
        """The worker's process id, or None."""
        return next((pid for pid in children(self.process.pid) if is_worker(pid)), None)
