"""Ten times the audio takes ten times as long, and no more memory than that audio and its features need."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.media_samples import picture, voice, write_audio
from warmtalk.config.settings import FPS, SAMPLE_RATE
from warmtalk.weights import layout

# A process of its own for each length, since peak memory never falls. Its peak is read from /proc, because that of
# getrusage starts from the parent's.
MEASURE = """
import json, re, sys, time, warmtalk
profile = warmtalk.Profile(tiny=True)
pipeline = warmtalk.load(profile)
start = time.process_time()
inputs = warmtalk.read_inputs(*sys.argv[1:3], warmtalk.Settings(size="16x16", preset="draft"), profile)
warmtalk.generate(pipeline, inputs, sys.argv[3])
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([inputs.frames, time.process_time() - start, peak]))
"""


def measure(folder, minutes):
    files = folder / "face.png", write_audio(folder / "speech.wav", voice(60 * minutes)), folder / "talk.mp4"
    picture().save(files[0])
    # With a fixed threshold, malloc returns large blocks at once, so that the peak counts only what is in use.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "1048576"}
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *files], env=environment)
    frames, seconds, peak = json.loads(output)
    print(f"{minutes} min: {seconds:.1f} s of CPU time, {peak / 1e6:.0f} MB at the peak")
    assert frames == 60 * minutes * FPS
    return seconds, peak


@pytest.mark.soak
def test_time_is_linear_and_memory_is_flat(tmp_path):
    (short_seconds, short_peak), (long_seconds, long_peak) = (measure(tmp_path, minutes) for minutes in (1, 10))
    config = layout.layout("tiny")[layout.AUDIO_CONFIG]["content"]
    convolved = 2 * FPS * config["conv_dim"][-1]
    features = FPS * config["num_hidden_layers"] * config["hidden_size"]
    needed = 9 * 60 * 4 * (SAMPLE_RATE + convolved + features)  # nine more minutes, in fp32
    print(f"the audio and its features need {needed / 1e6:.0f} MB more")
    assert long_seconds / short_seconds < 10 * 1.2
    assert long_peak - short_peak < needed
