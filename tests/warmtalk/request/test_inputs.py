"""The one check of a request: each error names its field, and a half-filled request is checked as far as it goes."""

import pytest

from tests.support.server import PICTURE, speech
from warmtalk import InputError, Limits, Profile, Settings, read_inputs
from warmtalk.dubbing.tracking import track_face
from warmtalk.media.read.recording import read_recording
from warmtalk.media.read.source import read_source
from warmtalk.request.checked import Capacity, Readers
from warmtalk.request.request import Request
from warmtalk.request.validate import validate


def draft(files, text="", **settings):
    return validate(
        Request(files, text, Settings(**settings)),
        Profile(),
        Capacity(),
        Readers(read_source, read_recording, track_face),
    )


@pytest.fixture
def files(tmp_path):
    (tmp_path / "speech.wav").write_bytes(speech(10))  # 5 s
    (tmp_path / "notes.txt").write_text("neither a picture nor a recording")
    return {"source": PICTURE, "audio": tmp_path / "speech.wav", "second_audio": tmp_path / "speech.wav"}


@pytest.mark.parametrize("role", ["source", "audio", "second_audio"])
def test_an_unreadable_file_is_reported_under_its_role(files, tmp_path, role):
    with pytest.raises(InputError, match=r"notes\.txt") as raised:
        read_inputs(**files | {role: tmp_path / "notes.txt"})
    assert raised.value.field == role


@pytest.mark.parametrize(
    ("settings", "speakers", "field"),
    [
        ({"boxes": "0,0,5,5;0,0,9999,9999"}, 2, "boxes"),
        ({"boxes": "0,0,5,5;5,5,9,9"}, 1, "boxes"),
        ({"speaking": "in-turn"}, 1, "speaking"),
        ({"speaking": "in-turn"}, 2, "second_audio"),
    ],
)
def test_parts_that_do_not_fit_together_name_a_field(files, settings, speakers, field):
    profile = Profile(limits=Limits(audio_minutes=0.1))
    with pytest.raises(InputError) as raised:
        read_inputs(**dict(list(files.items())[: 1 + speakers]), settings=Settings(**settings), profile=profile)
    assert raised.value.field == field


def test_errors_can_be_collected_and_the_rest_is_still_checked(files, tmp_path):
    given = files | {"audio": tmp_path / "notes.txt"}
    checked = draft(given, boxes="0,0,5,5;0,0,9999,9999")
    assert [error.field for error in checked.problems] == ["boxes", "audio"]
    assert checked.settings.size == read_inputs(**files).settings.size
    assert checked.frames == 125


def test_an_unspoken_text_counts_by_its_estimate(files):
    del files["audio"]
    assert draft(files, "a" * 30).frames == 125
    assert draft(files, "a" * 30, speaking="in-turn").frames == 175
    assert draft({}).settings is None
