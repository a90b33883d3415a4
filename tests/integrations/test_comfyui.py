"""The nodes against a real server. ComfyUI is absent: the four things that they import from it are stood in for."""

import importlib
import json
import shutil
import socket
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import av
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.loopback import QuietHandler, local_server
from tests.support.media_samples import voice
from tests.support.server import PICTURE, ROOT, Server, pixels, post
from warmtalk.config.models import Preset
from warmtalk.config.settings import FORM_OPTIONS

TOKEN = "a-token-for-tests"
IMAGE = torch.from_numpy(np.array(Image.open(PICTURE).convert("RGB")))[None] / 255
FILE_TYPES = ("IMAGE", "AUDIO", "VIDEO")


class Cancelled(Exception):
    pass


@dataclass
class VideoFromFile:
    path: str

    def get_stream_source(self):
        return self.path

    def get_dimensions(self):
        with av.open(self.path) as file:
            return file.streams.video[0].width, file.streams.video[0].height

    def get_duration(self):
        with av.open(self.path) as file:
            return file.duration / av.time_base


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_folder):
    with Server(tmp_path_factory.mktemp("comfyui"), token=TOKEN, weights=str(tiny_folder)) as server:
        yield server


@pytest.fixture
def comfy(server, monkeypatch, tmp_path):
    """`nodes` by name, the `progress` that they showed, and `cancel_when`, which presses Cancel."""
    comfy = SimpleNamespace(progress=[], cancel_when=lambda: False)

    def check_cancel():
        if comfy.cancel_when():
            raise Cancelled

    modules = {
        "folder_paths": {"get_temp_directory": lambda: str(tmp_path / "temp")},
        "comfy.model_management": {"throw_exception_if_processing_interrupted": check_cancel},
        "comfy.utils": {"ProgressBar": lambda total: SimpleNamespace(update_absolute=comfy.progress.append)},
        "comfy_api.input_impl": {"VideoFromFile": VideoFromFile},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    monkeypatch.setenv("WARMTALK_SERVER", server.url)
    monkeypatch.setenv("WARMTALK_TOKEN", TOKEN)
    comfy.nodes = importlib.import_module("integrations.comfyui").NODE_CLASS_MAPPINGS
    yield comfy
    for name in [name for name in sys.modules if name.startswith("integrations.comfyui")]:
        del sys.modules[name]


def audio(seconds=0.6):
    mono = torch.from_numpy(voice(seconds, 22_050)).float()
    return {"waveform": torch.stack([mono, mono / 2])[None], "sample_rate": 22_050}


def widgets(node):
    return {name: spec[1] for name, spec in node.INPUT_TYPES()["required"].items() if spec[0] not in FILE_TYPES}


def run(node, **inputs):
    """As ComfyUI calls a node. Returns the video's bytes."""
    defaults = {name: options["default"] for name, options in widgets(node).items()}
    (video,) = getattr(node(), node.FUNCTION)(**defaults | {"audio": audio(), "preset": "fast"} | inputs)
    return Path(video.path).read_bytes()


def newest_job(server):
    return server.http.get("/v1/videos").json()["data"][0]


def stored_input(server, variant, to):
    to.write_bytes(server.http.get(f"/v1/videos/{newest_job(server)['id']}/content?variant={variant}").content)
    return to


def write_clip(path, frames):
    with av.open(path, "w") as file:
        stream = file.add_stream("h264", rate=25, width=96, height=64)
        for _ in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.open(PICTURE).convert("RGB").resize((96, 64)))))
        file.mux(stream.encode())
    return str(path)


def test_a_picture_and_audio_reach_the_server_whole_and_come_back_as_its_video(comfy, server, tmp_path, caplog):
    video = run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, prompt="Une femme chante à Noël.", seed=7)

    job = newest_job(server)
    assert video == server.video(job["id"])
    assert (job["prompt"], job["settings"]["seed"], len(pixels(video))) == ("Une femme chante à Noël.", 7, 15)
    assert comfy.progress == sorted(comfy.progress) and comfy.progress[-1] == 100
    assert job["notes"] and all(note in caplog.text for note in job["notes"])
    sent = Image.open(stored_input(server, "source", tmp_path / "sent.png"))
    assert np.array_equal(sent, Image.open(PICTURE).convert("RGB"))
    with av.open(stored_input(server, "audio", tmp_path / "sent.wav")) as file:
        samples = np.hstack([frame.to_ndarray() for frame in file.decode(audio=0)]).reshape(-1, 2).T
    np.testing.assert_allclose(samples / 32768, audio()["waveform"][0], atol=1 / 32768)


def test_a_dub_sends_the_loaded_file_and_keeps_its_size(comfy, server, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", frames=15)
    video = run(comfy.nodes["WarmtalkDub"], video=VideoFromFile(clip), boxes="30,10,60,46")
    assert newest_job(server)["settings"]["region"] == "face"
    assert stored_input(server, "source", tmp_path / "sent").read_bytes() == Path(clip).read_bytes()
    assert pixels(video).shape == (15, 64, 96, 3)


def test_a_trimmed_video_is_sent_trimmed(comfy, tmp_path):
    whole, part = write_clip(tmp_path / "whole.mp4", frames=10), write_clip(tmp_path / "part.mp4", frames=5)
    video = VideoFromFile(whole)
    video.get_duration, video.save_to = VideoFromFile(part).get_duration, lambda path: shutil.copy(part, path)
    with sys.modules["integrations.comfyui.uploads"].video_upload(video) as (_, file):
        assert file.read() == Path(part).read_bytes()


def test_cancel_cancels_the_job(comfy, server):
    comfy.cancel_when = lambda: newest_job(server)["status"] == "in_progress"
    with pytest.raises(Cancelled):
        run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, audio=audio(60))
    assert server.ended(newest_job(server)["id"])["status"] == "cancelled"


