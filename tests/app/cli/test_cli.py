"""`warmtalk generate` as a user meets it. A real process where that matters; otherwise its `run`, which is quicker."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import av
import pytest

import warmtalk
from app.cli import main, running
from tests.support.cli import ENVIRONMENT, JOB, QUICK, ROOT
from tests.support.media_samples import cut, likeness, sound_of, voice, write_audio, write_video
from tests.support.restore import RTX_4090, fake_nvidia_smi
from tests.support.server import pixels
from warmtalk.system.machine import find_gpu

pytestmark = pytest.mark.usefixtures("home")


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | ENVIRONMENT, **pipes)


def frames_in(path):
    with av.open(f"file:{path}") as container:
        return sum(1 for _ in container.decode(video=0))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_picture_and_a_recording_become_a_video():
    write_audio("long.wav", voice(3.4, 44_100), 44_100)
    process = start("-m", "app", "generate", "face.png", "long.wav", "A woman sings.", "-o", "talk.mp4", "--tiny")
    out, err = process.communicate(timeout=300)
    assert (process.returncode, out) == (0, ""), err
    assert "coloured noise" in err and "Window 2 of 2" in err and "Wrote talk.mp4: 85 frames (3.4 s)" in err
    with av.open("talk.mp4") as container:
        video = container.streams.video[0]
        assert (video.codec_context.name, video.average_rate) == ("h264", 25)
        assert video.height > video.width
        assert "AI-generated" in container.metadata["comment"] and "stand-in" in container.metadata["comment"]
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video)]
    assert len(frames) == 85 and all(frame.std() > 5 for frame in frames) and (frames[0] != frames[-1]).any()
    sound, rate = sound_of("talk.mp4")
    assert rate == 44_100 and likeness(sound[0], voice(3.4, rate)) > 0.99


def test_sigterm_leaves_no_partial_file_and_keeps_the_old_one(home):
    write_audio("long.wav", voice(120))
    Path("talk.mp4").write_text("an earlier video")
    before = contents(home)
    with start("-m", "app", "generate", "face.png", "long.wav", "-o", "talk.mp4", "--overwrite", *QUICK) as process:
        assert any(line.startswith("Window 3 of") for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert contents(home) == before


def test_the_help_fits_80_columns():
    shown = start("-m", "app", "generate", "--help").communicate(timeout=300)[0]
    assert "--apg-norm-threshold" in shown and "…" not in shown and max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize("command", ["", "up", "generate", "restore", "backup", "bench", "jobs", "jobs list"])
def test_the_help_shows_no_value_after_a_switch(command, capsys):
    assert main.run([*command.split(), "--help"]) == 0
    shown = capsys.readouterr().out
    assert "--help" in shown and "bool" not in shown


def test_importing_the_command_line_imports_nothing_heavy():
    modules = start("-c", "import sys, app.cli.main; print(*sys.modules)").communicate(timeout=300)[0].split()
    assert "app.cli.main" in modules
    assert not {"torch", "av", "PIL", "pydantic", "gradio"} & set(modules)


@pytest.mark.parametrize("command", ["generate face.png speech.wav -o x.mp4", "serve --port 0"])
def test_another_working_folder_is_noticed_before_torch_is_imported(home, command):
    script = "import sys, app.cli.main; print(app.cli.main.run(sys.argv[1:]), 'torch' in sys.modules)"
    out, err = start("-c", script, *command.split()).communicate(timeout=300)
    assert out == "2 False\n" and str(home / "workspace/weights") in err and "--workspace" in err


def test_the_version(capsys):
    assert main.run(["--version"]) == 0
    assert re.match(r"warmtalk \d+\.\d+", capsys.readouterr().out)


def test_doctor_points_to_a_tiny_restore(capsys, monkeypatch):
    monkeypatch.setattr("bootstrap.restore.doctor._describe_torch", lambda: "not asked")
    monkeypatch.setattr("bootstrap.restore.doctor.restore", lambda *_, **__: [])

    def hint(*flags):
        assert main.run(["doctor", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out).get("tiny", "")

    assert not hint()
    Path("workspace/tiny/weights").mkdir(parents=True)
    assert "--tiny shows it" in hint() and not hint("--tiny")


def test_up_hands_its_calibration_files_to_the_restore(capsys, monkeypatch):
    monkeypatch.setattr("app.cli.serve._serve", lambda *given: given[-1](print))
    assert main.run(["up", "--tiny", "--calibrate-with", "face.png", "gone.wav"]) == 2
    assert "calibrate_with names gone.wav" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["hi", "hi --seed 7", "--seed 7"])
def test_generate_sh_takes_no_flag_for_a_name(words):
    command = [ROOT / "generate.sh", "face.png", "speech.wav", *words.split()]
    answer = subprocess.run(command, capture_output=True, text=True)
    assert answer.returncode == 2 and answer.stderr.startswith("usage: ")


def test_start_server_sh_runs_in_the_clone_with_the_users_paths(home):
    Path("python3").write_text('#!/bin/sh\nprintf "%s\\n" "$(pwd -P)" "$WARMTALK_PROFILE" "$WARMTALK_WEIGHTS" "$@"')
    Path("python3").chmod(0o755)
    env = os.environ | {"PATH": f"{home}:{os.environ['PATH']}", "WARMTALK_WEIGHTS": "my weights"}
    words = "--profile @p.yaml --port 1 --lora=@a.pt:0.5 --workspace /w --calibrate-with @a.png @b.wav --host h"
    command = [ROOT / "start_server.sh", *words.replace("@", "").split()]
    heard = subprocess.check_output(command, env=env, text=True).splitlines()
    assert heard[:6] == [str(ROOT.resolve()), "profiles/h100.yaml", f"{home}/my weights", "-m", "bootstrap", "up"]
    assert heard[6:] == [word.replace("@", f"{home}/") for word in words.split()]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("face.png speech.wav", "--output"),
        ("-o x.mp4", "Give SOURCE and AUDIO"),
        ("face.png -o x.mp4", "The speech is missing"),
        ("face.png speech.wav an unquoted prompt -o x.mp4", "unexpected extra"),
        ("face.png speech.wav -o x.mp4 --sed 1", "--seed"),
        ("face.png speech.wav -o x.mp4 --seed many", "seed must be"),
        ("face.png speech.wav -o x.mp4 --preset best", "preset must be"),
        ("face.png speech.wav -o x.mp4 --size 100x100", "multiples of 16"),
        ("face.png speech.wav -o x.mp4 --negative-prompt blur", "no effect"),
        ("face.png speech.wav -o x.mp4 --speaking in-turn", "no effect"),
        ("face.png speech.wav -o x.mp4 --lora style.safetensors:9", "from -4 to 4"),
        ("face.png speech.wav -o x.mp4 --second-audio speech.wav", "restore --two-speakers"),
        ("face.png speech.wav -o x.mp4 --second-audio speech.wav --tiny", "restore --two-speakers --tiny"),
        ("face.png speech.wav -o x.mp4 --weights gone", "/gone: check --weights"),
        ("--job . -o out --workspace empty", "/empty/weights: name a restored workspace"),
        ("gone.png speech.wav -o x.mp4", "gone.png does not exist"),
        ("speech.wav face.png -o x.mp4", "speech.wav has no picture"),
        ("face.png half.wav -o x.mp4", "half.wav is truncated"),
        ("face.png speech.wav -o gone/x.mp4", "gone does not exist"),
        ("face.png speech.wav -o empty", "a folder"),
        ("face.png speech.wav -o speech.wav", "would be overwritten"),
        ("face.png speech.wav -o x.mp4 --text Hello", "not both"),
        ("face.png -o x.mp4 --text ...", "no words"),
        ("face.png -o x.mp4 --text Hello --profile voice.yaml", "mine.onnx does not exist"),
        ("--job job.json -o job.json", "would be overwritten"),
        ("--job job.json -o x.mp4 face.png", "SOURCE cannot be given with --job"),
        ("--job job.json -o x.mp4 --speaking together", "--speaking cannot be given with --job"),
        ("--job face.png -o x.mp4", "In face.png, the content is not text"),
        ("--job empty -o out", "no .json job"),
        ("--job . -o x.mp4", "must name a folder"),
        ("--job . -o gone/out", "gone does not exist"),
        *[
            (f"face.png speech.wav -o x.mp4 --server 127.0.0.1:0 {flag}", f"{flag.split()[0]} cannot be given with")
            for flag in ("--tiny", "--lora-scale 1", "--lora a.pt", "--backend fp8", "--profile voice.yaml")
        ],
    ],
)
def test_a_refusal_is_one_sentence_and_leaves_nothing_behind(generate, loads, home, arguments, cause):
    cut(write_audio(Path("half.wav")))
    Path("empty").mkdir()
    Path("workspace/weights").mkdir(parents=True)
    Path("workspace/tiny/weights").mkdir(parents=True)
    Path("voice.yaml").write_text("speech: {voice: mine.onnx}")
    before = contents(home)
    status, (sentence,) = generate(*arguments.split())
    assert status == 2 and cause in sentence and sentence.endswith(".")
    assert not loads and contents(home) == before


@pytest.mark.parametrize("kind", ["tiny", "stand-in"])
def test_a_workspace_with_only_stand_ins_names_their_flag(generate, kind):
    Path("workspace", kind, "weights").mkdir(parents=True)
    status, (sentence,) = generate("face.png", "speech.wav", "-o", "x.mp4")
    assert status == 2 and f"add --{kind} for the stand-ins" in sentence


@pytest.mark.parametrize("stem", ["my take (1) v2.final", "主播 テスト", 'it\'s "mine"', "-y", "$(echo x)", "[red]"])
def test_awkward_names(generate, loads, stem):
    shutil.copy("face.png", f"{stem}.png")
    shutil.copy("speech.wav", f"{stem}.wav")
    status, lines = generate(f"{stem}.png", f"{stem}.wav", "-o", f"{stem}.mp4", *QUICK)
    assert status == 0 and lines[-1].startswith(f"Wrote {stem}.mp4: ")
    assert frames_in(f"{stem}.mp4") == 15


def test_a_job_file_gives_the_same_video_as_its_arguments(generate, loads):
    generate("--job", "job.json", "-o", "job.mp4", *QUICK)
    generate("face.png", "speech.wav", JOB["prompt"], "-o", "same.mp4", *QUICK)
    generate("face.png", "speech.wav", "-o", "other.mp4", *QUICK)
    assert Path("job.mp4").read_bytes() == Path("same.mp4").read_bytes() != Path("other.mp4").read_bytes()


def test_the_audio_sets_the_length_of_a_dubbed_video(generate, loads):
    status, lines = generate(str(write_video("short.mp4", [0, 0.04, 0.08])), "speech.wav", "-o", "x.mp4", *QUICK)
    assert status == 0 and frames_in("x.mp4") == 15
    assert any("its last frame guides the rest" in line for line in lines)


def test_text_is_spoken_and_the_second_argument_is_then_the_prompt(generate, loads):
    from warmtalk.speech import Voice, speak

    assert generate("face.png", "A man waves", "--text", "Good morning.", "-o", "text.mp4", *QUICK)[0] == 0
    speak("Good morning.", Path("spoken.wav"), Voice())
    generate("face.png", "spoken.wav", "A man waves", "-o", "same.mp4", *QUICK)
    spoken = {"prompt": "A man waves", "cond_audio": {}, "tts_audio": {"text": "Good morning."}}
    Path("job.json").write_text(json.dumps(JOB | spoken))
    generate("--job", ".", "-o", "batch", *QUICK)
    assert len({pixels(Path(name).read_bytes()).tobytes() for name in ("text.mp4", "same.mp4", "batch/job.mp4")}) == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.png", "--text", "", "-o", "x.mp4"], "absent.png does not exist"),  # and not that the text is empty
        (["face.png", "--text", "你好，世界", "-o", "x.mp4"], "cannot read this text's script"),
        (["face.png", "speech.wav", "-o", "new/"], "new/ is a folder"),
        (["face.png", "speech.wav", "-o", "x.webm"], "would be an MP4"),
    ],
)
def test_these_leave_nothing_behind(generate, loads, home, arguments, said):
    before, (status, lines) = contents(home), generate(*arguments, "--tiny")
    assert status == 2 and said in " ".join(lines) and contents(home) == before and not loads


def test_the_library_too_keeps_the_inputs(tiny_pipeline):
    with pytest.raises(warmtalk.InputError, match="one of the inputs"):
        warmtalk.generate(tiny_pipeline(), warmtalk.read_inputs("face.png", "speech.wav"), "face.png")


def test_model_flags_reach_the_loader(generate, loads):
    generate("face.png", "speech.wav", "-o", "x.mp4", "--lora", "a.pt", "--lora", "b c.pt:0.5", *QUICK)
    assert loads[0].extra_loras == [(Path("a.pt"), 1), (Path("b c.pt"), 0.5)]


def test_a_server_is_asked_whatever_the_variables_say(generate, loads, monkeypatch):
    monkeypatch.setenv("WARMTALK_TINY", "1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, lines = generate("--job", ".", "-o", "batch", "--server", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert status == 2 and lines[-1].startswith("No server answers") and not loads and not Path("batch").exists()


def test_a_batch_checks_first_loads_once_and_outlives_its_failures(generate, loads, monkeypatch):
    import torch

    people = {"person1": "None", "person2": "speech.wav"}
    jobs = {
        "a.json": JOB | {"prompt": "too big"},
        "b.v2.JSON": JOB | {"cond_audio": people},
        "c.json": JOB,
        "y.json": JOB | {"cond_audio": {"person1": "face.png"}},
        "z.json": JOB | {"cond_video": "gone/face.png"},
        "._a.json": "what macOS leaves beside a file",
    }
    Path("jobs").mkdir()
    for name, job in jobs.items():
        Path("jobs", name).write_text(json.dumps(job))
    read, make, held = running.read_request, warmtalk.generate, weakref.WeakSet()

    def read_alone(*arguments):
        assert not held
        held.add(inputs := read(*arguments))
        return inputs

    def make_or_run_out(pipeline, inputs, *rest, **options):
        if inputs.settings.prompt == "too big":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return make(pipeline, inputs, *rest, **options)

    monkeypatch.setattr(running, "read_request", read_alone)
    monkeypatch.setattr(warmtalk, "generate", make_or_run_out, raising=False)
    status, lines = generate("--job", "jobs", "-o", "out", *QUICK)
    assert (status, len(loads)) == (1, 1)
    assert {video.name: frames_in(video) for video in Path("out").iterdir()} == {"b.v2.mp4": 15, "c.mp4": 15}
    before_loading = "\n".join(lines[: lines.index("Loading")])
    assert "y.json: face.png" in before_loading and "gone/face.png" in before_loading
    assert any(line.startswith("a.json: The GPU ran out of memory") for line in lines)
    assert lines[-1] == "3 of 5 jobs made no video: a.json, y.json, z.json."


def test_a_batch_overwrites_no_input_and_loads_nothing_for_nothing(generate, loads, home):
    write_video("job.mp4")
    Path("job.json").write_text(json.dumps(JOB | {"cond_video": "job.mp4"}))
    before = contents(home)
    status, lines = generate("--job", ".", "-o", ".", *QUICK)
    assert status == 2 and "would be overwritten" in lines[0]
    assert not loads and contents(home) == before


def test_a_size_that_cannot_fit_is_refused_before_the_models_load(generate, loads, home, monkeypatch):
    fake_nvidia_smi(home / "bin", monkeypatch, RTX_4090)
    monkeypatch.setattr("app.cli.running._find_gpu", find_gpu)  # without its cache
    monkeypatch.setattr("warmtalk.system.machine.memory_limit", lambda: 64e9)
    status, lines = generate("face.png", "speech.wav", "-o", "x.mp4", "--stand-in", "--size", "2048x1152")
    assert (status, loads) == (2, []) and lines[-1].endswith("and there is 24.7 GB; 1312x736 fits.")


def test_a_full_gpu_is_one_sentence(generate, monkeypatch):
    import torch

    def load(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr("warmtalk.load", load)
    status, lines = generate("face.png", "speech.wav", "-o", "x.mp4", *QUICK)
    assert status == 1 and lines[-1].startswith("The GPU ran out of memory: ")


def test_a_weights_folder_needs_no_restore(generate, tiny_folder, home, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    two = ["--second-audio", "speech.wav", "--speaking", "in-turn", "--weights", str(tiny_folder)]
    status, lines = generate("face.png", "speech.wav", "-o", "x.mp4", *two, *QUICK[1:])
    assert status == 0, lines
    assert frames_in("x.mp4") == 30 and not (home / "workspace").exists()
