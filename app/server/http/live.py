"""/v1/live: one session on one WebSocket. docs/reference/live.md has the protocol, and each of its limits."""

import asyncio
import base64
import math
import struct
import time
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

from anyio import to_thread
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from starlette.types import Scope

from app.server.jobs.commands import Text
from app.server.jobs.disk import DISK_ERRORS, describe_disk_error
from app.server.jobs.queue import NoWorkerError
from app.server.service import Service
from app.server.session import Session, SessionEnded, SessionError, SessionEvent, SessionNote, SessionOptions
from app.server.workers.messages import SessionFormat, SessionFrame, SessionReady, SessionWindow
from warmtalk.config.settings import FPS, SAMPLE_RATE, Settings, override_settings
from warmtalk.errors import InputError
from warmtalk.media.speech_queue import check_sample_rate
from warmtalk.media.utterances import Interrupted, SpeechEnded, SpeechStarted

LIVE_PATH = "/v1/live"
SUBPROTOCOL, TOKEN_PREFIX = "warmtalk", "bearer."
MAX_FRAME_BYTES = 2**25  # a picture of 25 MB, in base64
MAX_UNSENT_BYTES = 2**28  # of video, for a client that reads too slowly
MAX_UNSENT_EVENTS = 10_000
WATCH_SECONDS = 0.25  # between checks of a session's limits
FRAME_HEADER = struct.Struct("<IHH")  # its index, its samples of speech, and flags: 1 for a keyframe

router = APIRouter()