def test_a_job_cancelled_on_the_server_gives_no_video(comfy, server):
    comfy.cancel_when = lambda: server.cancel(newest_job(server)["id"]) is None
    with pytest.raises(Exception, match="cancelled on the server"):
        run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, audio=audio(60))


@pytest.mark.soak
def test_a_node_waits_for_a_server_that_restarts(comfy, server):
    def stop_once():
        comfy.cancel_when = lambda: False
        server.stop()
        restart.start()

    comfy.cancel_when, restart = stop_once, threading.Timer(1, server.start)
    video = run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, audio=audio(4))
    restart.join()
    assert len(pixels(video)) == 100


def test_a_refusal_is_the_servers_own_sentence(comfy, server):
    with pytest.raises(Exception, match="size") as refusal:
        run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, size="33x33")
    assert str(refusal.value) == post(server.http, size="33x33").json()["error"]["message"]


@pytest.mark.parametrize(
    ("inputs", "token", "message"),
    [
        ({"image": torch.cat([IMAGE, IMAGE])}, TOKEN, "image input is a batch of 2"),
        ({"image": IMAGE * torch.nan}, TOKEN, "image input has values that are not finite"),
        ({"image": IMAGE[..., :1], "size": "33x33"}, TOKEN, "size"),  # a grey picture gets as far as the server
        ({"image": IMAGE, "audio": None}, TOKEN, "audio input is empty"),
        ({"image": IMAGE}, "", "Set WARMTALK_TOKEN in ComfyUI's environment"),
    ],
)
def test_other_errors_name_their_cause(comfy, monkeypatch, inputs, token, message):
    monkeypatch.setenv("WARMTALK_TOKEN", token)
    with pytest.raises(Exception, match=message):
        run(comfy.nodes["WarmtalkTalkingVideo"], **inputs)


def test_a_wrong_token_is_named_though_the_upload_is_large(comfy, monkeypatch):
    monkeypatch.setenv("WARMTALK_TOKEN", "another-token-for-tests")
    long = {"waveform": torch.zeros(1, 2, 10_000_000), "sample_rate": 48_000}
    with pytest.raises(Exception, match="Set WARMTALK_TOKEN"):
        run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, audio=long)


@pytest.mark.parametrize("token", [f"“{TOKEN}”", f"{TOKEN}\nmore"])
def test_a_token_that_was_pasted_badly_is_named_and_not_shown(comfy, monkeypatch, token):
    monkeypatch.setenv("WARMTALK_TOKEN", token)
    with pytest.raises(Exception, match="WARMTALK_TOKEN") as error:
        run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE)
    assert TOKEN not in str(error.value)


def test_an_address_with_a_wrong_path_is_named(comfy, server, monkeypatch):
    monkeypatch.setenv("WARMTALK_SERVER", f"{server.url}/v1")
    with pytest.raises(Exception, match=r"WARMTALK_SERVER.*/v1/v1/videos"):
        run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE)


class LoginPage(QuietHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"<html>Log in</html>")


def test_another_programs_page_is_named(comfy, monkeypatch):
    with local_server(LoginPage) as address:
        monkeypatch.setenv("WARMTALK_SERVER", address)
        with pytest.raises(Exception, match="Is it a warmtalk server"):
            run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE)


@pytest.mark.parametrize("variable", ["http_proxy", "NETRC"])
def test_settings_for_downloading_models_do_not_divert_a_request(comfy, monkeypatch, tmp_path, variable):
    (netrc := tmp_path / "netrc").write_text("default login me password secret\n")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with local_server(LoginPage) as proxy:
        monkeypatch.setenv("http_proxy", "")
        monkeypatch.setenv(variable, proxy if variable == "http_proxy" else str(netrc))
        with pytest.raises(Exception, match="size"):  # which only our server says, and only with the token
            run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE, size="33x33")


def test_a_server_that_is_down_is_named(comfy, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WARMTALK_SERVER", address := f"127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(Exception, match=f"No warmtalk server answers at http://{address}"):
            run(comfy.nodes["WarmtalkTalkingVideo"], image=IMAGE)


def test_a_workflow_holds_only_the_servers_settings_and_each_node_has_an_example(comfy):
    examples = (ROOT / "integrations/comfyui/example_workflows").glob("*.json")
    saved = {node["type"]: node for path in examples for node in json.loads(path.read_text())["nodes"]}
    for name, node in comfy.nodes.items():
        assert set(widgets(node)) <= set(FORM_OPTIONS)
        assert set(node.INPUT_TYPES()["required"]["preset"][0]) == set(get_args(Preset))
        values = [value for value in saved[name]["widgets_values"] if value != "fixed"]  # the seed's own control
        assert values == [options["default"] for options in widgets(node).values()]
