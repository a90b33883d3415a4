"""Chromium calls the Pipecat example over WebRTC, on loopback and with no ICE server. OpenAI's voice is a tone."""

import asyncio
import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from urllib.error import URLError
from urllib.request import urlopen

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from pipecat.runner.types import SmallWebRTCRunnerArguments
from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection
from playwright.async_api import async_playwright

from support import EXAMPLES, PATIENCE, PICTURE, speech, wait_for, warnings
from warmtalk_agents import Avatar

CHROMIUM_FLAGS = [
    "--allow-loopback-in-peer-connection",
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--autoplay-policy=no-user-gesture-required",
]
OFFER = """async () => {
    await navigator.mediaDevices.getUserMedia({audio: true});  // without the permission, loopback is not offered
    window.peer = new RTCPeerConnection({iceServers: []});
    peer.createDataChannel("chat");
    const tracks = ["audio", "video"].map(kind => peer.addTransceiver(kind).receiver.track);
    window.video = Object.assign(document.createElement("video"), {srcObject: new MediaStream(tracks), autoplay: true});
    document.body.append(video);
    await peer.setLocalDescription();
    while (peer.iceGatheringState != "complete") await new Promise(resolve => setTimeout(resolve, 20));
    return peer.localDescription.toJSON();
}"""
LOOK = """async () => {
    const canvas = new OffscreenCanvas(16, 16).getContext("2d");
    canvas.drawImage(video, 0, 0, 16, 16);
    const pixels = [...canvas.getImageData(0, 0, 16, 16).data];
    const sound = [...(await peer.getStats()).values()].find(it => it.type == "inbound-rtp" && it.kind == "audio");
    return [[video.videoWidth, video.videoHeight], pixels, sound?.audioLevel ?? 0];
}"""


@pytest.fixture
async def voice_server(monkeypatch):
    async def speak(_):
        return web.Response(body=speech(60))

    async def blank_page(_):
        return web.Response(text="<body>", content_type="text/html")

    app = web.Application()
    app.add_routes([web.post("/audio/speech", speak), web.get("/", blank_page)])
    async with LocalServer(app) as local:
        monkeypatch.setenv("OPENAI_BASE_URL", str(local.make_url("/")))
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield str(local.make_url("/"))


def normalised(picture):
    """The dot product of two is their correlation."""
    centred = picture.ravel() - picture.mean()
    return centred / (np.linalg.norm(centred) or 1)


@pytest.fixture
def pictures(monkeypatch):
    """Those that the server sent with speech. The example's avatar also gets the patience for a busy machine."""
    pictures, play = [], Avatar._play

    def record(avatar, frame):
        if frame.speech:
            pictures.append(normalised(frame.picture))
        play(avatar, frame)

    monkeypatch.setattr(Avatar, "_play", record)
    monkeypatch.setitem(Avatar.__init__.__kwdefaults__, "timeout", PATIENCE)
    return pictures


async def recognise(page, pictures, count):
    """Wait until the browser has shown that many of the pictures, while it plays sound."""
    recognised = set()
    while len(recognised) < count:
        await asyncio.sleep(0.04)
        size, pixels, loudness = await page.evaluate(LOOK)
        if loudness > 0.1 and size == [720, 416]:
            likeness = np.array(pictures) @ normalised(np.reshape(pixels, (-1, 4))[:, :3])
            if max(likeness) > 0.99:
                recognised.add(np.argmax(likeness))


async def test_a_browser_sees_the_examples_face_speak(server, voice_server, pictures, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("aioice.ice.get_host_addresses", lambda **_: ["127.0.0.1"])  # which it would leave out
    monkeypatch.chdir(tmp_path)
    shutil.copy(PICTURE, "face.png")
    bot = runpy.run_path(EXAMPLES / "pipecat_bot.py")["bot"]

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = await browser.new_page()
        await page.goto(voice_server)
        connection = SmallWebRTCConnection(ice_servers=[])
        await connection.initialize(**await page.evaluate(OFFER))
        await page.evaluate("answer => peer.setRemoteDescription(answer)", connection.get_answer())
        running = asyncio.create_task(bot(SmallWebRTCRunnerArguments(webrtc_connection=connection)))

        try:
            await asyncio.wait_for(recognise(page, pictures, count=10), PATIENCE)
            assert len(server.sessions()) == 1 and not warnings(caplog)
        finally:
            await page.evaluate("peer.close()")
            await asyncio.wait_for(running, PATIENCE)  # hanging up ends the bot


def test_the_example_runs_as_its_docstring_says(tmp_path):
    command = [sys.executable, EXAMPLES / "pipecat_bot.py", "-t", "webrtc", "--host", "127.0.0.1", "--port", "7861"]

    def page():
        assert process.poll() is None
        with suppress(URLError), urlopen("http://127.0.0.1:7861") as answer:
            return answer.read()

    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            assert b"<html" in wait_for(page)
        finally:
            process.terminate()