class _Frame(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Start(_Frame):
    type: Literal["start"]
    image: str
    sample_rate: int = SAMPLE_RATE
    idle: bool = True
    format: SessionFormat = "mp4"
    record: bool = True
    key: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    settings: dict[str, Any] = {}


class _Text(_Frame):
    type: Literal["text"]
    text: str


class _Control(_Frame):
    type: Literal["flush", "interrupt", "end"]


_TextFrame = _Start | _Text | _Control
_FRAMES: TypeAdapter[_TextFrame] = TypeAdapter(Annotated[_TextFrame, Field(discriminator="type")])


def offered_token(scope: Scope) -> str | None:
    """A browser cannot set a WebSocket's headers, so another site's page names the token as a subprotocol."""
    offers = scope.get("subprotocols", ())
    return next((each.removeprefix(TOKEN_PREFIX) for each in offers if each.startswith(TOKEN_PREFIX)), None)


@router.websocket(LIVE_PATH)
async def live(websocket: WebSocket) -> None:
    await websocket.accept(SUBPROTOCOL if SUBPROTOCOL in websocket.scope["subprotocols"] else None)
    with suppress(WebSocketDisconnect, TimeoutError):
        await _Connection(websocket, websocket.app.state.service).serve()


class _Stopping(NamedTuple):
    seconds: float


class _Connection:
    def __init__(self, websocket: WebSocket, service: Service) -> None:
        self._websocket, self._service, self._serving = websocket, service, service.serving
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[SessionEvent | _Stopping] = asyncio.Queue()
        self._session = Session(service, self._deliver)
        self._is_ready, self._unsent_bytes, self._frames_made = False, 0, 0
        self._last_speech = time.monotonic()

    async def serve(self) -> None:
        if refusal := await self._open():
            self._service.metrics.refusals.labels(refusal.code).inc()
            await self._send_error(refusal)
        else:
            tasks = [asyncio.create_task(each()) for each in (self._take_commands, self._watch_limits)]
            error = SessionError("disconnected", "The client went away, or stopped reading.")
            try:
                await self._send_events()
            finally:
                for task in tasks:
                    task.cancel()
                self._stop(error)
        async with asyncio.timeout(self._serving.upload_stall_seconds):
            await self._websocket.close()

    async def _open(self) -> SessionError | None:
        seconds = self._serving.upload_stall_seconds
        try:
            start = await asyncio.wait_for(self._receive(), seconds)
            if not isinstance(start, _Start):
                raise InputError("The first frame must be start.")
            await to_thread.run_sync(self._open_session, start, limiter=self._websocket.app.state.submission_threads)
        except TimeoutError:
            return SessionError("timeout", f"No start frame arrived within {seconds:g} s.")
        except InputError as error:
            return SessionError("invalid_input", str(error), error.field)
        except NoWorkerError as error:
            return SessionError("no_worker", str(error))
        except DISK_ERRORS as error:
            return SessionError("disk_error", describe_disk_error(error))
        return None

    def _open_session(self, start: _Start) -> None:
        try:
            picture = base64.b64decode("".join(start.image.split()), validate=True)
        except ValueError as error:
            raise InputError("image must be a picture's file in base64.") from error
        check_sample_rate(start.sample_rate)
        settings = override_settings(Settings(preset=self._serving.live_preset), start.settings)
        options = SessionOptions(start.sample_rate, start.idle, start.format, start.record, start.key)
        self._session.open(picture, settings, options)

    async def _receive(self) -> bytes | _TextFrame:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"])
        if message.get("text") is None:
            return message["bytes"]
        try:
            return _FRAMES.validate_json(message["text"])
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "A text frame must be JSON with a type"
            field = next((f"{name!s:.80}" for name in problem["loc"][1:]), None)  # after the frame's type
            raise InputError(f"{where:.80}: {problem['msg']:.200}.", field) from error

    async def _take_commands(self) -> None:
        while True:
            try:
                match frame := await self._receive():
                    case _Start():
                        raise InputError("start may be sent only once.")
                    case _Text():
                        self._session.commands.put(Text(frame.text))
                    case _Control():
                        self._session.commands.put(frame.type)
                    case bytes():
                        self._session.commands.put(frame)
            except InputError as error:
                return self._stop(SessionError("invalid_input", str(error)))
            except WebSocketDisconnect as closed:
                is_ours = closed.code == status.WS_1012_SERVICE_RESTART
                cause = "The server was stopped." if is_ours else "The client went away."
                return self._stop(SessionError("disconnected", cause))

    async def _watch_limits(self) -> NoReturn:
        silence, minutes = self._serving.live_silence_seconds, self._serving.live_minutes
        is_warned = False
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if (stops_at := self._service.status.stops_at) and not is_warned:
                self._events.put_nowait(_Stopping(max(0, math.floor(stops_at - time.monotonic()))))
                is_warned = True
            is_silent = time.monotonic() - self._last_speech > silence
            if self._session.is_stopping:
                self._stop(None)
            elif is_silent and not self._is_ready:
                self._stop(SessionError("no_worker", f"No worker became free within {silence:g} s."))
            elif is_silent:
                self._stop(SessionError("timeout", f"There was no speech for {silence:g} s."))
            elif self._frames_made / FPS >= 60 * minutes:
                self._stop(SessionError("too_long", f"The session reached its limit of {minutes:g} minutes."))
            elif self._unsent_bytes > MAX_UNSENT_BYTES or self._events.qsize() > MAX_UNSENT_EVENTS:
                self._stop(SessionError("too_slow", "The client reads more slowly than the video is made."))

    def _stop(self, error: SessionError | None) -> None:
        self._loop.run_in_executor(None, self._session.stop, error)  # it may write to the disk

    def _deliver(self, event: SessionEvent) -> None:
        with suppress(RuntimeError):  # the loop has closed, as the server stops
            self._loop.call_soon_threadsafe(self._on_event, event)

    def _on_event(self, event: SessionEvent) -> None:
        if isinstance(event, SessionReady):
            self._is_ready, self._last_speech = True, time.monotonic()
        elif isinstance(event, SessionWindow | SessionFrame):
            self._unsent_bytes += _video_bytes(event)
            self._frames_made += event.frames if isinstance(event, SessionWindow) else 1
            if event.audible:
                self._last_speech = time.monotonic()
        self._events.put_nowait(event)

    async def _send_events(self) -> None:
        job, windows = self._session.job, count()
        while True:
            match event := await self._events.get():
                case SessionReady():
                    size, seconds = str(job.settings.video_size), self._session.window_seconds
                    await self._send("ready", id=job.id, size=size, fps=FPS, window_seconds=seconds, notes=job.notes)
                case SessionFrame(index, (picture, keyframe, sound), speech_samples):
                    await self._send_video(FRAME_HEADER.pack(index, speech_samples, keyframe) + sound + picture, event)
                case SessionWindow(fragment, frames, speech_seconds, seconds):
                    await self._send_video(fragment, event)
                    if frames:
                        fields = {"seconds": round(seconds, 3), "speech_seconds": speech_seconds}
                        await self._send("window", index=next(windows), **fields)
                case SpeechStarted(utterance, frame):
                    await self._send("speech_started", utterance=utterance, frame=frame)
                case SpeechEnded():
                    await self._send("speech_ended", **vars(event))
                case Interrupted(frame):
                    await self._send("interrupted", frame=frame)
                case SessionNote(message):
                    await self._send("note", message=message)
                case _Stopping(seconds):
                    await self._send("stopping", seconds=seconds)
                case SessionError():
                    await self._send_error(event)
                case SessionEnded():
                    return await self._send("ended", id=event.job_id)

    async def _send_video(self, data: bytes, event: SessionWindow | SessionFrame) -> None:
        async with asyncio.timeout(self._serving.upload_stall_seconds):
            await self._websocket.send_bytes(data)
        self._unsent_bytes -= _video_bytes(event)

    async def _send_error(self, error: SessionError) -> None:
        param = "image" if error.field == "source" else error.field
        await self._send("error", code=error.code, message=error.message, param=param)

    async def _send(self, kind: str, **fields: object) -> None:
        async with asyncio.timeout(self._serving.upload_stall_seconds):
            await self._websocket.send_json({"type": kind, **fields})


def _video_bytes(event: SessionWindow | SessionFrame) -> int:
    return len(event.fragment if isinstance(event, SessionWindow) else event.encoded.picture)
