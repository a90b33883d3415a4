"""The service on a socket: the API, the page, and the guard before both."""

import logging
import socket
import threading
import time

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from app.server.http.access import Guard
from app.server.http.api import router
from app.server.http.errors import refusal
from app.server.jobs.queue import QueueFullError
from app.server.jobs.runner import DISK_ERRORS, describe_disk_error
from app.server.service import Service
from warmtalk.errors import InputError, WarmtalkError

LAST_WORDS_SECONDS = 3  # for which a server that has failed still answers, so that an open page can say why


def build_api(service: Service, token: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)  # whose pages would load scripts from another host
    app.state.service = service
    app.include_router(router)
    app.add_middleware(Guard, token=token, hosts=service.serving.hosts)

    def refuse(_: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                return refusal(error.status_code, error.detail)
            case RequestValidationError():
                return refusal(400, f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}.")
            case QueueFullError():
                return refusal(429, str(error), {"Retry-After": str(service.retry_after())})
            case InputError() | ClientDisconnect():
                return refusal(400, str(error))
            case WarmtalkError():
                return refusal(503, str(error))
        return refusal(507, describe_disk_error(error))

    for kind in (HTTPException, RequestValidationError, ClientDisconnect, WarmtalkError, *DISK_ERRORS):
        app.add_exception_handler(kind, refuse)
    return app


def run(service: Service, listener: socket.socket, token: str | None) -> None:
    """Until a signal, or until the service fails."""
    from app.page.mount import mount_page

    app = build_api(service, token)
    mount_page(app, service)
    # Open streams never end by themselves, so they get only a moment.
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1, timeout_keep_alive=75, ws="none")
    server = uvicorn.Server(config)
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)  # cutting them off is no error

    def leave_on_failure() -> None:
        service.failed.wait()
        time.sleep(LAST_WORDS_SECONDS)
        server.should_exit = True

    threading.Thread(target=leave_on_failure, daemon=True).start()
    server.run([listener])
