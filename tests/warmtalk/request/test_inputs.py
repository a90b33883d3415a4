"""The one check of a request: each error names its field, and a half-filled request is checked as far as it goes."""

import pytest

from tests.support.server import PICTURE, speech
from warmtalk import InputError, Limits, Profile, Settings, read_inputs
from warmtalk.request.validate import check_request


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
        check_request(dict(list(files.items())[: 1 + speakers]), Settings(**settings), profile)
    assert raised.value.field == field


def test_errors_can_be_collected_and_the_rest_is_still_checked(files, tmp_path):
    errors = []
    given = files | {"audio": tmp_path / "notes.txt"}
    checked = check_request(given, Settings(boxes="0,0,5,5;0,0,9999,9999"), Profile(), on_error=errors.append)
    assert [error.field for error in errors] == ["boxes", "audio"]
    assert checked.settings.size == read_inputs(**files).settings.size
    assert checked.frames == 125


def test_an_unspoken_text_counts_by_its_estimate(files):
    del files["audio"]
    assert check_request(files, Settings(), Profile(), text_seconds=2).frames == 125
    assert check_request(files, Settings(speaking="in-turn"), Profile(), text_seconds=2).frames == 175
    assert check_request({}, Settings(), Profile()).settings is None
