"""A request's form, written straight into the job's folder, and refused as soon as it is too large."""

import codecs
import hashlib
import json
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from warmtalk.config.settings import FORM_OPTIONS
from warmtalk.errors import InputError
from warmtalk.request.files import FILE_FIELDS
from warmtalk.request.script import parse_script
from warmtalk.system.digests import sha256_of

TEXT_FIELDS = {"text", "script", "model", "seconds", *FORM_OPTIONS}  # which a client may send from a file
MAX_TEXT_BYTES = 2**20  # of all that is not a file
TEXT_TOO_LARGE = "The form's text is too large: the limit is 1 MB."


class UploadForm:
    def __init__(self, folder: Path, max_file_bytes: float) -> None:
        self.fields: dict[str, Any] = {}
        self.names: dict[str, str] = {}  # of the files, by role
        self.notes: list[str] = []
        self.folder, self._max_file_bytes = folder, max_file_bytes
        self._open = ExitStack()
        self._header, self._disposition, self._content_type = b"", b"", b""
        self._file_bytes = 0
        self._ended = False

    async def receive(self, request: Request) -> None:
        kind, options = parse_options_header(request.headers.get("content-type", ""))
        if kind.lower() != b"multipart/form-data" or b"boundary" not in options:
            raise InputError("Send multipart/form-data, with the files input_reference and audio.")
        if int(request.headers.get("content-length", 0)) > len(FILE_FIELDS) * self._max_file_bytes + MAX_TEXT_BYTES:
            raise self._too_large("The upload")
        received = 0
        try:
            parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_start,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_end,
                    "on_end": lambda: setattr(self, "_ended", True),
                },
            )
            with self._open:
                async for chunk in request.stream():
                    await run_in_threadpool(parser.write, chunk)
                    received += len(chunk)
                    if received - self._file_bytes > MAX_TEXT_BYTES:
                        raise HTTPException(413, TEXT_TOO_LARGE)
        except FormParserError as error:
            raise InputError("The request is not well-formed multipart/form-data.") from error
        if not self._ended:
            raise InputError("The upload was cut short.")
        if script := self.fields.pop("script", None):
            if self.fields.get("text"):
                raise InputError("Give text or a script, not both.", "script")
            self.fields["text"] = script

    async def receive_changes(self, request: Request) -> None:
        """As `receive`, for a request that needs no file, and so may also be JSON, or empty."""
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            return await self.receive(request)
        body, fields = await read_text(request), None
        with suppress(ValueError, RecursionError):
            fields = json.loads(body or b"{}")
        if not isinstance(fields, dict):
            raise InputError("Send a JSON object, or multipart/form-data.")
        for field in fields.keys() & {*FILE_FIELDS, "script"}:
            raise _not_a_file(field)
        self.fields = fields
        return None

    def sha256(self, remixed_id: str | None) -> str:
        """Of what was sent, and of the job that it changes, if any. JSON and a form of the same values agree."""
        fields = {name: str(value) for name, value in self.fields.items() if value not in ("", None)}
        files = {role: sha256_of(self.folder / role) for role in self.names}
        return hashlib.sha256(json.dumps([remixed_id, fields, files], sort_keys=True).encode()).hexdigest()

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = self._header[len(name) :]
        elif self._header.lower().startswith(name := b"content-type"):
            self._content_type = self._header[len(name) :].strip().lower()
        self._header = b""

    def _on_start(self) -> None:
        _, options = parse_options_header(self._disposition)
        content_type, self._disposition, self._content_type = self._content_type, b"", b""
        self._field = field = display_name(options.get(b"name", b"").decode(errors="replace"))
        self._filename = display_name(options.get(b"filename", b"").decode(errors="replace")) or field
        self._is_file = b"filename" in options
        if content_type.startswith(b"multipart/"):  # the value has not been sent at all
            raise InputError(
                f"{field} arrived as a nested multipart, which curl's -F makes of a value that starts with a bracket: "
                "send it with --form-string.",
                field,
            )
        repeatable = field in FORM_OPTIONS and FORM_OPTIONS[field].repeatable
        if (field in self.fields and not repeatable) or FILE_FIELDS.get(field) in self.names:
            raise InputError(f"{field} is given twice.", field)
        self._sink: BinaryIO = BytesIO()
        if field.partition("[")[0] in FILE_FIELDS:
            if field not in FILE_FIELDS or not self._is_file:
                raise _not_a_file(field)
            self.names[FILE_FIELDS[field]] = self._filename
            self._sink = self._open.enter_context((self.folder / FILE_FIELDS[field]).open("wb"))
        elif self._is_file and field not in TEXT_FIELDS:
            raise InputError(f"{field!r} is not a field for a file. Those are {', '.join(FILE_FIELDS)}.", field)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._field in FILE_FIELDS:
            self._file_bytes += end - start
            if self._sink.tell() + end - start > self._max_file_bytes:
                raise self._too_large(self.names[FILE_FIELDS[self._field]])
        self._sink.write(data[start:end])

    def _on_end(self) -> None:
        if isinstance(self._sink, BytesIO):
            earlier = f"{self.fields[self._field]}\n" if self._field in self.fields else ""  # a line for each item
            self.fields[self._field] = earlier + self._decode(self._sink.getvalue())
        self._sink.close()  # so that an upload holds one file at a time

    def _decode(self, data: bytes) -> str:
        if self._field != "script":
            return _decode_field(data, self._field)
        if data and not self._is_file:
            raise _not_a_file("script")
        return parse_script(data, self._filename, self.notes.append) if self._is_file else ""

    def _too_large(self, name: str) -> HTTPException:
        return HTTPException(413, f"{name} is too large: the limit is {self._max_file_bytes / 1e9:g} GB a file.")


def display_name(name: str) -> str:
    """A file's name as it is shown and logged: with no folders, and nothing that cannot be printed."""
    name = name.replace("\\", "/").rpartition("/")[2]
    return "".join(letter if letter.isprintable() else " " for letter in name).strip()[-120:]


async def read_text(request: Request) -> bytes:
    """The body of a request that has no files."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_TEXT_BYTES:
            raise HTTPException(413, TEXT_TOO_LARGE)
    return body


def _decode_field(data: bytes, field: str) -> str:
    """Another encoding could only be guessed, and a wrong guess would be spoken."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{field} is not Unicode text: send it, or save its file, as UTF-8.", field) from error


def _not_a_file(field: str) -> InputError:
    return InputError(f"{field} must be an uploaded file: the server opens no path, and fetches no URL.", field)
