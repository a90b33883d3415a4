"""A script gives the same text by every way in, and a file's name is never spoken."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from app.cli import main
from tests.support.server import PICTURE
from tests.support.service import api_client, open_service
from warmtalk import InputError, read_job
from warmtalk.client import Client
from warmtalk.request.script import names_a_file, parse_script

WORDS = "It’s a café, isn’t it?\nWe’ll see."

pytestmark = pytest.mark.filterwarnings("ignore:You should not use the .timeout. argument")  # our client sets one


@pytest.fixture
def http(home):
    """A server in this process, which any `Client` reaches."""
    Path("lesson").write_bytes(f"{WORDS}\n".replace("\n", "\r\n").encode("cp1252"))
    with closing(open_service(home / "server")) as service:
        http = api_client(service)
        with mock.patch("warmtalk.client._connect", return_value=http), mock.patch.object(http, "close"):
            yield http


def test_every_way_in_gives_the_same_text(http, capsys):
    assert main.run(["generate", "face.png", "He nods.", "--script", "lesson", "--server", "here", "--detach"]) == 0
    job = Client().get(capsys.readouterr().out.strip())
    assert (job["text"], job["prompt"]) == (WORDS, "He nods.")
    assert Client().submit("face.png", script="lesson")["text"] == WORDS
    assert Client().remix(Client().submit("face.png", "speech.wav")["id"], script="lesson")["text"] == WORDS
    files = {"input_reference": Path("face.png").read_bytes(), "script": ("a.txt", Path("lesson").read_bytes())}
    job = http.post("/v1/videos", files=files).json()
    assert job["text"] == WORDS and job["notes"][0].startswith("a.txt is not Unicode")
    Path("job.json").write_text(json.dumps({"cond_video": "face.png", "script": "lesson"}))
    assert read_job("job.json").text == WORDS


def test_an_existing_files_name_is_refused_except_by_a_server(http, generate):
    status, lines = generate("face.png", "--text", "lesson", "-o", "a.mp4", "--tiny")
    assert status == 2 and "--script FILE" in lines[0]
    with pytest.raises(InputError, match="is a file's name"):
        Client().submit("face.png", text="lesson")
    picture = {"input_reference": Path("face.png").read_bytes()}
    assert http.post("/v1/videos", files=picture, data={"text": "lesson"}).is_success  # it tells nothing of its disk
    assert "opens no path" in http.post("/v1/videos", files=picture, data={"script": "lesson"}).text


def test_what_is_plainly_a_files_name():
    assert all(map(names_a_file, ["gone.txt", "@a.MD", '"a.srt"', "./my script.txt", "C:\\My texts\\one.docx"]))
    assert not any(map(names_a_file, ["Hello.", "Open the file readme.txt", "example.com", "a.txt.", "x" * 5000]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \r\n", "no words"),
        (b"PK\3\4word/", "formatted document"),
        (b"{\\rtf1 Hello}", "formatted document"),
        (b"RIFF\4\0\0\0WAVE", "not a text file|not text"),
        (b"a" * 1_000_001, "too large"),
    ],
    ids=range(5),
)
def test_what_is_no_script(content, cause):
    with pytest.raises(InputError, match=cause):
        parse_script(content, "a.txt")


def test_front_matter_is_not_spoken():
    assert parse_script(b"---\r\ntitle: One\r\n---\r\n# Hello\r\n", "a.md") == "# Hello"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curls_nested_part_is_refused_and_a_form_string_is_read(live_server):
    def curl(*fields):
        command = ["curl", "-sS", "--noproxy", "*", f"{live_server.url}/v1/videos", "-F", f"input_reference=@{PICTURE}"]
        command += ["-H", f"Authorization: Bearer {live_server.token}", *fields]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    error = curl("-F", "text=(s1) Hello; there.")["error"]
    assert error["param"] == "text" and "--form-string" in error["message"]
    job = curl("--form-string", "text=(Well) hello; there.")
    assert job["text"] == "(Well) hello; there."
    live_server.cancel(job["id"])
