"""Every refusal over HTTP, in the shape of OpenAI's errors."""

from http import HTTPStatus

from starlette.responses import JSONResponse

_CODES = {
    400: "invalid_input",
    401: "invalid_token",
    413: "too_large",
    429: "queue_full",
    503: "unavailable",
    507: "disk_full",
}


def refusal(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = _CODES.get(status) or HTTPStatus(status).name.lower()
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": code}}, status, headers)
