"""Upstream's job files mean here what they mean there, however they were saved; anything else is an InputError."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.media_samples import VALUES, picture, voice, write_audio
from warmtalk import InputError, Job, Profile, Settings, read_job

ONE = {"prompt": "Er läuft. 你好", "cond_video": "media/face.png", "cond_audio": {"person1": "media/a.wav"}}
TWO = ONE | {"cond_audio": {"person1": "media/a.wav", "person2": "media/b.wav"}}
TINY = Profile(tiny=True, sizes=("48x64",))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "media").mkdir()
    picture().save(folder / "media/face.png")  # 96 wide, 128 high
    write_audio(folder / "media/a.wav", voice(1.0))
    write_audio(folder / "media/b.wav", voice(0.6, pitch=240))
    return folder


def read(folder, content, *arguments):
    (folder / "job.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_job(folder / "job.json", *arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline, separator", [("\n", "/"), ("\r\n", "\\\\")])
def test_encoding_newlines_and_path_separators_make_no_difference(folder, encoding, newline, separator):
    text = json.dumps(ONE, indent=2, ensure_ascii=False).replace("\n", newline).replace("/", separator)
    expected = Job(folder / "media/face.png", folder / "media/a.wav", Settings(prompt=ONE["prompt"], seed=7))
    assert read(folder, text.encode(encoding), Settings(seed=7)) == expected


def test_files_beside_the_job_come_before_those_in_the_working_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    (tmp_path / "media").mkdir()
    shutil.copy(folder / "media/a.wav", tmp_path / "media")
    job = read(tmp_path, ONE)
    assert (job.source, job.audio) == (Path("media/face.png"), tmp_path / "media/a.wav")


@pytest.mark.parametrize("kind, frames", [("para", 25), ("add", 40), ("ADD ", 40), (None, 25)])
def test_audio_type_plays_the_recordings_together_or_in_turn(folder, kind, frames):
    assert read(folder, TWO | {"audio_type": kind}).read(TINY).frames == frames


def test_boxes_are_top_left_bottom_right(folder):
    case = json.loads((VALUES / "cases.json").read_bytes())["cases"]["two_speakers_boxes"]
    boxes = {
        f"box{i}": [box[side] for side in ("top", "left", "bottom", "right")] for i, box in enumerate(case["boxes"])
    }
    job = read(folder, TWO | {"cond_video": str(VALUES / case["source"]), "bbox": boxes})
    assert job.settings.boxes == ";".join("{left},{top},{right},{bottom}".format(**box) for box in case["boxes"])


def test_boxes_go_by_their_order_and_are_cut_to_the_picture(folder, caplog):
    job = read(folder, TWO | {"bbox": {"person2": [0, 50.9, 999, 999], "person1": [8, 0, 64, 40]}})
    assert job.settings.boxes == "50,0,96,128;0,8,40,64"
    assert "cut to the 96x128 picture" in caplog.text and "person2 goes to person1" in caplog.text


@pytest.mark.parametrize("silent", [0, 1])
@pytest.mark.parametrize("kind", ["para", "add"])
def test_a_speaker_given_as_none_is_silent(folder, caplog, silent, kind):
    people = TWO["cond_audio"] | {f"person{silent + 1}": "None"}
    inputs = read(folder, TWO | {"cond_audio": people, "audio_type": kind}).read(TINY)
    alone = read(folder, ONE | {"cond_audio": {"person1": TWO["cond_audio"][f"person{2 - silent}"]}}).read(TINY)
    assert not inputs.waveforms[silent].any()
    np.testing.assert_array_equal(inputs.waveforms[1 - silent], alone.waveforms[0])
    assert (inputs.frames, inputs.notes) == (alone.frames, alone.notes)
    assert ("takes no turn" in caplog.text) == (kind == "add")


def test_unused_keys_are_announced(folder, caplog):
    job = read(folder, {"cond_image": ONE["cond_video"], "cond_audio": ONE["cond_audio"], "promt": "", "bbox": {}})
    assert job == Job(folder / "media/face.png", folder / "media/a.wav")
    assert caplog.messages == ["In job.json, nothing uses 'promt' or 'bbox'."]


def test_a_repeated_key_is_announced(folder, caplog):
    job = read(folder, json.dumps(TWO).replace("person2", "person1").encode())
    assert (job.audio.name, job.second_audio) == ("b.wav", None)
    assert caplog.messages == ["In job.json, 'person1' is given 2 times, and only the last is used."]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b'{\n"prompt": "a",,}', "line 2"),
        (rb'{"cond_video": "C:\photos\a.png"}', "in a path as /"),
        (bytes(range(256)), "save it as UTF-8"),
        pytest.param(b"[" * 100_000, "too deep", id="deep"),
        pytest.param(b" " * 2_000_000, "too large", id="large"),
        ([ONE], "one JSON object"),
        (ONE | {"prompt": 3}, "prompt must be text"),
        (ONE | {"cond_video": None}, "cond_video is missing"),
        (ONE | {"cond_video": "gone/face.png"}, "gone/face.png"),
        (ONE | {"cond_audio": "media/a.wav"}, "person1"),
        (ONE | {"cond_audio": TWO["cond_audio"] | {"person3": "media/a.wav"}}, "person2"),
        (ONE | {"cond_audio": {"person1": "None"}}, "no recording"),
        (ONE | {"cond_audio": {}, "tts_audio": {"text": "Hi.", "human2_voice": "b.pt"}}, "has two speakers"),
        (ONE | {"cond_audio": {}, "tts_audio": "Hello."}, "tts_audio must be like"),
        (ONE | {"cond_video": "media\new.png"}, "in a path as /"),
        (TWO | {"audio_type": "mix"}, "para"),
        (TWO | {"bbox": {"person1": [0, 0, 9, 9]}}, "two boxes"),
        (TWO | {"bbox": [[0, 0, 9, 9], [0, 0, 9, float("nan")]]}, "two boxes"),
        (TWO | {"bbox": [[0, 0, 9, 9], [0, 100, 9, 120]]}, "covers none"),
    ],
)
def test_refusals_name_the_file_and_the_cause(folder, content, cause):
    with pytest.raises(InputError, match=f"job.json.*{cause}"):
        read(folder, content)


words = st.sampled_from(["None", "para", "add", "media", "media/a.wav", "media/face.png", "\0", "\ud800", "x" * 5000])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab. \\é") | words
keys = st.sampled_from(["person1", "person2", ""])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner), max_leaves=8)
boxes = st.lists(st.lists(st.integers(-1, 140) | st.floats(0, 140), min_size=4, max_size=4), min_size=2, max_size=2)
changes = st.dictionaries(st.sampled_from([*TWO, "audio_type", "bbox", "tts_audio"]), values | boxes, max_size=2)
WHOLE = json.dumps(TWO).encode()
spliced = st.builds(lambda at, junk: WHOLE[:at] + junk + WHOLE[at + 1 :], st.integers(0, len(WHOLE)), st.binary())


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(changes.map(TWO.__or__) | boxes.map(lambda pair: TWO | {"bbox": pair}) | values | spliced | st.binary())
def test_any_file_is_a_job_or_an_input_error(folder, content):
    with suppress(InputError):
        job = read(folder, content)
        assert job.source.exists() and job.audio.exists()
        assert job.read(TINY).frames >= 5


def test_tts_audio_gives_a_job_that_must_be_spoken_first(folder, caplog):
    job = read(folder, ONE | {"prompt": "", "cond_audio": {}, "tts_audio": {"text": "Hello.", "human1_voice": "a.pt"}})
    assert job == Job(folder / "media/face.png", None, text="Hello.") and "human1_voice is not used" in caplog.text
    with pytest.raises(InputError, match="speak it first"):
        job.read(TINY)


def test_a_box_that_starts_outside_is_cut(folder):
    assert read(folder, TWO | {"bbox": [[-2, -2, 90, 40], [0, 50, 90, 90]]}).settings.boxes == "0,0,40,90;50,0,90,90"
