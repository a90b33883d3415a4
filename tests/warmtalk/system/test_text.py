"""Text files give what their author typed, with a note wherever the encoding had to be guessed."""

from pathlib import Path

import pytest

from warmtalk import InputError, read_job
from warmtalk.request.job_table import read_table
from warmtalk.system.text import decode_text

TABLES = Path(__file__).parents[2] / "data/tables"


@pytest.mark.parametrize(
    ("name", "output", "words", "encoding"),
    [
        ("gbk.csv", "第一课.mp4", "一位女士微笑着对镜头说话", "GB18030"),
        ("cp1250.csv", "część pierwsza.mp4", "Dzień dobry, zaczynamy lekcję o ułamkach.", "Windows-1250"),
        ("mac_roman.csv", "welcome.mp4", "It’s time to begin – let’s go.", "MacRoman"),
    ],
)
def test_a_table_that_is_not_unicode_gives_its_names_and_words(caplog, name, output, words, encoding):
    (row,) = read_table(TABLES / name)
    assert (row.output, row.cells.get("prompt") or row.cells["text"]) == (output, words)
    assert f"{name} is not Unicode, and was read as {encoding}." in caplog.text


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("歡迎來到我們的課程", "big5"),
        ("Добрый день", "cp1251"),
        ("Voilà, très bien", "cp1252"),
        ("Buenos días, señor", "cp1252"),
        ("Καλημέρα σας", "cp1253"),
        ("Günaydın çocuklar", "cp1254"),
        ("こんにちは①", "cp932"),
        ("안녕하세요", "euc-kr"),
    ],
)
def test_other_code_pages(caplog, words, encoding):
    text = f"name,text\r\nlesson,{words}\r\n"
    assert decode_text(text.encode(encoding), "a.csv") == text
    assert "a.csv is not Unicode" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["name,text\r\nplain,Hello.", "name,text\r\nnaïve,第一课 😀"])
def test_unicode_needs_no_note(caplog, encoding, text):
    assert (decode_text(text.encode(encoding), "a.csv"), caplog.text) == (text, "")


def test_the_whole_of_a_long_file_counts():
    text = "lesson,Hello.\n" * 20_000 + "last,Un café, s’il vous plaît."
    assert decode_text(text.encode("cp1252"), "a.csv") == text


def test_a_job_is_read_the_same_way(tmp_path):
    (tmp_path / "face.png").touch()
    content = '{"prompt": "一位女士微笑着对镜头说话", "cond_video": "face.png", "tts_audio": {"text": "Hello."}}'
    (tmp_path / "job.json").write_bytes(content.encode("gbk"))
    assert read_job(tmp_path / "job.json").settings.prompt == "一位女士微笑着对镜头说话"


def test_what_is_not_text_is_refused():
    with pytest.raises(InputError, match="save it as UTF-8"):
        decode_text(bytes(range(256)), "a.csv")
