"""What every adapter needs: speech goes in, and comes out in step with a face, or alone if there is none."""

import asyncio
import logging
import time
import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Generic, Self, TypeVar

import av
import numpy as np

from warmtalk_agents.client import (
    FPS,
    SAMPLE_BYTES,
    Event,
    Frame,
    Image,
    Interrupted,
    LiveClient,
    LiveError,
    Stopping,
    connect,
    read_image,
)

log = logging.getLogger("warmtalk_agents")

Marker = TypeVar("Marker")

MAX_BACKLOG_SECONDS = 0.06  # room for a network's jitter
HANG_UP_SECONDS = 2  # for the server to end the session, before the connection is just closed


class Avatar(Generic[Marker]):
    """Iterate it for pictures (RGB arrays), speech (bytes, 40 ms at most) and the caller's own markers.

    Speech is kept until the server has sent it back. So if the server is lost, or is silent for `timeout` seconds, the
    rest is yielded from here, and the agent keeps its voice. A new session's face speaks from the next utterance.
    """

    def __init__(
        self,
        image: Image,
        *,
        url: str | None = None,
        token: str | None = None,
        sample_rate: int = 24_000,
        record: bool = False,
        settings: Mapping[str, object] | None = None,
        timeout: float = 5.0,
    ) -> None:
        self.sample_rate = sample_rate
        self.size: tuple[int, int] | None = None  # known once a session has started
        self._timeout = timeout
        self._connect = partial(
            connect,
            read_image(image),
            url=url,
            token=token,
            sample_rate=sample_rate,
            record=record,
            settings=settings,
            key=str(uuid.uuid4()),  # with which a new session takes the slot of a dead one
        )
        self._session: asyncio.Task[None] | None = None
        self._first_attempt_over = asyncio.Event()
        self._client: LiveClient | None = None
        self._had_frame = False  # in this session
        self._in_utterance = False
        self._utterance_client: LiveClient | None = None  # an utterance that began with no face ends with none
        self._partial_sample = b""
        self._converter: _Converter | None = None
        self._unanswered_interrupts = 0
        self._at_server: deque[bytes | Marker] = deque()
        self._output: asyncio.Queue[np.ndarray | bytes | Marker] = asyncio.Queue()
        self._played_by = 0.0  # when a reader that plays in real time will be through with the output so far

    async def start(self) -> None:
        """Wait up to `timeout` for the face. If it takes longer, it joins in when it is ready."""
        self._ensure_session()
        try:
            await asyncio.wait_for(self._first_attempt_over.wait(), self._timeout)
        except TimeoutError:
            log.warning("The warmtalk server is not ready after %g s. The agent starts without a face.", self._timeout)

    async def aclose(self) -> None:
        """End the session, which frees the server's slot."""
        client, self._client = self._client, None
        if self._session:
            if client:
                client.interrupt()
                client.end()
                await asyncio.wait([self._session], timeout=HANG_UP_SECONDS)
            self._session.cancel()
            await asyncio.wait([self._session])

    def speak(self, pcm: bytes, sample_rate: int, channels: int = 1) -> None:
        """Add 16-bit samples to the current utterance."""
        if not self._in_utterance:
            self._in_utterance, self._utterance_client = True, self._client
            self._ensure_session()
        pcm = self._partial_sample + pcm
        whole = len(pcm) - len(pcm) % (SAMPLE_BYTES * channels)
        pcm, self._partial_sample = pcm[:whole], pcm[whole:]
        if self._converter and self._converter.source != (sample_rate, channels):
            self._drain_converter()
        if pcm and (sample_rate, channels) != (self.sample_rate, 1):
            self._converter = self._converter or _Converter(sample_rate, channels, self.sample_rate)
            pcm = self._converter.convert(pcm)
        self._add_speech(pcm)

    def mark(self, marker: Marker) -> None:
        """Have `marker` yielded once all speech so far has been."""
        if self._at_server:
            self._at_server.append(marker)
        else:
            self._output.put_nowait(marker)

    def flush(self) -> None:
        """End the current utterance."""
        self._drain_converter()
        if self._utterance_client:
            self._utterance_client.flush()
        self._in_utterance, self._utterance_client, self._partial_sample = False, None, b""

    def interrupt(self) -> list[bytes | Marker]:
        """Drop the speech and markers that have not been yielded, and return them in order."""
        if self._client and self._at_server:
            self._client.interrupt()
            self._unanswered_interrupts += 1
        waiting = [self._output.get_nowait() for _ in range(self._output.qsize())]
        dropped = [*(item for item in waiting if not isinstance(item, np.ndarray)), *self._at_server]
        self._at_server.clear()
        self._converter, self._played_by = None, 0.0
        self.flush()
        return dropped

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> np.ndarray | bytes | Marker:
        return await self._output.get()

    def _add_speech(self, pcm: bytes) -> None:
        step = SAMPLE_BYTES * self.sample_rate // FPS
        pieces = [pcm[start : start + step] for start in range(0, len(pcm), step)]
        if self._utterance_client:
            self._utterance_client.speak(pcm)
            self._at_server.extend(pieces)
        else:
            self._play_without_face(pieces)

    def _drain_converter(self) -> None:
        if self._converter:
            self._add_speech(self._converter.finish())
            self._converter = None

    def _ensure_session(self) -> None:
        if self._session is None or self._session.done():
            self._session = asyncio.create_task(self._keep_session())

    async def _keep_session(self) -> None:
        """A working connection that is lost is tried again at once. Any other failure waits for the next utterance."""
        try_again = True
        while try_again:
            self._had_frame = False
            async with AsyncExitStack() as session:  # closing can take a second, so the voice goes on first
                try:
                    await self._relay(await session.enter_async_context(self._connect()))
                    return
                except Exception as error:
                    expected = isinstance(error, LiveError)
                    log.warning("The agent goes on with its voice, but no face. %s", error, exc_info=not expected)
                    try_again = self._had_frame and isinstance(error, LiveError) and error.code == "connection"
                finally:
                    self._continue_without_face()
                    self._first_attempt_over.set()

    async def _relay(self, client: LiveClient) -> None:
        self._client, self.size, self._unanswered_interrupts = client, client.size, 0
        self._first_attempt_over.set()
        log.info("%s", " ".join([f"The face is on, in session {client.id}.", *client.notes]))
        while event := await self._next_event(client):
            match event:
                case Frame():
                    self._had_frame = True
                    self._play(event)
                case Interrupted():
                    self._unanswered_interrupts -= 1
                case Stopping(seconds):
                    log.warning("The warmtalk server is stopping. The face stays for up to %g s.", seconds)

    async def _next_event(self, client: LiveClient) -> Event | None:
        try:
            async with asyncio.timeout(self._timeout):
                return await anext(client, None)
        except TimeoutError:
            raise LiveError(f"The server has sent nothing for {self._timeout:g} s.") from None

    def _play(self, frame: Frame) -> None:
        # Until the server has answered an interruption, any speech from it is that which was dropped.
        remaining = 0 if self._unanswered_interrupts else len(frame.speech)
        # A backlog plays no faster than new frames come, so it would delay all later speech. Silence gives way.
        has_backlog = not self._output.empty() or self._played_by - time.monotonic() > MAX_BACKLOG_SECONDS
        if remaining or not has_backlog:
            self._output.put_nowait(frame.picture)
            self._add_playing_time(1 / FPS)
        # The server returns the very samples that it got, so our copy serves, with the markers in their places.
        while self._at_server and (remaining or not isinstance(self._at_server[0], bytes)):
            item = self._at_server.popleft()
            if isinstance(item, bytes):
                if len(item) > remaining:
                    self._at_server.appendleft(item[remaining:])
                item = item[:remaining]
                remaining -= len(item)
            self._output.put_nowait(item)

    def _continue_without_face(self) -> None:
        self._client = self._utterance_client = None
        self._play_without_face(self._at_server)
        self._at_server.clear()

    def _play_without_face(self, items: Iterable[bytes | Marker]) -> None:
        for item in items:
            self._output.put_nowait(item)
            if isinstance(item, bytes):
                self._add_playing_time(len(item) / SAMPLE_BYTES / self.sample_rate)

    def _add_playing_time(self, seconds: float) -> None:
        self._played_by = max(self._played_by, time.monotonic()) + seconds


class _Converter:
    """From one utterance's rate and channels to mono at the session's rate."""

    def __init__(self, sample_rate: int, channels: int, to_rate: int) -> None:
        self.source = sample_rate, channels
        self._resampler = av.AudioResampler("s16", "mono", to_rate)

    def convert(self, pcm: bytes) -> bytes:
        sample_rate, channels = self.source
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", f"{channels}c")
        frame.sample_rate = sample_rate
        return self._resample(frame)

    def finish(self) -> bytes:
        """The last samples, which the filter holds back."""
        return self._resample(None)

    def _resample(self, frame: av.AudioFrame | None) -> bytes:
        return b"".join(converted.to_ndarray().tobytes() for converted in self._resampler.resample(frame))
