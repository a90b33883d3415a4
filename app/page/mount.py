"""Puts the page on the server's app: its own routes under /page/, and Gradio at /."""

import os
import re
from pathlib import Path

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.server.http.errors import error_response
from app.server.service import Service

_STATIC = Path(__file__).with_name("static")
_GRADIO_PATHS = re.compile(r"/(config|theme\.css|favicon\.ico|(assets|static|svelte)/.*|gradio_api/(info|app_id))")
_GRADIO_START = b"<script data-gradio-mode>"
# Gradio guesses its public address from the request. The browser knows it, whatever proxy stands between.
_OWN_ROOT = b'<script>gradio_config.root = new URL(".", location).href.slice(0, -1);</script>'
# Linked, since Gradio rewrites the selectors of a style sheet that it is given.
_LINKS = b'<link rel="icon" href="favicon.ico">' + b"".join(
    b'<link rel="stylesheet" href="page/static/%s.css">' % name for name in (b"page", b"form", b"jobs", b"live")
)
_UNWANTED_TAGS = re.compile(  # they name another host, or that guessed address
    rb'(?s)<script\s+src="[^"]*iframeResizer.*?</script>|<link rel="manifest".*?>|<meta\s+\w+="(og|twitter):.*?/>'
)


def mount_page(app: FastAPI, service: Service) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # before Gradio is imported
    import gradio as gr

    from app.page.form import THEME, build_page
    from app.page.routes import page_router

    app.include_router(page_router(service))
    app.mount("/page/static", RevalidatedFiles(directory=_STATIC))
    gr.mount_gradio_app(
        app,
        build_page(service.profile, list(service.voice.listed)),
        "/",
        theme=THEME,
        favicon_path=str(_STATIC / "icon.svg"),
        footer_links=[],
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )
    mount = app.router.routes[-1]
    mount.app = GradioAllowlist(mount.app)  # type: ignore[attr-defined]


class RevalidatedFiles(StaticFiles):
    """Without this header, a browser may go on running the scripts of an earlier release."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


class GradioAllowlist:
    """Lets through only the index and its assets. Gradio's other routes fetch URLs, redirect, and store uploads."""

    def __init__(self, gradio: ASGIApp) -> None:
        self._gradio = gradio

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/":
            await self._index({**scope, "query_string": b""}, receive, send)
        elif _GRADIO_PATHS.fullmatch(scope["path"]):
            await self._gradio(scope, receive, send)
        else:
            await error_response(404, "There is nothing at this address.")(scope, receive, send)

    async def _index(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def edit(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)["content-length"]
            else:
                page = _UNWANTED_TAGS.sub(b"", message.get("body", b""))
                message["body"] = page.replace(_GRADIO_START, _OWN_ROOT + _LINKS + _GRADIO_START)
            await send(message)

        uncompressed = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        await self._gradio({**scope, "headers": uncompressed}, receive, edit)
