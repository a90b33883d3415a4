"""The FastAPI application, and running it on a socket."""

import gc
import logging
import signal
import socket
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from types import FrameType
from typing import cast

import uvicorn
from anyio import CapacityLimiter
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route

from app.server.http import live
from app.server.http.access import AccessGuard
from app.server.http.api import router
from app.server.http.errors import error_response
from app.server.http.limits import ConnectionLimits, LimitedListener, RequestLimiter, idle_timeout_protocol
from app.server.http.openapi import router as openapi_router
from app.server.jobs.disk import DISK_ERRORS, describe_disk_error
from app.server.jobs.submit import ConflictError
from app.server.service import Service
from warmtalk.errors import InputError, QueueFullError, WarmtalkError
from warmtalk.system.machine import is_disk_full

FAILURE_GRACE_SECONDS = 3  # for which a server that has failed still answers, so that an open page can show why


def build_api(service: Service, token: str | None, token_file: Path | None = None) -> FastAPI:
    """`token_file` is where the token is stored, if the server made it."""
    app = FastAPI(openapi_url=None)  # its own pages would load scripts from another host
    limits = ConnectionLimits.for_this_process()
    app.state.service = service
    app.state.submission_threads = CapacityLimiter(limits.uploads)  # apart from those that answer other requests
    app.include_router(router)
    app.include_router(live.router)
    _refuse_other_methods(app)
    app.include_router(openapi_router)
    app.add_middleware(AccessGuard, token=token, token_file=token_file, serving=service.serving)
    app.add_middleware(RequestLimiter, limits=limits, stall_seconds=service.serving.upload_stall_seconds)
    if origins := service.serving.origins:  # outermost, since a preflight has no token and a refusal must be readable
        shown = ["Retry-After", "Content-Disposition", "Content-Range"]
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown)

    async def to_response(_: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                return error_response(error.status_code, error.detail)
            case RequestValidationError():
                name = str(error.errors()[0]["loc"][-1])
                return error_response(400, f"{name}: {error.errors()[0]['msg']}.", field=name)
            case QueueFullError():
                return error_response(429, str(error), {"Retry-After": str(service.retry_after())})
            case ConflictError():
                return error_response(409, str(error))
            case InputError():
                return error_response(400, str(error), field=error.field)
            case ClientDisconnect() | CancelledError():
                return error_response(400, "The client went away.")
            case WarmtalkError():
                return error_response(503, str(error))
        return error_response(507 if is_disk_full(error) else 503, describe_disk_error(error))

    for kind in (HTTPException, RequestValidationError, ClientDisconnect, CancelledError, WarmtalkError, *DISK_ERRORS):
        app.add_exception_handler(kind, to_response)
    return app


def _refuse_other_methods(app: FastAPI) -> None:
    """Starlette would, but for the page, which is mounted at / and so matches whatever is left."""
    allowed: dict[str, list[str]] = {}
    for route in cast(list[APIRoute], router.routes):
        allowed.setdefault(route.path, []).extend(route.methods or ())
    for path, methods in allowed.items():
        names = ", ".join(sorted(methods))
        app.router.routes.append(
            Route(path, error_response(405, f"This address takes only {names}.", {"Allow": names}))
        )


class _DrainingServer(uvicorn.Server):
    """The first SIGTERM lets live sessions end. Another, or Ctrl-C, stops it at once."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service, self._is_draining = service, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._is_draining:
            self._is_draining = True
            threading.Thread(target=self._drain, daemon=True).start()
        else:
            super().handle_exit(sig, frame)

    def _drain(self) -> None:
        self._service.drain()
        super().handle_exit(signal.SIGTERM, None)


def run_server(app: FastAPI, service: Service, listener: socket.socket) -> None:
    """Until a signal, or until the service fails. Takes over `listener`."""
    config = uvicorn.Config(
        app,
        loop="asyncio",  # uvloop would bypass `LimitedListener.accept`
        http=idle_timeout_protocol(service.serving.upload_stall_seconds),
        ws="websockets-sansio",
        ws_max_size=live.MAX_FRAME_BYTES,
        ws_ping_interval=service.serving.upload_stall_seconds / 3,  # with the next, finds a client that has vanished
        ws_ping_timeout=service.serving.upload_stall_seconds * 2 / 3,
        ws_per_message_deflate=False,  # video does not compress, and trying takes time
        log_level="warning",
        timeout_graceful_shutdown=1,  # open streams never end by themselves
        timeout_keep_alive=75,
    )
    server = _DrainingServer(config, service)
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)  # cutting streams off is no error

    def exit_on_failure() -> None:
        service.failed.wait()
        time.sleep(FAILURE_GRACE_SECONDS)
        server.should_exit = True

    threading.Thread(target=exit_on_failure, daemon=True).start()
    gc.freeze()  # a full collection would otherwise walk all of Gradio, while a live session's frames wait
    with LimitedListener(listener, ConnectionLimits.for_this_process().connections) as limited:
        server.run([limited])
