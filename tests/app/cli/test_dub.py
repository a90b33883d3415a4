"""`warmtalk dub`, on the command line and in a batch."""

from pathlib import Path

import pytest

from app.cli import main
from tests.support.dubbing import decode, draw, write_clip

BOX = "30,10,60,46"
QUICK = ("--tiny", "--steps", "1", "--size", "32x32")


@pytest.fixture
def clip(home):
    return write_clip(home / "clip.mp4", [draw((96, 64))] * 20)


def test_a_preview_loads_no_model_and_a_dub_reports_the_wait(clip, loads, capsys):
    command = ["dub", "clip.mp4", "speech.wav", "--boxes", BOX]
    assert (main.run([*command, "-o", "check.mp4", "--preview"]), loads) == (0, [])
    assert main.run([*command, "-o", "dub.mp4", *QUICK]) == 0
    *_, wrote, waited = capsys.readouterr().err.splitlines()
    assert wrote.startswith("Wrote dub.mp4: 20 frames (0.7 s) at 96x64") and waited.startswith("The GPU waited ")
    assert decode("check.mp4")[0] == decode("dub.mp4")[0] == decode(clip)[0]


def test_a_batch_dubs_each_take_once(clip, loads, generate):
    Path("jobs.csv").write_text(f'source,audio,output,region,boxes,takes\nclip.mp4,speech.wav,es.mp4,face,"{BOX}",2\n')
    assert generate("--job", "jobs.csv", "-o", "out", *QUICK)[0] == 0
    assert decode("out/es-1.mp4")[0] == decode("out/es-2.mp4")[0] == decode(clip)[0]
    assert "2 of 2 videos are in out already" in generate("--job", "jobs.csv", "-o", "out", *QUICK)[1][-1]


def test_a_preview_of_the_whole_frame_is_refused(generate):
    status, (said,) = generate("face.png", "speech.wav", "-o", "check.mp4", "--preview")
    assert (status, "use `warmtalk dub`" in said) == (2, True)


def test_the_help_leaves_out_a_flag_that_a_dub_refuses_and_the_refusal_says_why(clip, capsys):
    for command, is_listed in [("dub", False), ("generate", True)]:
        assert main.run([command, "--help"]) == 0
        assert ("--second-audio" in capsys.readouterr().out) == is_listed
    assert main.run(["dub", "clip.mp4", "speech.wav", "--second-audio", "speech.wav", "-o", "dub.mp4", *QUICK]) == 2
    assert "dub one face and then the other" in capsys.readouterr().err
