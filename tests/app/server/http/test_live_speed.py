"""The live targets, on an H100 and full-size stand-in weights, as a client of the WebSocket sees them.

Run it alone, with `pytest -s -m 'gpu and soak'`. Each size takes four minutes, after the start-up.
"""

import gc
import mmap
import random
import re
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from tests.support.live import FLASHTALK, session
from tests.support.media_samples import voice
from tests.support.server import Server, until
from tests.support.speech import pcm

RATE = 24_000
RECOVERY_SECONDS = 3  # after an interruption, the GPU needs this long to be a whole window's latency ahead again
STAGE_METRIC = r'warmtalk_stage_seconds_(?:count|sum)\{stage="(\w+)"\} (.*)'
ON_THE_GPU = ["env", "-u", "CUDA_VISIBLE_DEVICES", "-u", "OMP_NUM_THREADS"]


class Conversation:
    """Utterances of 2 to 5 s, each sent at once after a random pause. Every third is interrupted."""

    def __init__(self, server, size, seconds):
        self.server, self.figures, self.memory = server, defaultdict(list), []
        rng, stages_before = random.Random(0), self._stage_totals()
        with session(server, format="frames", idle=True, sample_rate=RATE, settings={"size": size}) as self.live:
            start = self.live.next("frame")["at"]
            self._listener = threading.Thread(target=self._listen)
            self._listener.start()
            number, pause, kind = 0, 3, "speech"
            while time.monotonic() - start < seconds:
                time.sleep(pause)
                self._speak(number, rng.uniform(2, 5), kind)
                pause, kind = rng.uniform(0.5, 2.5), "speech"
                if number % 3 == 2:
                    time.sleep(rng.uniform(0.2, 1.8))
                    self._interrupt()
                    pause, kind = [
                        (0, "speech at once after an interruption"),
                        (rng.uniform(0, RECOVERY_SECONDS), "speech soon after an interruption"),
                        (rng.uniform(RECOVERY_SECONDS, RECOVERY_SECONDS + 1), "speech"),
                    ][number // 3 % 3]
                self._await("speech_ended", utterance=number)
                self._measure_memory()
                number += 1
            self.live.send("end")
            self._listener.join()
        totals = {stage: total - stages_before.get(stage, 0) for stage, total in self._stage_totals().items()}
        self.stages = {stage: seconds / runs for stage, (runs, seconds) in totals.items() if runs}
        arrivals = np.array([frame["at"] for frame in self.live.frames])
        self.figures["lateness"] = list(arrivals - start - np.arange(len(arrivals)) / 25)

    def _listen(self):
        while (message := self.live.next("frame", "ended"))["type"] == "frame":
            del message["picture"]

    def _await(self, kind, **fields):
        def find():
            assert self._listener.is_alive(), self.live.messages[-1]
            return next((each for each in self.live.of_type(kind)[::-1] if fields.items() <= each.items()), None)

        return until(find, kind)

    def _speak(self, number, seconds, kind):
        speech, sent_at = pcm(voice(seconds, RATE)), time.monotonic()
        self.live.socket.send(speech)
        self.live.send("flush")
        first = self._await("frame", index=self._await("speech_started", utterance=number)["frame"])
        self.figures[kind].append(first["at"] - sent_at)
        print(f"{number}: {kind}, {self.figures[kind][-1]:.3f} s", flush=True)

    def _interrupt(self):
        answered, sent_at = len(self.live.of_type("interrupted")), time.monotonic()
        self.live.send("interrupt")
        (answer,) = until(lambda: self.live.of_type("interrupted")[answered:], "the answer")
        silent = self._await("frame", index=answer["frame"])
        assert not any(silent["sound"])
        self.figures["interrupt"].append(silent["at"] - sent_at)

    def _measure_memory(self):
        processes = self.server.process.pid, self.server.worker()
        ram = mmap.PAGESIZE * sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in processes)
        is_gpu = "warmtalk_gpu_memory_bytes{" in self.server.http.get("/metrics").text
        self.memory.append((ram, self.server.metric('warmtalk_gpu_memory_bytes{kind="reserved"}') if is_gpu else 0))

    def _stage_totals(self):
        """For each stage of a window, how often it has run, and for how many seconds."""
        totals = defaultdict(list)
        for stage, value in re.findall(STAGE_METRIC, self.server.http.get("/metrics").text):
            totals[stage].append(float(value))
        return {stage: np.array(values) for stage, values in totals.items()}

    def report(self, title):
        print(f"\n{title}, {len(self.live.frames)} frames, on {self.server.status()['device']}:")
        for name, values in self.figures.items():
            print(f"  {name}: {len(values)}, median {np.median(values):.3f} s, worst {max(values):.3f} s")
        print("  a window's seconds:", *(f"{stage} {seconds:.3f}" for stage, seconds in self.stages.items()))
        print("  frames over 40 ms late:", np.flatnonzero(np.array(self.figures["lateness"]) > 0.04)[:40])
        print("  GB of RAM and of the GPU, by quarters:", *(np.round(each / 1e9, 2) for each in self.peak_memory()))

    def peak_memory(self):
        return [quarter.max(axis=0) for quarter in np.array_split(self.memory, min(4, len(self.memory)))]


@pytest.fixture(autouse=True)
def _no_pauses_in_the_client():
    gc.disable()  # a full collection walks all of torch, and the frames of that time would seem late
    yield
    gc.enable()


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    profile = FLASHTALK | {"tiny": False, "stand_in": True, "backend": "int8", "sizes": ["720x416", "448x448"]}
    folder = tmp_path_factory.mktemp("live")
    token = "a-token-for-tests"  # in a sandbox such as gVisor, the server would otherwise make one of its own
    with Server(folder, token=token, wrapper=ON_THE_GPU, server={"live_preset": "fast"}, **profile) as server:
        yield server.ready()


@pytest.mark.gpu
@pytest.mark.soak
@pytest.mark.parametrize(("size", "limit"), [("720x416", 0.90), ("448x448", 0.65)])
def test_speech_cuts_in_and_no_frame_is_late(full_size, size, limit):
    (call := Conversation(full_size, size, 240)).report(size)
    assert len(call.figures["speech"]) >= 20 and max(call.figures["speech"]) <= limit
    assert max(call.figures["interrupt"]) <= 0.15 and max(call.figures["lateness"]) <= 0.08
    _, second, _, last = call.peak_memory()
    assert (last - second < 0.1e9).all()


@pytest.mark.soak
def test_the_timing_runs_on_a_cpu(live_server):
    (call := Conversation(live_server, "16x16", 25)).report("16x16")
    assert call.figures["interrupt"] and call.figures["speech at once after an interruption"]
