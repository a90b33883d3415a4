"""Chromium calls the Pipecat example over WebRTC, on loopback and with no ICE server. OpenAI's voice is a tone."""

import asyncio
import runpy
import shutil

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from pipecat.runner.types import SmallWebRTCRunnerArguments
from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection
from playwright.async_api import async_playwright

from support import EXAMPLES, PATIENCE, PICTURE, speech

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
    const canvas = new OffscreenCanvas(4, 4).getContext("2d");
    canvas.drawImage(video, 0, 0, 4, 4);
    const sound = [...(await peer.getStats()).values()].find(it => it.type == "inbound-rtp" && it.kind == "audio");
    return [[video.videoWidth, video.videoHeight], canvas.getImageData(0, 0, 4, 4).data.join(), sound?.audioLevel ?? 0];
}"""


@pytest.fixture
async def voice_server(monkeypatch):
    async def speak(_):
        return web.Response(body=speech(4))

    async def blank_page(_):
        return web.Response(text="<body>", content_type="text/html")

    app = web.Application()
    app.add_routes([web.post("/audio/speech", speak), web.get("/", blank_page)])
    async with LocalServer(app) as local:
        monkeypatch.setenv("OPENAI_BASE_URL", str(local.make_url("/")))
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield str(local.make_url("/"))


async def test_a_browser_sees_the_examples_face_move_while_it_speaks(server, voice_server, monkeypatch, tmp_path):
    monkeypatch.setattr("aioice.ice.get_host_addresses", lambda **_: ["127.0.0.1"])  # which it would leave out
    monkeypatch.chdir(tmp_path)
    shutil.copy(PICTURE, "face.png")
    bot = runpy.run_path(EXAMPLES / "pipecat_bot.py")["bot"]

    async with asyncio.timeout(PATIENCE), async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = await browser.new_page()
        await page.goto(voice_server)
        connection = SmallWebRTCConnection(ice_servers=[])
        await connection.initialize(**await page.evaluate(OFFER))
        await page.evaluate("answer => peer.setRemoteDescription(answer)", connection.get_answer())
        running = asyncio.create_task(bot(SmallWebRTCRunnerArguments(webrtc_connection=connection)))

        seen_during_speech = set()
        while len(seen_during_speech) < 5:
            size, pixels, loudness = await page.evaluate(LOOK)
            if loudness > 0.1 and size == [720, 416]:
                seen_during_speech.add(pixels)
        assert len(server.sessions()) == 1

        await page.evaluate("peer.close()")
        await running  # hanging up ends the bot
