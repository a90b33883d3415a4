"""A file with content that warmtalk did not make is replaced only with `overwrite`, whoever writes to its path."""

import tarfile
from pathlib import Path

import pytest

import warmtalk
from app.cli import main
from bootstrap.restore.backup.index import INDEX, BackupIndex, IndexEntry, is_our_backup
from tests.support.cli import QUICK
from tests.support.media_samples import remux, write_mp4, write_video
from tests.support.server import speech_server
from warmtalk import GenerationError, InputError, Limits, Settings
from warmtalk.client import generate_on_server
from warmtalk.media.read.recording import read_recording
from warmtalk.media.write.seal import video_condition
from warmtalk.speech import Voice, speak


def zeroed(data, start, end):
    start, end = int(start * len(data)), int(end * len(data))
    return data[:start] + bytes(end - start) + data[end:]


@pytest.mark.parametrize(
    ("change", "condition"),
    [
        (lambda data: data, "intact"),
        *[(lambda data, end=end: data[:end], "damaged") for end in (0, 200, -5000, -100, -1)],
        *[
            (lambda data, span=span: zeroed(data, *span), "damaged")
            for span in ((0, 1), (0, 0.5), (0.5, 1), (0.05, 1), (0.25, 0.75), (0.7, 0.701))
        ],
        (lambda data: data.replace(b"Lavf", b"Mine", 1), "foreign"),  # a tag, edited in place
        (lambda data: data + b"\0\0\0\x0cXMP_mine", "foreign"),
        (lambda data: b"Notes of mine.", "foreign"),
    ],
)
def test_damage_is_told_from_an_edit(home, change, condition):
    video = write_mp4(home / "a.mp4", [read_recording(home / "speech.wav", Limits(), "speech.wav")], 15)
    video.write_bytes(change(video.read_bytes()))
    assert video_condition(video) == condition


@pytest.mark.parametrize("flags", [QUICK, ["--server", "localhost:1"]], ids=["here", "before a server is asked"])
def test_every_take_is_refused_before_any_work(generate, loads, flags):
    write_video("talk-2.mp4")
    status, lines = generate("face.png", "speech.wav", "--takes", "2", "-o", "talk.mp4", *flags)
    assert (status, loads) == (2, []) and "talk-2.mp4 exists" in lines[0] and not Path("talk-1.mp4").exists()
    with pytest.raises(InputError, match=r"talk-2\.mp4 exists"):
        generate_on_server("localhost:1", "face.png", "speech.wav", Settings(takes=2), "talk.mp4")


def test_our_video_is_replaced_until_it_is_edited(generate, loads):
    command = ["face.png", "speech.wav", "-o", "talk.mp4", *QUICK]
    assert generate(*command)[0] == generate(*command)[0] == 0
    edited = remux(Path("talk.mp4")).read_bytes()
    assert generate(*command)[0] == 2 and Path("talk.mp4").read_bytes() == edited
    assert generate(*command, "--overwrite")[0] == 0 and video_condition(Path("talk.mp4")) == "intact"
    assert "one of the inputs" in generate("face.png", "speech.wav", "-o", "speech.wav", "--overwrite", *QUICK)[1][0]


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_video(home, tiny_pipeline):
    pipeline = tiny_pipeline()
    inputs = warmtalk.read_inputs("face.png", "speech.wav", Settings(steps=1, window=17), pipeline.profile)
    with pytest.raises(GenerationError, match=r"the result is .*talk-\w+\.mp4"):
        warmtalk.generate(pipeline, inputs, "talk.mp4", lambda _: Path("talk.mp4").write_text("mine"))
    assert [video_condition(path) for path in home.glob("talk-*.mp4")] == ["intact"]
    with pytest.raises(InputError, match="overwrite=True"):
        warmtalk.generate(pipeline, inputs, "talk.mp4")
    assert Path("talk.mp4").read_text() == "mine"


def test_speak_keeps_a_recording(home):
    recording = Path("speech.wav")
    before = recording.read_bytes()
    with speech_server() as server:
        voice = Voice(url=server.url)
        with pytest.raises(InputError, match="overwrite=True"):
            speak("Hello.", recording, voice)
        assert recording.read_bytes() == before
        speak("Hello.", recording, voice, overwrite=True)
        speak("Hello again.", recording, voice)
        recording.write_bytes(zeroed(recording.read_bytes(), 0.5, 0.6))
        with pytest.raises(InputError, match="changed since"):
            speak("Hello.", recording, voice)


def test_a_backup_replaces_only_a_backup(home, capsys):
    index = BackupIndex(weights="tiny", files={"VERSIONS.txt": IndexEntry(size=2, sha256="")})
    Path(INDEX).write_text(index.model_dump_json())
    Path("VERSIONS.txt").write_text("1\n")
    with tarfile.open("backup.tar", "w") as archive:
        archive.add(INDEX)
        archive.add("VERSIONS.txt")
    assert is_our_backup(Path("backup.tar"))
    with tarfile.open("backup.tar", "a") as archive:
        archive.add("face.png")
    for name in ("backup.tar", "face.png"):
        assert main.run(["backup", name, "--tiny"]) == 2 and f"{name} exists" in capsys.readouterr().err
    assert main.run(["backup", "face.png", "--tiny", "--overwrite"]) == 2
    assert "nothing to back up" in capsys.readouterr().err
