"""Limits on connections, so that no number of clients can use up the file descriptors that a running job needs."""

import asyncio
import resource
import socket
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from app.server.http.errors import error_response
from app.server.http.peer import PEER_UID, peer_uid

MIN_UPLOAD_BYTES = 2**14  # in each `upload_stall_seconds`, so that a trickle counts as a stall
_RETRY = {"Retry-After": "5", "Connection": "close"}


class ConnectionLimits(NamedTuple):
    connections: int
    streams: int
    uploads: int

    @classmethod
    def for_this_process(cls) -> "ConnectionLimits":
        """A connection holds its socket and at most one file, which leaves a quarter of the descriptors spare."""
        descriptors = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 4096)
        return cls(descriptors * 3 // 8, descriptors * 3 // 16, descriptors // 16)


class LimitedListener(socket.socket):
    """Answers 503 to the connections beyond the limit as it accepts them, before any can pile up."""

    def __init__(self, listener: socket.socket, limit: int) -> None:
        super().__init__(fileno=listener.detach())
        self._limit, self._open = limit, list[socket.socket]()
        body = error_response(503, f"The server has too many connections ({limit}): try again shortly.").body
        headers = _RETRY | {"Content-Type": "application/json", "Content-Length": str(len(body))}
        lines = ["HTTP/1.1 503 Service Unavailable", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self._refusal = "\r\n".join(lines).encode() + body

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._open = [each for each in self._open if each.fileno() != -1]
        if len(self._open) >= self._limit:
            with connection, suppress(OSError):
                connection.send(self._refusal, socket.MSG_DONTWAIT)
            raise ConnectionAbortedError  # which asyncio ignores
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a client that vanishes frees its slot
        self._open.append(connection)
        return connection, address


def idle_timeout_protocol(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn times out a connection only between requests: not before the first, and not in the middle of headers."""

    class IdleTimeoutProtocol(H11Protocol):
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            # For the access guard, which cannot use a request's `client`: X-Forwarded-For replaces that.
            self.app_state = self.app_state | {PEER_UID: peer_uid(transport.get_extra_info("socket"))}
            self._close_unless_a_request_starts()

        def data_received(self, data: bytes) -> None:
            if self._deadline is None and self._is_idle():
                self._close_unless_a_request_starts()
            super().data_received(data)
            if self._deadline and not self._is_idle():
                self._deadline.cancel()
                self._deadline = None

        def _is_idle(self) -> bool:
            is_websocket = self.transport.get_protocol() is not self
            return not is_websocket and (self.cycle is None or self.cycle.response_complete)

        def _close_unless_a_request_starts(self) -> None:
            self._deadline = self.loop.call_later(seconds, self.transport.close)

    return IdleTimeoutProtocol


class RequestLimiter:
    """Refuses the streams and uploads beyond their limits, so that they leave connections for everything else."""

    def __init__(self, app: ASGIApp, limits: ConnectionLimits, stall_seconds: float) -> None:
        self._app, self._limits, self._stall_seconds = app, limits._asdict(), stall_seconds
        self._active: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (kind := _kind(scope)):
            return await self._app(scope, receive, send)
        if self._active[kind] >= self._limits[kind]:
            message = f"The server has too many {kind} open ({self._limits[kind]}): try again shortly."
            return await error_response(503, message, _RETRY)(scope, receive, send)
        self._active[kind] += 1
        try:
            return await (self._time_out_stalls if kind == "uploads" else self._app)(scope, receive, send)
        finally:
            self._active[kind] -= 1

    async def _time_out_stalls(self, scope: Scope, receive: Receive, send: Send) -> None:
        """To the app, a stalled upload looks like a client that has gone away. The client gets 408."""
        loop, waited, received, complete, stalled = asyncio.get_running_loop(), 0.0, 0, False, False

        async def receive_in_time() -> Message:
            nonlocal waited, received, complete, stalled
            if complete:
                return await receive()
            began = loop.time()
            try:
                async with asyncio.timeout(self._stall_seconds - waited):
                    message = await receive()
            except TimeoutError:
                stalled = True
                return {"type": "http.disconnect"}
            waited, received = waited + loop.time() - began, received + len(message.get("body", b""))
            if received >= MIN_UPLOAD_BYTES:
                waited, received = 0, 0
            complete = not message.get("more_body")
            return message

        async def send_unless_stalled(message: Message) -> None:
            if not stalled:
                await send(message)

        with suppress(ClientDisconnect):
            await self._app(scope, receive_in_time, send_unless_stalled)
        if stalled:
            message = f"The upload stalled for {self._stall_seconds:g} s."
            await error_response(408, message, {"Connection": "close"})(scope, receive, send)


def _kind(scope: Scope) -> str | None:
    if scope["type"] == "lifespan":
        return None
    if scope["type"] == "websocket" or scope["path"].endswith("/stream"):
        return "streams"
    headers = Headers(scope=scope)
    return "uploads" if headers.get("content-length", "0") != "0" or "transfer-encoding" in headers else None
