"""A bad request gets the same sentence and field from the command line, a batch, HTTP, the page and a live session."""

import base64
import csv
import secrets
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest
from starlette.testclient import TestClient

from app.cli import batch, main
from app.page.routes import page_router
from app.server.config import ServerConfig
from app.server.http.app import build_api
from app.server.service import Service
from app.server.session import PICTURE_NAME
from tests.support.media_samples import cut
from tests.support.server import PICTURE, speech
from warmtalk import InputError, Profile
from warmtalk.request.files import FILE_FIELDS, FILES
from warmtalk.speech import Voice

GOOD = {"source": "face.png", "audio": "speech.wav"}
TEXT = {"audio": None, "text": "Hello."}
FACE = {"region": "face", "boxes": "0,0,20,20"}

# What differs from a good request, the field at fault, and part of the sentence.
EVERYWHERE = [
    ({"source": PICTURE_NAME}, "source", "the picture is not a picture or a video"),
    ({"seed": "many"}, "seed", "seed must be"),
    ({"steps": "0"}, "steps", "from 1 to 100"),
    ({"preset": "best"}, "preset", "preset must be"),
    ({"size": "100x100"}, "size", "multiples of 16"),
    ({"negative_prompt": "blur"}, "negative_prompt", "no effect unless text_guidance"),
    ({"motion_frames": "85"}, "motion_frames", "window"),
    ({"keep_motion": "0.5"}, "keep_motion", "no effect on a still picture"),
    ({"speaking": "in-turn"}, "speaking", "no effect without a second speaker"),
    (FACE | {"size": "64x32"}, "size", "must be square with region face"),
    (FACE | {"output_size": "64x64"}, "output_size", "no effect with region face"),
    ({"at": "1"}, "at", "no effect without a video to continue"),
]
# A live session starts from a picture and settings alone, and has its own rules for speakers and voices.
NOT_LIVE = [
    ({"source": None}, "source", "The picture is missing"),
    ({"audio": None}, "audio", "The speech is missing"),
    ({"text": "Hello."}, "text", "not both"),
    ({"audio": "half.wav"}, "audio", "half.wav is truncated"),
    ({"soundtrack": "face.png"}, "soundtrack", "face.png"),
    ({"music": "half.wav"}, "music", "half.wav is truncated"),
    ({"subtitles": "true"}, "subtitles", "need a text or a script"),
    (TEXT | {"text": "00:00:02,000 --> 00:00:01,000\nHello."}, "text", "must end after it starts"),
    (TEXT | {"text": "00:00:02,000 --> 11:00:01,000\nHello."}, "text", "past the limit of 60 minutes"),
    ({"second_audio": "speech.wav"}, "second_audio", "`warmtalk restore --two-speakers --tiny`"),
    ({"boxes": "0,0,9,9"}, "boxes", "A box around a speaker needs an adapter"),
    ({"region": "face"}, "region", "There is no face detector here"),
    ({"region": "face", "boxes": "0,0,9,9999"}, "boxes", "reaches outside"),
    ({"region": "face", "second_audio": "speech.wav"}, "region", "takes one speaker"),
    ({"voice": "en_US-john-medium"}, "voice", "no effect without a text"),
    ({"prompt_at": "60 She waves."}, "prompt_at", "past the end"),
    (TEXT | {"voice": "anna"}, "voice", "voice must be one of"),
    (TEXT | {"text": "lesson.txt"}, "text", "--script FILE"),
    (TEXT | {"text": "..."}, "text", "no words"),
    (TEXT | {"text": "[sighs] Hello."}, "text", "cannot say '[sighs]'"),
    (TEXT | {"text": "(s1) Hi. (s3) Hello."}, "text", "only (s1) and (s2)"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One in this process, with no worker. Its workspace is the command line's too, and lacks the second adapter."""
    with chdir(home := tmp_path_factory.mktemp("refusals")):
        Path("workspace/tiny/weights").mkdir(parents=True)
        Path("face.png").write_bytes(PICTURE.read_bytes())
        Path(PICTURE_NAME).write_text("not a picture at all")
        for name in ("speech.wav", "half.wav"):
            Path(name).write_bytes(speech(2))
        cut(Path("half.wav"))
        with closing(Service(Profile(tiny=True, workspace=home / "workspace"), ServerConfig(), Voice())) as service:
            service.status.set_ready("a worker")
            app = build_api(service, None)
            app.include_router(page_router(service))
            with TestClient(app, base_url="http://localhost") as client:
                yield client
            assert not service.queue.store.all()


def refusal_of_command(module, *arguments):
    """The first error that passes through `module`. The user sees only its sentence."""
    errors = []

    @contextmanager
    def recording():
        try:
            yield
        except InputError as error:
            errors.append(error)
            raise

    with mock.patch.object(module, "memory_explained", recording):
        assert main.run(["generate", *arguments]) == 2
    return str(errors[0]), errors[0].field


def command_line(server, files, fields, where="--tiny"):
    if "source" not in files:  # the first argument would be taken for it
        files, fields = {}, fields | {"text": "Hello."}
    arguments = [f"{FILES[role].flag}={name}" if FILES[role].flag else name for role, name in files.items()]
    flags = [f"--{name.replace('_', '-')}={value}".removesuffix("=true") for name, value in fields.items()]
    return refusal_of_command(main, *arguments, *flags, "-o", "x.mp4", where)


def command_line_with_server(server, files, fields):
    with mock.patch("warmtalk.client._connect", return_value=server), mock.patch.object(server, "close"):
        return command_line(server, files, fields, "--server=localhost")


def table(server, files, fields):
    row = {"output": "x", "audio": ""} | files | fields
    with Path("jobs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    return refusal_of_command(batch, "--job", "jobs.csv", "-o", "out", "--tiny")


def http(server, files, fields):
    uploads = {FILES[role].http_field: (name, Path(name).read_bytes()) for role, name in files.items()}
    error = server.post("/v1/videos", files=uploads, data=fields).json()["error"]
    return error["message"], FILE_FIELDS.get(error["param"], error["param"])


def page(server, files, fields):
    uploads = {role: {"key": secrets.token_hex(16), "name": name} for role, name in files.items()}
    for upload in uploads.values():
        server.put(f"/page/uploads/{upload['key']}", content=Path(upload["name"]).read_bytes()).raise_for_status()
    settings = {name: value for name, value in fields.items() if name != "text"}
    form = {"files": uploads, "text": fields.get("text"), "settings": settings, "complete": True}
    ((field, message),) = server.post("/page/form", json=form).json()["problems"].items()
    return message, field


def live(server, files, fields):
    image = base64.b64encode(Path(files["source"]).read_bytes()).decode()
    with server.websocket_connect("ws://localhost/v1/live") as socket:
        socket.send_json({"type": "start", "image": image, "settings": fields})
        error = socket.receive_json()
    return error["message"], "source" if error["param"] == "image" else error["param"]


@pytest.mark.filterwarnings("ignore:You should not use the .timeout. argument")  # our client sets one
@pytest.mark.parametrize(("changes", "field", "cause"), EVERYWHERE + NOT_LIVE)
def test_every_entry_gives_the_same_sentence_and_field(server, changes, field, cause):
    request = {name: value for name, value in (GOOD | changes).items() if value is not None}
    files = {role: name for role, name in request.items() if role in FILES}
    fields = {name: value for name, value in request.items() if name not in FILES}
    entries = [command_line, command_line_with_server, table, http, page]
    if (changes, field, cause) in EVERYWHERE:
        entries.append(live)

    refusals = {entry.__name__: entry(server, files, fields) for entry in entries}

    sentence = refusals["http"][0]
    assert cause in sentence and refusals == dict.fromkeys(refusals, (sentence, field))
