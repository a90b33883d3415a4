"""A table gives the same jobs however a spreadsheet saved it, or a message that names the cause."""

import csv
import io

import pytest

from warmtalk import InputError, Settings
from warmtalk.request.job_table import read_table
from warmtalk.request.request import Request

ROWS = [
    ["Name", "Text", "Audio", "Colour", "Color correction", "APG", "audio-guidance", "Prompt at"],
    ["Café", 'One; two,\n"three".', "", "red", "0.5", "TRUE", "2", "1.5 She waves.\n3 She nods."],
    ["", "", "sounds\\a.wav", "", "", "", "", ""],
]


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "sounds").mkdir()
    (tmp_path / "sounds/a.wav").touch()

    def jobs(content):
        (path := tmp_path / "lessons.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return {
            row.output: row.to_request(tmp_path, Settings(seed=7), tmp_path / "face.png") for row in read_table(path)
        }

    return jobs


def saved(rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        saved(),
        saved(delimiter=";").replace("0.5", "0,5").encode("cp1252"),
        ("sep=;\r\n" + saved(delimiter=";")).encode("utf-8-sig"),
        saved(delimiter="\t").encode("utf-16"),
        saved([["Lessons, week 1"], [], *([*row, "", ""] for row in ROWS), [""] * 9], quoting=csv.QUOTE_ALL),
        saved([*ROWS[:2], ROWS[0], ROWS[2]], lineterminator="\n"),
    ],
    ids=["plain", "German Excel", "sep=", "Unicode text", "title and blanks", "joined"],
)
def test_as_spreadsheets_save_it(jobs, tmp_path, caplog, content):
    settings = Settings(
        seed=7, color_correction=0.5, apg=True, audio_guidance=2, prompt_at=("1.5 She waves.", "3 She nods.")
    )
    assert jobs(content) == {
        "Café.mp4": Request({"source": tmp_path / "face.png"}, 'One; two,\n"three".', settings),
        "lessons-02.mp4": Request(
            {"source": tmp_path / "face.png", "audio": tmp_path / "sounds/a.wav"}, "", Settings(seed=7)
        ),
    }
    assert "nothing uses the column 'Colour'" in caplog.text


def test_a_text_with_commas_is_not_taken_for_the_headings(jobs):
    assert list(jobs("name;text\nmedia;We work with pictures, text, and sound.\nend;That is, all.")) == [
        "media.mp4",
        "end.mp4",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,prompt\na,b", "no row of headings"),
        ("text\n", "0 rows"),
        ("text,seeds\nHello,1", "correct it to seed"),
        ("text,image,picture\nHello,a,b", "two columns are both source"),
        ("text,name\nHello,../up", "must be a plain file name"),
        ("text\nHello, world", "'world' is under no heading"),
        ('text,seed\n"Hello,1\nGoodbye,2\n', "quote"),
        ("audio\ngone.wav", "gone.wav"),
        ("text,seed\nHello,1.23E+18", "seed must be a whole number"),
        (b"PK\3\4\0\0", "save it as CSV"),
    ],
)
def test_what_is_refused(jobs, content, cause):
    with pytest.raises(InputError, match=cause):
        jobs(content)
