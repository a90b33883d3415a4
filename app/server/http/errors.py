"""Error responses, in the shape of OpenAI's."""

import json
from http import HTTPStatus

from starlette.responses import Response

from warmtalk.request.files import FILES

_CODES = {
    400: "invalid_input",
    401: "invalid_token",
    413: "too_large",
    429: "queue_full",
    503: "unavailable",
    507: "disk_full",
}


def error_response(
    status: int, message: str, headers: dict[str, str] | None = None, field: str | None = None
) -> Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = _CODES.get(status) or HTTPStatus(status).name.lower()
    error = {"message": message, "type": kind, "param": http_param(field), "code": code}
    body = json.dumps({"error": error}, separators=(",", ":"))  # in ASCII, since JSON input may hold a lone surrogate
    return Response(body, status, headers, "application/json")


def http_param(field: str | None) -> str | None:
    """An `InputError`'s field, as the API spells it."""
    return FILES[field].http_field if field in FILES else field
