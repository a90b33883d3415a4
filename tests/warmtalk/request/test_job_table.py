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
        f"```csv\n{saved().replace('0.5', '０．５')}```\n",
    ],
    ids=["plain", "German Excel", "sep=", "Unicode text", "title and blanks", "joined", "from a chat"],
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


@pytest.mark.parametrize(
    ("heading", "cell", "meant"),
    [
        ("preset", "Draft", {"preset": "draft"}),
        ("Speaking", "In turn", {"speaking": "in-turn"}),
        ("Colour correction", "50%", {"color_correction": 0.5}),
        ("keepMotion", "12,5 %", {"keep_motion": 0.125}),
        *[("At (s)", cell, {"at": 1}) for cell in ("00:00:01", "0:01", "1 s", "12:00:01 AM", "00:00:01,000")],
        ("at", "1:02:03.5", {"at": 3723.5}),
        ("prompt at", "00:01:02 - She waves.", {"prompt_at": ("00:01:02 - She waves.",)}),
        *[("size", cell, {"size": "16:9"}) for cell in ("16:09", "16:09:00", "4:09 PM", "'16:9", '="16:9"', "16/9")],
        *[("Aspect ratio", cell, {"size": "9:16"}) for cell in ("09:16", "9:16:00 AM")],
        ("size", "01:01", {"size": "1:1"}),
        *[("seed", cell, {"seed": 1234}) for cell in ("1,234", "1.234", "1 234", "1234,0", "1234.00")],
        *[("focus", cell, {"focus": "0.5,0.3"}) for cell in ("50%, 30%", "0,5;0,3", "0.5, 0.3", "50 % 30 %")],
        ("split channels", "WAHR", {"split_channels": True}),
    ],
)
def test_cells_as_people_and_spreadsheets_write_them(jobs, heading, cell, meant):
    (job,) = jobs(saved([["text", heading], ["Hello.", cell]])).values()
    assert job.settings == Settings(**{"seed": 7} | meant)
    assert job.settings.timed_prompts in ([], [(62, "She waves.")])


@pytest.mark.parametrize("heading", ["Audio file", "AudioPath", "audio_filename", "Audio (WAV):", "Recording"])
@pytest.mark.parametrize("path", ['"sounds\\a.wav"', "'sounds/a.wav'", "“sounds/a.wav”", "file://{}/sounds/a.wav"])
def test_a_recording_by_any_usual_heading_and_path(jobs, tmp_path, heading, path):
    table = [["Audio files"], ["File name", heading], ["one", path.format(tmp_path)]]
    assert jobs(saved(table))["one.mp4"].files["audio"] == tmp_path / "sounds/a.wav"


def test_a_script_is_a_file_or_the_words(jobs, tmp_path):
    (tmp_path / "part one.md").write_text("From a file.\n")
    assert [job.text for job in jobs("Script\npart one.md\nIn the cell.").values()] == ["From a file.", "In the cell."]


def test_a_column_by_its_own_name_comes_before_another_word_for_it(jobs, caplog):
    assert [job.text for job in jobs("Text (old),Text\nOld.,New.").values()] == ["New."]
    assert "nothing uses the column 'Text (old)'" in caplog.text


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
        ("script\ngone.txt", "gone.txt"),
        ("text\nsounds/a.wav", "is a file's name"),
        ("text\n#REF!", "a spreadsheet's error"),
        ("text,at\nHello,50%", "at must be a number"),
        ("text,seed\nHello,1.000", "two ways"),
        ("audio\ngone.wav", "gone.wav"),
        ("text,seed\nHello,1.23E+18", "seed must be a whole number"),
        (b"PK\3\4\0\0", "save it as CSV"),
    ],
)
def test_what_is_refused(jobs, content, cause):
    with pytest.raises(InputError, match=cause):
        jobs(content)
