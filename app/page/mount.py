"""Gradio at /, behind a fence.

Left to itself, Gradio fetches any URL that a client sends in place of a file, redirects to any URL, and has routes
that this page has no use for. The fence lets through only what the page needs.
"""

import json
import os
import re
import tempfile
from pathlib import Path

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.server.http.errors import error_response
from app.server.service import Service

MOST_EVENT_BYTES = 2**20

_HERE = Path(__file__).parent
_NEEDED = re.compile(
    r"/(config|theme\.css|favicon\.ico|(assets|static|svelte)/.*"
    r"|gradio_api/(upload|upload_progress|info|app_id|heartbeat/\w+))"
)
_EVENT, _FILE = "/gradio_api/run/", "/gradio_api/file="
# Gradio guesses its public address from the request. The browser knows it, whatever proxy stands between.
_OWN_ROOT = (
    b'<script>gradio_config.root = new URL(".", location).href.slice(0, -1);</script>'
    b'<link rel="icon" href="favicon.ico">'
)
_UNWANTED = re.compile(  # tags that name another host, or that guessed address
    rb'(?s)<script\s+src="[^"]*iframeResizer.*?</script>|<link rel="manifest".*?>|<meta\s+\w+="(og|twitter):.*?/>'
)


def mount_page(app: FastAPI, service: Service) -> None:
    uploads = service.queue.scratch.resolve() / "page"
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=str(uploads))
    tempfile.tempdir = str(service.queue.scratch)  # where Gradio gathers an upload: now on the same disk as its place

    import gradio as gr

    from app.page.form import THEME, build_page

    gr.mount_gradio_app(
        app,
        build_page(service),
        "/",
        theme=THEME,
        css_paths=_HERE / "page.css",
        favicon_path=str(_HERE / "icon.svg"),
        footer_links=[],
        max_file_size=int(service.profile.limits.upload_gb * 1e9),
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        show_error=False,
    )
    mount = app.router.routes[-1]
    mount.app = Fence(mount.app, uploads)  # type: ignore[attr-defined]


class Fence:
    def __init__(self, gradio: ASGIApp, uploads: Path) -> None:
        self._gradio, self._uploads = gradio, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == "/":
            await self._index({**scope, "query_string": b""}, receive, send)
        elif path.startswith(_EVENT):
            await self._event(scope, receive, send)
        elif _NEEDED.fullmatch(path) or (path.startswith(_FILE) and self._is_upload(path.removeprefix(_FILE))):
            await self._gradio(scope, receive, send)
        else:
            await error_response(404, "There is nothing at this address.")(scope, receive, send)

    async def _index(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def edit(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)["content-length"]
            else:
                page = _UNWANTED.sub(b"", message.get("body", b""))
                message["body"] = page.replace(b"<script data-gradio-mode>", _OWN_ROOT + b"<script data-gradio-mode>")
            await send(message)

        plain = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        await self._gradio({**scope, "headers": plain}, receive, edit)

    async def _event(self, scope: Scope, receive: Receive, send: Send) -> None:
        def check(value: dict[str, object]) -> None:
            if "path" in value and not self._is_upload(value["path"]):
                raise ValueError

        body = b""
        try:
            async for chunk in Request(scope, receive).stream():
                if len(body := body + chunk) > MOST_EVENT_BYTES:
                    raise ValueError
            json.loads(body, object_hook=check)
        except (ValueError, RecursionError):
            return await error_response(400, "An event is short JSON, and names only uploaded files.")(
                scope, receive, send
            )
        pending = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return pending.pop() if pending else await receive()

        return await self._gradio(scope, again, send)

    def _is_upload(self, path: object) -> bool:
        return isinstance(path, str) and path.startswith(f"{self._uploads}/") and ".." not in Path(path).parts
