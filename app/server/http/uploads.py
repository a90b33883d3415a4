"""A multipart form, written straight to where it will stay, and refused as soon as it is too large."""

from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from app.server.jobs.intake import plain_name
from warmtalk.config.settings import Settings
from warmtalk.errors import InputError

ROLES = {"input_reference": "source", "audio": "audio", "second_audio": "second_audio"}
TEXTS = {"text", "model", "seconds", *Settings.__dataclass_fields__}  # which a client may send from a file
MOST_TEXT_BYTES = 2**20  # of all that is not a file


class Form:
    def __init__(self, folder: Path, most_file_bytes: float) -> None:
        self.fields: dict[str, str] = {}
        self.names: dict[str, str] = {}  # of the files, by role
        self._folder, self._most_file_bytes = folder, most_file_bytes
        self._open = ExitStack()
        self._header, self._disposition = b"", b""
        self._file_bytes = 0
        self._ended = False

    async def receive(self, request: Request) -> None:
        kind, options = parse_options_header(request.headers.get("content-type", ""))
        if kind.lower() != b"multipart/form-data" or b"boundary" not in options:
            raise InputError("Send multipart/form-data, with the files input_reference and audio.")
        if int(request.headers.get("content-length", 0)) > len(ROLES) * self._most_file_bytes + MOST_TEXT_BYTES:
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
                    if received - self._file_bytes > MOST_TEXT_BYTES:
                        raise HTTPException(413, "The form's text is too large: the limit is 1 MB.")
        except FormParserError as error:
            raise InputError("The request is not well-formed multipart/form-data.") from error
        if not self._ended:
            raise InputError("The upload was cut short.")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = self._header[len(name) :]
        self._header = b""

    def _on_start(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        self._field = field = plain_name(options.get(b"name", b"").decode(errors="replace"))
        if field in self.fields or ROLES.get(field) in self.names:
            raise InputError(f"{field} is given twice.")
        self._sink: BinaryIO = BytesIO()
        if field.partition("[")[0] in ROLES:
            if field not in ROLES or b"filename" not in options:
                raise InputError(f"{field} must be an uploaded file: the server opens no path, and fetches no URL.")
            self.names[ROLES[field]] = plain_name(options[b"filename"].decode(errors="replace")) or field
            self._sink = self._open.enter_context((self._folder / ROLES[field]).open("wb"))
        elif b"filename" in options and field not in TEXTS:
            raise InputError(f"{field!r} is not a field for a file. Those are {', '.join(ROLES)}.")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._field in ROLES:
            self._file_bytes += end - start
            if self._sink.tell() + end - start > self._most_file_bytes:
                raise self._too_large(self.names[ROLES[self._field]])
        self._sink.write(data[start:end])

    def _on_end(self) -> None:
        if isinstance(self._sink, BytesIO):
            self.fields[self._field] = self._sink.getvalue().decode(errors="replace")

    def _too_large(self, name: str) -> HTTPException:
        return HTTPException(413, f"{name} is too large: the limit is {self._most_file_bytes / 1e9:g} GB a file.")
