"""A client of a server's /v1/live, in the `frames` format."""

import asyncio
import base64
import json
import os
import struct
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import av
import numpy as np
from websockets.asyncio import client as websocket
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

DEFAULT_URL = "http://127.0.0.1:7860"
THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
FPS = 25
SAMPLE_BYTES = 2
FRAME_HEADER = struct.Struct("<IHH")  # index, speech samples, flags

Image = bytes | str | os.PathLike[str]  # a picture's file, or its path


class LiveError(Exception):
    """The session was refused, or has failed. `code` is the server's, or `connection` if the server gave none."""

    def __init__(self, message: str, code: str = "connection") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Frame:
    index: int
    picture: np.ndarray  # [height, width, 3], 8-bit RGB
    sound: bytes  # 40 ms, 16-bit mono
    speech_samples: int

    @property
    def speech(self) -> bytes:
        """The sound without the silence that the server put after it."""
        return self.sound[: self.speech_samples * SAMPLE_BYTES]


@dataclass(frozen=True)
class SpeechStarted:
    utterance: int
    frame: int


@dataclass(frozen=True)
class SpeechEnded:
    utterance: int
    frame: int
    seconds: float  # how much of the utterance was sent
    interrupted: bool


@dataclass(frozen=True)
class Interrupted:
    frame: int


@dataclass(frozen=True)
class Note:
    message: str


@dataclass(frozen=True)
class TextFailed:
    message: str


@dataclass(frozen=True)
class Stopping:
    seconds: float


Event = Frame | SpeechStarted | SpeechEnded | Interrupted | Note | TextFailed | Stopping

_EVENT_TYPES: dict[str, Any] = {
    "speech_started": SpeechStarted,
    "speech_ended": SpeechEnded,
    "interrupted": Interrupted,
    "note": Note,
    "error": TextFailed,  # any other error is raised
    "stopping": Stopping,
}


class LiveClient:
    """One session; iterate it for frames and events. The methods that send never block, and keep their order."""

    id: str
    size: tuple[int, int]  # width, height
    notes: list[str]  # on the picture and the settings

    def __init__(self, socket: websocket.ClientConnection, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self._socket = socket
        self._outbox: asyncio.Queue[bytes | str] = asyncio.Queue()
        self._decoder = av.CodecContext.create("h264", "r")
        self._decoder.thread_count = 1  # more threads would hold frames back

    def speak(self, pcm: bytes) -> None:
        """Add 16-bit mono samples to the current utterance."""
        piece = 2**20  # well under the server's limit on a message
        for start in range(0, len(pcm), piece):
            self._outbox.put_nowait(bytes(pcm[start : start + piece]))

    def say(self, text: str) -> None:
        """An utterance in the server's own voice."""
        self._send("text", text=text)

    def flush(self) -> None:
        """End the current utterance."""
        self._send("flush")

    def interrupt(self) -> None:
        """Drop all speech that the server has not sent back yet. `Interrupted` answers it."""
        self._send("interrupt")

    def end(self) -> None:
        """Let the remaining speech play, and then end the iteration."""
        self._send("end")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while True:
            message = await self._receive()
            if isinstance(message, bytes):
                return self._decode(message)
            if message["type"] == "ended":
                raise StopAsyncIteration
            if event_type := _EVENT_TYPES.get(message["type"]):
                return event_type(**{field.name: message[field.name] for field in fields(event_type)})

    def _send(self, kind: str, **values: object) -> None:
        self._outbox.put_nowait(json.dumps({"type": kind, **values}))

    async def _send_forever(self) -> None:
        with suppress(ConnectionClosed):  # the receiving side reports it
            while True:
                await self._socket.send(await self._outbox.get())

    async def _start(self, **values: object) -> None:
        self._send("start", format="frames", sample_rate=self.sample_rate, **values)
        while isinstance(ready := await self._receive(), bytes) or ready["type"] != "ready":
            pass
        width, height = map(int, ready["size"].split("x"))
        self.id, self.size, self.notes = ready["id"], (width, height), ready["notes"]

    async def _receive(self) -> bytes | dict[str, Any]:
        try:
            data = await self._socket.recv()
        except ConnectionClosed as error:
            raise LiveError(f"The connection to the server was lost: {error}.") from error
        if isinstance(data, bytes):
            return data
        message = json.loads(data)
        if message["type"] == "error" and message["code"] != "text_failed":
            raise LiveError(message["message"], message["code"])
        return message

    def _decode(self, message: bytes) -> Frame:
        index, speech_samples, _ = FRAME_HEADER.unpack_from(message)
        sound_end = FRAME_HEADER.size + SAMPLE_BYTES * self.sample_rate // FPS
        (decoded,) = self._decoder.decode(av.Packet(message[sound_end:]))
        picture = decoded.to_ndarray(format="rgb24", src_colorspace="ITU709")
        return Frame(index, picture, message[FRAME_HEADER.size : sound_end], speech_samples)


@asynccontextmanager
async def connect(
    image: Image,
    *,
    url: str | None = None,
    token: str | None = None,
    sample_rate: int = 24_000,
    idle: bool = True,
    record: bool = False,
    key: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> AsyncIterator[LiveClient]:
    """Start a session, and wait until it is ready. `url` and `token` default to WARMTALK_SERVER and WARMTALK_TOKEN."""
    start = {"image": base64.b64encode(read_image(image)).decode(), "idle": idle, "record": record}
    start |= {"settings": dict(settings or {})} | ({"key": key} if key else {})
    url = url or os.environ.get("WARMTALK_SERVER") or DEFAULT_URL
    socket = await _open_socket(url, os.environ.get("WARMTALK_TOKEN") if token is None else token)
    client = LiveClient(socket, sample_rate)
    sender = asyncio.create_task(client._send_forever())
    try:
        await client._start(**start)
        yield client
    finally:
        sender.cancel()
        await socket.close()


def read_image(image: Image) -> bytes:
    return image if isinstance(image, bytes) else Path(image).read_bytes()


async def _open_socket(url: str, token: str | None) -> websocket.ClientConnection:
    scheme, _, address = url.strip().rpartition("://")
    endpoint = f"{'wss' if scheme in ('https', 'wss') else 'ws'}://{address.rstrip('/')}/v1/live"
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        # A proxy that is set for the agent's models must not get this machine's own requests.
        proxy: Literal[True] | None = None if urlsplit(endpoint).hostname in THIS_MACHINE else True
        return await websocket.connect(
            endpoint, additional_headers=headers, proxy=proxy, compression=None, max_size=None, close_timeout=1
        )
    except InvalidStatus as error:
        if error.response.status_code == 401:
            raise LiveError(f"The token for {url} is missing or wrong: set WARMTALK_TOKEN.", "invalid_token") from error
        raise LiveError(f"{url} refused the connection with HTTP {error.response.status_code}.") from error
    except (OSError, ValueError, WebSocketException) as error:
        raise LiveError(f"No warmtalk server answers at {url}: {error}") from error
