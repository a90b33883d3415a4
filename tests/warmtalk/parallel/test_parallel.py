"""A clip split across ranks is the clip that upstream made, and a rank that fails never leaves its caller waiting."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import warmtalk
from bootstrap.install.pins import ROOT
from tests.support.media_samples import voice
from tests.support.reference import (
    CASES,
    PORTRAIT,
    SPEECH,
    all_frames,
    assert_as_upstream,
    case_inputs,
    case_psnr,
    psnr,
)
from warmtalk import GenerationError, InputError, Profile, Settings, WeightsError
from warmtalk.parallel import processes
from warmtalk.parallel.pipeline import ParallelPipeline
from warmtalk.weights.derived.artifacts import Artifacts

LONG = "three_windows"
USUAL = [name for name, case in CASES.items() if case["lora_scale"] == 1]
SLOW = pytest.mark.soak  # it starts ranks of its own


@pytest.fixture(autouse=True)
def no_gpu_unless_asked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture(scope="module")
def node(tiny_folder):
    """`node(gpus, **profile)`: ranks on the CPU. Only the latest are kept, since each takes a process."""
    latest = {}

    def node(gpus, **choices):
        profile = Profile(weights=tiny_folder, tiny=True, gpus=gpus, **choices)
        if profile not in latest:
            latest.clear()
            latest[profile] = warmtalk.load(profile)
        return latest[profile]

    return node


# The tiny model has 2 heads, and some cases have 6 tokens a frame: on 4 ranks, both are padded.
@pytest.mark.parametrize("name", [*(pytest.param(name, marks=SLOW) for name in CASES if name not in USUAL), *USUAL])
@pytest.mark.parametrize("gpus", [4, 2])
def test_case(node, gpus, name):
    assert_as_upstream(node(gpus, lora_scale=CASES[name]["lora_scale"]).windows(case_inputs(name)), name)


def test_a_live_session_is_split_too(node, tiny_pipeline):
    def frames(pipeline):
        session = warmtalk.LiveSession(pipeline, PORTRAIT, Settings(size="32x32", steps=1, window=13))
        session.feed(voice(0.4))
        session.end()
        return all_frames(session.windows())

    whole = frames(tiny_pipeline())
    for _ in range(2):  # the ranks are left ready for the next
        assert np.abs(whole.astype(int) - frames(node(2))).max() <= 1


def test_the_ranks_drop_a_live_window_together(node):
    settings = Settings(size="32x32", steps=1, window=21, motion_frames=5)
    session, spoken = warmtalk.LiveSession(node(2), PORTRAIT, settings, idle=False), []
    session.feed(voice(10))

    def on_output(output):
        if isinstance(output, warmtalk.LiveFrame):
            spoken.append(output.speech_samples)
            if output.index in (5, 11):
                session.interrupt()
                session.feed(voice(10 if output.index == 5 else 0.2))
            if output.index == 11:
                session.end()

    session.play(on_output)
    assert spoken == [640] * (12 + 5)  # with no cut, silenced frames would lie between


@pytest.mark.parametrize("size", ["272x16", "16x272"])
def test_strips_wider_than_their_margins_join_without_a_seam(node, tiny_pipeline, size):
    inputs = warmtalk.read_inputs(PORTRAIT, SPEECH, Settings(size=size, window=5, motion_frames=1, steps=1))
    inputs = replace(inputs, frames=9)
    whole, split = (all_frames(pipeline.windows(inputs)) for pipeline in (tiny_pipeline(), node(2)))
    assert np.abs(whole.astype(int) - split).max() <= 1 and psnr(split, whole) >= 60


@pytest.mark.parametrize("name", [LONG, "dubbing"])
def test_a_job_resumes(node, name):
    first, *rest = node(2).windows(case_inputs(name))
    assert np.array_equal(all_frames(node(2).windows(case_inputs(name), first.window_state)), all_frames(rest))


@SLOW
def test_a_stopped_job_leaves_the_ranks_ready(node):
    pipeline = node(2)
    expected, ranks = all_frames(pipeline.windows(case_inputs(LONG))), pipeline.ranks

    def stop(at):
        if at.window == 1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        list(pipeline.windows(case_inputs(LONG), on_progress=stop))
    left_open = pipeline.windows(case_inputs(LONG))
    next(left_open)
    with pytest.raises(GenerationError, match="middle of another job"):
        next(pipeline.windows(case_inputs(LONG)))
    left_open.close()
    assert np.array_equal(all_frames(pipeline.windows(case_inputs(LONG))), expected)
    assert pipeline.ranks is ranks


@pytest.mark.parametrize(
    ("rank", "sent", "message"),
    [
        (1, signal.SIGKILL, r"Rank 1 of 2 failed \(it was killed by SIGKILL\)"),
        pytest.param(0, signal.SIGSEGV, r"Rank 0 of 2 failed \(it was killed by SIGSEGV\)", marks=SLOW),
        pytest.param(1, signal.SIGSTOP, "sent nothing for 3 s", marks=SLOW),
    ],
)
def test_a_lost_rank_fails_the_job(node, monkeypatch, rank, sent, message):
    pipeline = node(2)
    windows = pipeline.windows(case_inputs(LONG), on_progress=lambda at: at.window and os.kill(victim.pid, sent))
    next(windows)
    victim, start = pipeline.ranks.children[rank], time.monotonic()
    monkeypatch.setattr(processes, "TIMEOUT_SECONDS", 3)
    with pytest.raises(GenerationError, match=message):
        list(windows)
    assert time.monotonic() - start < 15
    assert not any(child.alive() for child in pipeline.ranks.children)


@SLOW
def test_the_next_job_gets_new_ranks(node, caplog):
    pipeline = node(2)
    pipeline.ranks.children[1].kill()
    assert case_psnr(pipeline, "distilled_timesteps") >= 60
    assert "started again" in caplog.text


@SLOW
def test_the_command_and_its_ranks_end_together(tmp_path):
    command = [sys.executable, "-m", "app", "generate", PORTRAIT, SPEECH, "--tiny", "--gpus", "2", "-o"]
    run = {"cwd": ROOT, "env": os.environ | {"COLUMNS": "200"}, "text": True}
    message = subprocess.check_output([*command, tmp_path / "a.mp4"], stderr=subprocess.STDOUT, **run)
    assert "attention, 2 ranks" in message and message.count("coloured noise") == 1 and (tmp_path / "a.mp4").is_file()

    with subprocess.Popen([*command, tmp_path / "b.mp4"], stderr=subprocess.PIPE, **run) as caller:
        next(line for line in caller.stderr if "coloured noise" in line)
        by_thread = Path(f"/proc/{caller.pid}/task").glob("*/children")
        assert sum(len(children.read_text().split()) for children in by_thread) == 2
        caller.kill()
        caller.communicate(timeout=30)  # the ranks hold its stderr for as long as they live


@SLOW
def test_a_rank_that_cannot_load_says_why(tmp_path):
    with pytest.raises(WeightsError, match=str(tmp_path)):
        warmtalk.load(Profile(weights=tmp_path, gpus=2))


def test_too_few_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(warmtalk.UnavailableError, match="asks for 4 GPUs, and this machine shows 2"):
        warmtalk.load(Profile(gpus=4))


@pytest.mark.parametrize("choices", [{"gpus": 3}, {"gpus": 2, "backend": "tensorrt"}, {"gpus": 2, "cuda_graphs": True}])
def test_what_cannot_be_split_is_refused(choices):
    with pytest.raises(InputError, match="gpus"):
        Profile(**choices)


def test_one_gpu_imports_none_of_it():
    script = (
        "import sys, warmtalk; warmtalk.load(warmtalk.Profile(tiny=True)); print('warmtalk.parallel' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "decibels"), [("reference", 40), ("int8", 20), ("fp8", 20)])
def test_nccl_on_every_gpu_here(backend, decibels):
    """Held to what each backend must reach with no ranks. One GPU makes one rank, which exchanges with itself."""
    gpus = 2 ** min(3, torch.cuda.device_count().bit_length() - 1)
    pipeline = ParallelPipeline(Profile(tiny=True, backend=backend, gpus=gpus), Artifacts())
    alone = warmtalk.load(Profile(tiny=True, backend=backend))
    found = {name: (case_psnr(pipeline, name), case_psnr(alone, name)) for name in (LONG, "two_speakers_boxes")}
    print(pipeline.describe(), found)
    assert found[LONG][0] > decibels and found["two_speakers_boxes"][0] > 20
