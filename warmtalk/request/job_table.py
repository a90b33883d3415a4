"""A table of jobs, as a spreadsheet saves it: a CSV with a row for each video, and a column for each choice."""

import csv
import difflib
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from warmtalk.config.limits import DEFAULT_LIMITS
from warmtalk.config.settings import FORM_OPTIONS, Settings, override_settings
from warmtalk.errors import InputError
from warmtalk.media.read.files import check_file
from warmtalk.request.files import FILES, given_files
from warmtalk.request.job_file import find_file
from warmtalk.request.request import Request
from warmtalk.system.text import decode_text

log = logging.getLogger(__name__)

COLUMNS = ("output", *FILES, "text", *FORM_OPTIONS)
_SYNONYMS = {"name": "output", "picture": "source", "image": "source", "video": "source"}
_DELIMITERS = ",;\t|"
_MAX_BYTES, _MAX_ROWS, _MAX_TITLE_ROWS = 20 * 10**6, 10_000, 20


class Row(NamedTuple):
    number: int  # as the spreadsheet shows it
    cells: dict[str, str]  # by column, without the empty ones
    output: str  # the name of its video

    def to_request(self, folder: Path, settings: Settings, source: Path | None = None) -> Request:
        """Its cells override `settings` and `source`. Paths are looked for in `folder` first."""
        cells = self.cells
        if not self.output.isprintable() or re.search(r"[/\\]|^\.", self.output):
            raise InputError(f"its output must be a plain file name, not {self.output!r:.60}.")
        if "audio" in cells:  # a voice for the whole table is meant for its texts
            settings = replace(settings, voice=None)
        if "" in cells:
            raise InputError(f"{cells['']!r:.40} is under no heading: a cell with the separator in it needs quotes.")
        files = {role: find_file(role, cells[role], folder) for role in FILES if role in cells}
        own = {name: _with_decimal_point(name, cells[name]) for name in FORM_OPTIONS if name in cells}
        return Request(given_files({"source": source} | files), cells.get("text", ""), override_settings(settings, own))


def read_table(path: Path) -> list[Row]:
    """Raises `InputError` for what is wrong with the whole table. A row's own faults show in `Row.to_request`."""
    check_file(path, path.name, DEFAULT_LIMITS)
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"there are more than {_MAX_BYTES // 10**6} MB, which is too much for a table of jobs.")
        if (data := path.read_bytes()).startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise InputError("the content is a workbook: save it as CSV.")
        return _parse_table(decode_text(data, path.name), path)
    except (InputError, csv.Error) as error:
        raise InputError(f"In {path.name}, {str(error).rstrip('.')}.") from error


def _parse_table(text: str, path: Path) -> list[Row]:
    headings, lines = _split_at_headings(text)
    columns = [_column(heading) for heading in headings]
    for heading, column in zip(headings, columns, strict=True):
        if column in COLUMNS and columns.count(column) > 1 and column != "prompt_at":
            raise InputError(f"two columns are both {column}.")
        if column and column not in COLUMNS:
            if near := difflib.get_close_matches(column, COLUMNS, 1, cutoff=0.75):
                raise InputError(f"the column {heading!r:.40} is unknown: correct it to {near[0]}, or rename it.")
            log.warning("In %s, nothing uses the column %.40r.", path.name, heading)

    rows: list[Row] = []
    for number, line in lines:
        cells: dict[str, str] = {}
        for column, cell in zip_longest(columns, map(str.strip, line), fillvalue=""):
            if cell and column in ("", *COLUMNS):
                cells[column] = f"{cells[column]}\n{cell}" if column in cells else cell
        if cells and [*map(_column, line)] != columns:  # joined tables repeat their headings
            name = cells.get("output") or f"{path.stem}-{len(rows) + 1:02}"
            rows.append(Row(number, cells, name if name.lower().endswith(".mp4") else f"{name}.mp4"))
    if not 0 < len(rows) <= _MAX_ROWS:
        raise InputError(f"there are {len(rows):,} rows of jobs, and there must be from 1 to {_MAX_ROWS:,}.")
    return rows


def _split_at_headings(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The first row that has a column for the speech, and the rows below it. That row shows the separator too."""

    def rows(delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        lines = io.StringIO(text, newline="")
        return enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1)

    candidates = [
        (number, -len(line), delimiter, line)
        for delimiter in _DELIMITERS
        for number, line in islice(rows(delimiter), _MAX_TITLE_ROWS)
        if {"audio", "text"} & set(map(_column, line))
    ]
    if not candidates:
        raise InputError("no row of headings has a column called audio or text.")
    number, _, delimiter, headings = min(candidates, key=lambda candidate: candidate[:2])
    try:  # strictly, or a quote that is left open would swallow the rows below it
        return headings, list(rows(delimiter, strict=True))[number:]
    except csv.Error as error:
        raise InputError(f"a cell's quotes do not close where it ends ({error}).") from error


def _column(heading: str) -> str:
    name = re.sub(r"[\s_-]+", "_", heading.strip().lower()).strip("_")
    return _SYNONYMS.get(name, name)


def _with_decimal_point(name: str, cell: str) -> str:
    return cell.replace(",", ".") if FORM_OPTIONS[name].value_type is float else cell
