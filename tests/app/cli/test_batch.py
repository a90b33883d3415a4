"""A table of jobs from the command line, run again after an interruption; and the flags for finished work."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import ENVIRONMENT, QUICK
from tests.support.media_samples import cut, remux, voice, write_audio, write_video
from tests.support.restore import wait_for
from tests.support.server import pixels
from warmtalk.media.read.earlier_video import read_provenance


def written(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("*.mp4")}


def test_a_batch_that_is_run_again_makes_only_what_differs(generate, loads):
    def run(table):
        Path("jobs.csv").write_text("name,audio,seed,takes\n" + table)
        before = written("out")
        status, lines = generate("face.png", "--job", "jobs.csv", "-o", "out", *QUICK)
        return (
            status,
            sorted(name for name, time in written("out").items() if before.get(name) != time),
            " ".join(lines),
        )

    write_audio("other.wav", voice(0.3))
    table = "a,speech.wav,random,2\nb,other.wav,1,\nc,other.wav,2,\n"
    assert run(table)[:2] == (0, ["a-1.mp4", "a-2.mp4", "b.mp4", "c.mp4"])
    status, made, said = run(table)
    assert (status, made, len(loads)) == (0, [], 1) and "4 of 4 videos are in out already" in said

    cut(Path("out/a-2.mp4"))
    assert run(table.replace(",2,\n", ",3,\n"))[:2] == (0, ["a-2.mp4", "c.mp4"])
    write_audio("other.wav", voice(0.4))
    status, made, said = run("b,other.wav,1,\nd,gone.wav,,\nb,speech.wav,,\n")
    assert (status, made) == (1, ["b.mp4"])
    assert said.index("row 3: audio is 'gone.wav'") < said.index("row 2 already writes b.mp4") < said.index("Wrote")


def test_a_rerun_makes_damaged_videos_again_and_keeps_other_peoples(generate, loads):
    Path("jobs.csv").write_text("name,audio\n" + "".join(f"{name},speech.wav\n" for name in ("intro", *"abcC")))
    Path("out").mkdir()
    intro = write_video("out/intro.mp4") and Path("out/intro.mp4").read_bytes()
    batch = ["face.png", "--job", "jobs.csv", "-o", "out", *QUICK]
    status, lines = generate(*batch)
    assert status == 1 and lines[0].startswith("jobs.csv, row 6: jobs.csv, row 5 already writes c.mp4, which many")
    assert lines[1].startswith("jobs.csv, row 2: out/intro.mp4 exists") and Path("out/intro.mp4").read_bytes() == intro

    whole = Path("out/a.mp4").read_bytes()
    Path("out/a.mp4").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    edited = remux(Path("out/b.mp4")).read_bytes()
    said = " ".join(generate(*batch)[1])
    assert "out/a.mp4 is damaged" in said and "row 4: out/b.mp4 exists" in said
    assert (Path("out/a.mp4").read_bytes(), Path("out/b.mp4").read_bytes()) == (whole, edited)

    before = written("out")
    generate(*batch, "--overwrite")
    assert {name for name, time in written("out").items() if time != before[name]} == {"intro.mp4", "b.mp4"}


def test_a_retake_in_the_place_of_a_rows_video_is_kept(generate, loads):
    Path("jobs.csv").write_text("name,audio\na,speech.wav\n")
    batch = ["face.png", "--job", "jobs.csv", "-o", "out", *QUICK]
    generate(*batch)
    generate("face.png", "speech.wav", "--continue-from", "out/a.mp4", "--at", "0.4", "-o", "retake.mp4", *QUICK)
    retake = Path("retake.mp4").replace("out/a.mp4").read_bytes()
    assert generate(*batch) == (0, ["1 of 1 videos are in out already, and are skipped."])
    status, lines = generate(*batch, "--seed", "1")
    assert status == 2 and "is a retake that differs" in lines[0] and Path("out/a.mp4").read_bytes() == retake


@pytest.mark.soak
def test_a_rerun_of_ten_times_the_rows_costs_at_most_twelve_times_as_much(generate, loads):
    """Each row has a recording of its own, which is what used to be compared with every output."""
    assert generate("face.png", "speech.wav", "-o", "one.mp4", *QUICK)[0] == 0

    def cpu_seconds(rows):
        start = time.process_time()
        status, lines = generate("face.png", "--job", f"{rows}.csv", "-o", "out", *QUICK)
        assert (status, lines) == (0, [f"{rows} of {rows} videos are in out already, and are skipped."])
        return time.process_time() - start

    Path("out").mkdir()
    for row in range(10_000):
        shutil.copyfile("speech.wav", f"{row}.wav")
        shutil.copyfile("one.mp4", f"out/{row}.mp4")
    for rows in (1000, 10_000):
        Path(f"{rows}.csv").write_text("name,audio\n" + "".join(f"{row},{row}.wav\n" for row in range(rows)))
    small, large = cpu_seconds(1000), cpu_seconds(10_000)
    assert large <= 12 * small, f"{small:.1f} s for 1,000 rows, and {large:.1f} s for 10,000"


def test_the_flags_reach_the_video(generate, loads, tiny_pipeline):
    write_audio("music.wav", voice(1, pitch=300))
    flags = (
        "--prompt-at 0.2 Later. --prompt-at 0:00.5 Last. --focus 0.5,0.2 --output-size 96x54 --seed random --takes 2"
    )
    assert (
        generate("face.png", "speech.wav", *flags.split(), "--soundtrack", "music.wav", "-o", "a.mp4", *QUICK)[0] == 0
    )
    first, second = (read_provenance(Path(f"a-{take}.mp4")) for take in (1, 2))
    assert first["settings"]["prompt_at_sha256"] == hashlib.sha256(b"0.2 Later.\n0:00.5 Last.").hexdigest()
    assert "soundtrack" in first["inputs"]
    assert first["settings"]["seed"] != second["settings"]["seed"]

    retake = ["--continue-from", "a-1.mp4", "--at", "0.4", "--workspace", str(tiny_pipeline().profile.workspace)]
    assert generate("face.png", "speech.wav", *retake, "-o", "b.mp4", *QUICK)[0] == 0
    assert pixels(Path("b.mp4").read_bytes()).shape == (15, 54, 96, 3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("speech.wav --prompt-at soon Wave.", "prompt_at must be a time and a prompt"),
        ("speech.wav --prompt-at 0.2 --apg", "a time and a prompt, such as 12.5 She waves, not '0.2'"),
        ("speech.wav --seed lucky", "or random"),
        ("speech.wav --voice anna", "voice has no effect without a text"),
        ("--text Hello --voice anna", "voice must be one of"),
        ("--text Hello --split-channels", "goes with no text"),
        ("speech.wav --soundtrack gone.wav", "gone.wav does not exist"),
        ("speech.wav --continue-from face.png", "only a video can be continued"),
        ("speech.wav --model flashtalk --profile {h100} --preset draft", "fast or standard for flashtalk"),
    ],
)
def test_a_bad_value_is_one_sentence_before_any_loading(generate, loads, flags, cause):
    flags = flags.format(h100=Path(ENVIRONMENT["PYTHONPATH"], "profiles/h100.yaml"))
    status, lines = generate("face.png", *flags.split(), "-o", "a.mp4", "--tiny")
    assert (status, loads, len(lines)) == (2, [], 1) and cause in lines[0]


@pytest.mark.soak
def test_twenty_lessons_survive_a_kill_and_one_is_retaken(generate, loads):
    rows = [f'Lektion {number};"Lesson {number}; we begin.";0,5' for number in range(1, 21)]
    Path("lessons.csv").write_bytes("\r\n".join(["Name;Text;Color correction", *rows, ""]).encode("utf-8-sig"))
    flags = ["--tiny", "--size", "32x32", "--steps", "1", "--window", "33", "--motion-frames", "5"]
    arguments = ["face.png", "--job", "lessons.csv", "-o", "lessons", *flags]
    with subprocess.Popen(
        [sys.executable, "-m", "warmtalk", "generate", *arguments], env=os.environ | ENVIRONMENT
    ) as run:
        try:
            wait_for(lambda: len(written("lessons")) >= 10, seconds=400)
        finally:
            run.kill()
    before = written("lessons")
    status, lines = generate(*arguments)
    assert status == 0 and len(written("lessons")) == 20 > len(before) and written("lessons").items() >= before.items()
    assert sum(line.startswith("Wrote") for line in lines) == 20 - len(before)

    retake = ["--continue-from", "lessons/Lektion 7.mp4", "--at", "1.32", "--seed", "random", "-o", "retake.mp4"]
    assert generate("face.png", "--text", "Lesson 7; we begin.", *retake, *flags)[0] == 0
    old, new = (pixels(Path(name).read_bytes()) for name in ("lessons/Lektion 7.mp4", "retake.mp4"))
    assert old.shape == new.shape and np.array_equal(old[:33], new[:33]) and not np.array_equal(old[33], new[33])
