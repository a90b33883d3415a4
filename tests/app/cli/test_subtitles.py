"""`--script` with times, `--music` and `--subtitles`, from the command to the files, and what guards the .srt."""

import os
from pathlib import Path

import av
import numpy as np
import pytest

from app.cli import main
from tests.support.dubbing import decode, draw, write_clip
from tests.support.media_samples import sound_of, voice, write_audio
from tests.support.server import speech_server
from warmtalk.media.write.seal import video_condition

SRT = "1\n00:00:00,200 --> 00:00:01,400\n¡Hola,\nseñora!\n\n"
QUICK = ("--tiny", "--steps", "1", "--size", "32x32", "--profile", "voice.yaml")
TALK = ("face.png", "--script", "es.srt", "--subtitles", *QUICK)


@pytest.fixture(autouse=True)
def files(home):
    Path("es.srt").write_text(SRT.replace("00:00:0", "10:00:0").replace("Hola", "<b>Hola</b>"))
    write_audio("music.wav", voice(0.5, pitch=900))
    with speech_server() as server:
        Path("voice.yaml").write_text(f"speech: {{url: '{server.url}'}}")
        yield


def track(path):
    """As FFmpeg's decoder reads it."""
    with av.open(path) as container:
        return [each.dialogue.decode() for each in container.decode(subtitles=0)]


@pytest.mark.soak
def test_the_srt_is_replaced_only_while_it_is_ours(generate, loads):
    status, lines = generate(*TALK, "-o", "talk.mp4")
    assert status == 0 and lines[-1].startswith("Wrote talk.mp4 and talk.srt: 35 frames")
    assert sum("broadcast time" in line for line in lines) == 1
    assert Path("talk.srt").read_text() == SRT and "¡Hola,\nseñora!" in track("talk.mp4")
    assert video_condition(Path("talk.mp4")) == "intact"

    Path("talk.srt").unlink()
    Path("talk.srt").write_text(SRT)  # as a copy of the folder has it, with no attribute
    Path("es.srt").write_text(SRT.replace("Hola", "Adiós"))
    assert generate(*TALK, "-o", "talk.mp4")[0] == 0 and "Adiós" in Path("talk.srt").read_text()

    Path("talk.srt").write_text("Corrected by hand.")
    status, (said,) = generate(*TALK, "-o", "talk.mp4")
    assert (status, len(loads)) == (2, 2) and said.startswith("talk.srt exists, and warmtalk did not make it")
    assert generate(*TALK, "-o", "talk.mp4", "--overwrite")[0] == 0 and "Adiós" in Path("talk.srt").read_text()


def test_the_script_is_never_overwritten(generate):
    Path("jobs.csv").write_text("script,output\nes.srt,es\n")
    for arguments in ((*TALK, "-o", "es.mp4"), ("face.png", "--job", "jobs.csv", "--subtitles", "-o", ".", *QUICK)):
        status, lines = generate(*arguments, "--overwrite")
        assert status == 2 and "es.srt is one of the inputs" in lines[0]


@pytest.mark.soak
def test_a_batch_makes_what_is_missing_and_a_retake_keeps_the_music(generate, loads):
    Path("jobs.csv").write_text("script,music,subtitles,takes,output\nes.srt,music.wav,yes,2,es\n")
    batch = ("face.png", "--job", "jobs.csv", "-o", "out", *QUICK)
    assert generate(*batch)[0] == 0
    Path("out/es-1.srt").unlink()
    assert "2 of 2 videos" in generate(*batch)[1][-1]
    assert Path("out/es-1.srt").read_text() == Path("out/es-2.srt").read_text() == SRT
    if os.listxattr("out/es-2.srt"):
        Path("out/es-2.mp4").unlink()
        assert generate(*batch)[0] == 0

    retake = "--continue-from", "out/es-1.mp4", "--at", "1", "--seed", "7", "-o", "retake.mp4"
    status, lines = generate(*TALK, *retake, "--music", "music.wav")
    assert status == 0 and Path("retake.srt").read_text() == SRT, lines
    assert np.array_equal(sound_of("retake.mp4")[0], sound_of("out/es-1.mp4")[0])
    lines = generate("face.png", "--script", "es.srt", *QUICK, *retake)[1]
    assert all(any(part in line for line in lines) for part in ("had subtitles", "was replaced"))
    assert np.corrcoef(sound_of("retake.mp4")[0].ravel(), sound_of("out/es-1.mp4")[0].ravel())[0, 1] > 0.999


@pytest.mark.soak
@pytest.mark.parametrize("preview", [(), ("--preview",)])
def test_a_dub_has_them_on_the_sources_clock(home, loads, capsys, preview):
    clip = write_clip(home / "clip.mp4", [draw((96, 64))] * 41)  # the cue outlasts it, and its speech does not
    command = ["dub", "clip.mp4", *TALK[1:], "--music", "music.wav", "--boxes", "30,10,60,46", "-o", "es-ES.mp4"]
    assert main.run([*command, *preview]) == 0
    assert decode("es-ES.mp4")[0] == decode(clip)[0]
    assert Path("es-ES.srt").read_text() == SRT.replace("01,400", "01,368")
    sound, rate = sound_of("es-ES.mp4")
    assert np.abs(sound[:, : rate // 6]).max() > 0.002  # the music, before the first cue

    for start, cause in (("01,380", "starts after the end of clip.mp4"), ("01,100", "overran their time: cue 1")):
        Path("es.srt").write_text(SRT.replace("00,200", start))
        assert main.run(command) == 2 and cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("timecode", "cue"),
    [
        ("00:59:59:00", "01:00:00"),  # a master with a leader
        ("10:02:15:00", "10:02:16"),
        ("00:12:30:00", "00:12:31"),
        ("10:00:00:00", "00:00:01"),
        ("00:00:00:20", "00:00:01"),  # a camera's, which the cues know nothing of
        ("14:31:07:00", "01:00:01"),
    ],
)
def test_cues_count_from_the_sources_timecode_or_from_zero(timecode, cue):
    write_clip(Path("clip.mov"), [draw((96, 64))] * 75, rate=25, tags={"timecode": timecode})
    Path("es.srt").write_text(f"1\n{cue},000 --> {cue},900\nHola.\n")
    dub = ["dub", "clip.mov", "--script", "es.srt", "--subtitles", "--boxes", "30,10,60,46", "--profile", "voice.yaml"]
    assert main.run([*dub, "--preview", "-o", "check.mp4"]) == 0
    sound, rate = sound_of("check.mp4")
    assert np.argmax(np.abs(sound[0]) > 0.01) / rate == pytest.approx(1, abs=0.03)
    assert Path("check.srt").read_text().startswith("1\n00:00:01,000 --> ")
