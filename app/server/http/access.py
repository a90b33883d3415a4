"""Access control: one middleware in front of every route, the page's included."""

import hmac
import ipaddress
import os
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.server.config import ServerConfig
from app.server.http.errors import error_response
from app.server.http.live import LIVE_PATH, offered_token
from app.server.http.peer import PEER_UID, trusted_uids, user_name
from warmtalk.system.server_token import is_this_machine, token_hint

OPEN_PATHS = ("/health", "/ready")
COOKIE_SECONDS = 30 * 86400

_HEADERS = {
    # The browser itself then refuses to load anything from another host, or to show us in another site's frame.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
}


class AccessGuard:
    def __init__(self, app: ASGIApp, token: str | None, token_file: Path | None, serving: ServerConfig) -> None:
        self._app, self._token, self._hosts = app, token, {host.lower() for host in serving.hosts}
        self._token_file, self._origins = token_file, serving.origins
        self._uids = trusted_uids(serving.users)
        # Cookies do not tell ports apart, so the name does. The value cannot be turned back into the token.
        digest = hmac.new((token or "").encode(), b"warmtalk login", "sha512").hexdigest()
        self._cookie, self._session = f"warmtalk-{digest[:8]}", digest[64:]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and scope["path"] != LIVE_PATH:
            return await send({"type": "websocket.close"})
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        response = await self._intercept(Request(scope, receive) if scope["type"] == "http" else HTTPConnection(scope))
        return await (response or self._app)(scope, receive, send_with_headers)

    async def _intercept(self, request: HTTPConnection) -> Response | None:
        path = request.scope["path"]
        if path in OPEN_PATHS:
            return None
        if _from_another_site(request) and request.headers.get("origin") not in self._origins:
            return error_response(403, "Another site's page may not use this server, unless it is in server.origins.")
        if self._token is None:
            # A request that came through no socket is this process's own.
            if (uid := request.scope.get("state", {}).get(PEER_UID, os.geteuid())) not in self._uids:
                return error_response(403, _other_user_message(uid))
            # A site can point its own name at 127.0.0.1, and the browser then takes us for that site.
            name = _host(request.headers.get("host", "localhost"))[0]
            if _is_address(name) or name == "localhost" or name.endswith(".localhost") or name in self._hosts:
                return None
            return error_response(
                403, "To be reached by that name, the server needs a token, or the name in server.hosts."
            )
        if path == "/login" and isinstance(request, Request):
            return await self._log_in(request) if request.method == "POST" else RedirectResponse("./", 303)
        if path == "/logout" and request.scope.get("method") == "POST":
            response = RedirectResponse("./", 303)
            response.delete_cookie(self._cookie)
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if offered := offered_token(request.scope):
            scheme, bearer = "bearer", offered
        if scheme.lower() == "bearer" and hmac.compare_digest(bearer.strip().encode("latin-1"), self._token.encode()):
            return None
        if hmac.compare_digest(request.cookies.get(self._cookie, "").encode(), self._session.encode()):
            request.scope["logged_in"] = True
            return None
        if path == "/":
            return _login_form("")
        message = "The token is missing or wrong: set WARMTALK_TOKEN, or send `Authorization: Bearer TOKEN`."
        headers = {"WWW-Authenticate": "Bearer"}
        if self._token_file and request.client and _is_address(peer := request.client.host) and is_this_machine(peer):
            headers |= token_hint(self._token_file, self._token, request.scope["server"][1])
        return error_response(401, message, headers)

    async def _log_in(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > 10_000:
                return error_response(413, "That is too long for a token.")
        given = parse_qs(body.decode(errors="replace")).get("token", [""])[0].strip()
        if not hmac.compare_digest(given.encode(), (self._token or "").encode()):
            return _login_form("That is not this server's token.")
        response = RedirectResponse("./", 303)  # relative, as every address here is, so that any proxy will do
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(self._cookie, self._session, COOKIE_SECONDS, httponly=True, samesite="lax", secure=secure)
        return response


def _other_user_message(uid: int | None) -> str:
    rule = "With no token, this server answers only the user who started it"
    if uid is None:
        return f"{rule}, and cannot tell whose connection this is. Start it with WARMTALK_TOKEN."
    return f"{rule}. Start it with WARMTALK_TOKEN, or add {user_name(uid)} to server.users in its profile."


def _from_another_site(request: HTTPConnection) -> bool:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):  # sent to https and to localhost; no proxy changes it
        followed_link = request.scope.get("method") == "GET" and headers.get("sec-fetch-mode") == "navigate"
        return site not in ("same-origin", "none") and not followed_link
    if (origin := headers.get("origin")) is None:
        return False
    theirs = _host(origin.partition("://")[2])
    ours = (_host(headers.get(name, "").partition(",")[0]) for name in ("host", "x-forwarded-host"))
    # A proxy may well leave the port out.
    return not any(name and name == theirs[0] and port in (None, theirs[1]) for name, port in ours)


def _host(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _login_form(problem: str) -> Response:
    page = Path(__file__).with_name("login.html").read_text(encoding="utf-8")
    return HTMLResponse(page.replace("<!-- problem -->", problem), 401, {"WWW-Authenticate": "Bearer"})
