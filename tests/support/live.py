"""A client of /v1/live, and a speech server that streams."""

import base64
import json
import struct
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import av
import numpy as np
from websockets.sync.client import connect

from tests.support.loopback import QuietHandler, local_server
from tests.support.media_samples import voice
from tests.support.server import PATIENCE, PICTURE
from tests.support.speech import pcm

FLASHTALK = {"model": "flashtalk", "sizes": ["16x16"], "window": 33}
WINDOW_FRAMES, WINDOW_SECONDS = 28, 1.12
START = {"type": "start", "image": base64.b64encode(PICTURE.read_bytes()).decode(), "idle": False}


def speech_for(windows, rate=16_000):
    return pcm(voice(windows * WINDOW_SECONDS, rate))


def open_socket(server, headers=None, path="/v1/live", **options):
    headers = {"Authorization": f"Bearer {server.token}"} if headers is None else headers
    url = f"ws://127.0.0.1:{server.port}{path}"
    return connect(url, additional_headers=headers, proxy=None, max_size=None, open_timeout=PATIENCE, **options)


class LiveClient:
    def __init__(self, socket):
        self.socket, self.stream, self.messages = socket, b"", []

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind} | fields))

    def receive(self):
        while isinstance(frame := self.socket.recv(PATIENCE), bytes):
            self.stream += frame
        return json.loads(frame)

    def next(self, *kinds):
        """The next message of one of those types. Any other error fails the test."""
        while True:
            self.messages.append(message := self.receive())
            if message["type"] in kinds:
                return message
            assert message["type"] not in ("error", "ended"), message

    def end(self):
        """Returns the recording's id."""
        self.send("end")
        return self.next("ended")["id"]

    def of_type(self, kind):
        return [message for message in self.messages if message["type"] == kind]

    @property
    def windows(self):
        return self.of_type("window")


class FramesClient(LiveClient):
    """For the format `frames`. Each frame is also a message, of type "frame"."""

    def __init__(self, socket, sample_rate=16_000):
        super().__init__(socket)
        self._picture_at = 8 + 2 * sample_rate // 25

    def receive(self):
        message, now = self.socket.recv(PATIENCE), time.monotonic()
        if isinstance(message, str):
            return json.loads(message) | {"at": now}
        index, speech_samples, flags = struct.unpack_from("<IHH", message)
        sound, picture = message[8 : self._picture_at], message[self._picture_at :]
        fields = {"index": index, "keyframe": flags == 1, "sound": sound, "picture": picture}
        return {"type": "frame", "at": now, "speech": sound[: 2 * speech_samples]} | fields

    @property
    def frames(self):
        return self.of_type("frame")

    def pixels(self):
        """Each access unit gives its picture at once."""
        decoder = av.CodecContext.create("h264", "r")
        decoded = [decoder.decode(av.Packet(frame["picture"])) for frame in self.frames]
        return np.stack([picture.to_ndarray(format="rgb24") for (picture,) in decoded])


@contextmanager
def session(server, options=None, **start):
    with open_socket(server, **options or {}) as socket:
        socket.send(json.dumps(START | start))
        is_frames = start.get("format") == "frames"
        yield FramesClient(socket, start.get("sample_rate", 16_000)) if is_frames else LiveClient(socket)


@contextmanager
def streaming_speech_server():
    """Speaks a sentence as 1.32 s of PCM at 24 kHz. If it has the word "wait", 1 s more follows once `go_on` is set."""

    class Handler(QuietHandler):
        def do_POST(self):
            server.asked.append(request := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if "unspeakable" in request["input"]:
                return self.send_error(400)
            with suppress(ConnectionError):
                self.send_response(200)
                self.send_header("Content-Type", "audio/pcm")
                self.end_headers()
                self.wfile.write(pcm(voice(0.32, 24_000)))
                self.wfile.write(pcm(voice(1, 24_000)))
                if "wait" in request["input"]:
                    server.go_on.wait()
                    self.wfile.write(pcm(voice(1, 24_000)))
            return None

    with local_server(Handler) as url:
        yield (server := SimpleNamespace(url=url, asked=[], go_on=threading.Event()))
        server.go_on.set()
