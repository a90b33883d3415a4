"""The OpenAPI schema, and a page of it that needs no script. A request's fields come from the declared settings."""

from pathlib import Path
from typing import Any

import jinja2
from fastapi import APIRouter, Request
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse, Response

from app.server.http.models import ErrorResponse
from warmtalk.config.options import Option
from warmtalk.config.settings import FORM_OPTIONS
from warmtalk.request.files import FILES
from warmtalk.request.script import SCRIPT_HELP

Schema = dict[str, Any]

_TYPES = {int: "integer", float: "number", bool: "boolean"}
_FILES = {file.http_field: file.help for file in FILES.values()} | {"script": SCRIPT_HELP}
_TEXTS = {
    "text": "Words to speak, in place of audio. A dialogue is marked with (s1) and (s2).",
    "model": "Accepted for OpenAI's clients, and not used: a server has one model.",
    "seconds": "Accepted for OpenAI's clients, and not used: a video is as long as its audio.",
}


def _setting(option: Option) -> Schema:
    schema: Schema = {"type": _TYPES.get(option.value_type, "string")}
    limits = {"minimum": option.minimum, "maximum": option.maximum, "enum": list(option.choices) or None}
    schema |= {key: value for key, value in limits.items() if value is not None}
    if option.words:
        schema = {"anyOf": [schema, {"type": "string", "enum": list(option.words)}]}
    if option.repeatable:
        schema = {"type": "array", "items": schema}
    default = f" Default: {option.default_text.removesuffix('.')}." if option.default_text else ""
    return schema | {"description": option.help + default}


def _form(files: dict[str, str], *required: str) -> Schema:
    fields: Schema = {name: {"type": "string", "format": "binary", "description": text} for name, text in files.items()}
    fields |= {name: {"type": "string", "description": text} for name, text in _TEXTS.items()}
    fields |= {name: _setting(option) for name, option in FORM_OPTIONS.items()}
    return {"schema": {"type": "object", "properties": fields, "required": [*required], "additionalProperties": False}}


CREATE_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": _form(_FILES, "input_reference")}}}
REMIX_BODY = {"requestBody": {"content": {"application/json": _form({}), "multipart/form-data": _form(_FILES)}}}
ERRORS: dict[int | str, Schema] = {
    "4XX": {"model": ErrorResponse, "description": "The request was refused"},
    "5XX": {"model": ErrorResponse, "description": "The server cannot do it now"},
}


def sends(*media_types: str) -> dict[str, Any]:
    """The arguments of a route that answers with something other than JSON."""
    return {"response_class": Response, "responses": {200: {"content": {kind: {} for kind in media_types}}}}


router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
def schema(request: Request) -> Schema:
    document = get_openapi(title="warmtalk", version="1", routes=request.app.routes, servers=[{"url": "."}])
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"security": [{"token": []}, {}]}  # a server on loopback may have none


@router.get("/docs")
def page(request: Request) -> HTMLResponse:
    template = jinja2.Template(Path(__file__).with_name("docs.html").read_text(encoding="utf-8"), autoescape=True)
    return HTMLResponse(template.render(api=schema(request)))
