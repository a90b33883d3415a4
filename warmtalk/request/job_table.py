"""A table of jobs, as a spreadsheet saves it: a CSV with a row for each video, and a column for each choice."""

import csv
import difflib
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from warmtalk.config.limits import DEFAULT_LIMITS
from warmtalk.config.settings import FORM_OPTIONS, Settings, override_settings
from warmtalk.errors import InputError
from warmtalk.media.read.files import check_file
from warmtalk.request.cells import COLUMNS, column_of, is_own_name, refuse_formula_error, setting_text, unquoted
from warmtalk.request.files import FILES, given_files
from warmtalk.request.job_file import find_file
from warmtalk.request.request import Request
from warmtalk.request.script import names_a_file, read_script, refuse_file_name
from warmtalk.system.text import decode_text

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_CODE_FENCE = re.compile(r"^```\s*\Z", re.M)  # which ends a table that was copied from a chat
_MAX_BYTES, _MAX_ROWS, _MAX_TITLE_ROWS = 20 * 10**6, 10_000, 20


class Row(NamedTuple):
    number: int  # as the spreadsheet shows it
    cells: dict[str, str]  # by column, without the empty ones
    output: str  # the name of its video

    def to_request(self, folder: Path, settings: Settings, source: Path | None = None) -> Request:
        """Its cells override `settings` and `source`. Paths are looked for in `folder` first."""
        cells = self.cells
        if not self.output.replace("\u200d", "").isprintable() or re.search(r"[/\\]|^\.", self.output):
            raise InputError(f"its output must be a plain file name, not {self.output!r:.60}.")
        if "audio" in cells:  # a voice for the whole table is meant for its texts
            settings = replace(settings, voice=None)
        if "" in cells:
            raise InputError(f"{cells['']!r:.40} is under no heading: a cell with the separator in it needs quotes.")
        for column, cell in cells.items():
            refuse_formula_error(column, cell)
        files = {role: find_file(role, cells[role], folder) for role in FILES if role in cells}
        own = {name: setting_text(name, cells[name]) for name in FORM_OPTIONS if name in cells}
        text, script = self._text(folder)
        return Request(given_files({"source": source} | files), text, override_settings(settings, own), script=script)

    def _text(self, folder: Path) -> tuple[str, Path | None]:
        """Under the heading Script, people put either a file's name or the words themselves."""
        text, script = self.cells.get("text", ""), self.cells.get("script", "")
        refuse_file_name(text, folder, Path())
        if text and script:
            raise InputError("Give text or a script, not both.", "script")
        if names_a_file(script, folder, Path()):
            return read_script(path := find_file("script", script, folder)), path
        return text or script, None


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
    headings, lines = _split_at_headings(_CODE_FENCE.sub("", text))
    columns = _columns(headings, path.name)
    rows: list[Row] = []
    for number, line in lines:
        cells: dict[str, str] = {}
        for column, cell in zip_longest(columns, map(str.strip, line), fillvalue=""):
            if cell and column is not None:
                cells[column] = f"{cells[column]}\n{cell}" if column in cells else cell
        if cells and _normalized(line) != _normalized(headings):  # joined tables repeat their headings
            name = unquoted(cells.get("output", "")).replace("\xa0", " ") or f"{path.stem}-{len(rows) + 1:02}"
            rows.append(Row(number, cells, name if name.lower().endswith(".mp4") else f"{name}.mp4"))
    if not 0 < len(rows) <= _MAX_ROWS:
        raise InputError(f"there are {len(rows):,} rows of jobs, and there must be from 1 to {_MAX_ROWS:,}.")
    return rows


def _normalized(line: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in line if cell.strip()]


def _split_at_headings(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The row with a column for the speech and the most others, and the rows below it. It shows the separator too."""

    def rows(delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        lines = io.StringIO(text, newline="")
        return enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1)

    candidates = [
        (-len(known), number, -len(line), delimiter, line)
        for delimiter in _DELIMITERS
        for number, line in islice(rows(delimiter), _MAX_TITLE_ROWS)
        if (known := set(map(column_of, line)) - {None}) & {"audio", "text", "script"}
    ]
    if not candidates:
        raise InputError("no row of headings has a column called audio, text or script.")
    _, number, _, delimiter, headings = min(candidates, key=lambda candidate: candidate[:3])
    try:  # strictly, or a quote that is left open would swallow the rows below it
        return headings, list(rows(delimiter, strict=True))[number:]
    except csv.Error as error:
        raise InputError(f"a cell's quotes do not close where it ends ({error}).") from error


def _columns(headings: list[str], table: str) -> list[str | None]:
    """Each heading's column. It is None for one that nothing uses, and empty where there is no heading."""
    columns = [column_of(heading) if heading.strip() else "" for heading in headings]
    by_own_name = {column_of(heading) for heading in headings if is_own_name(heading)}
    for index, heading in enumerate(headings):
        if columns[index] in by_own_name and not is_own_name(heading):  # as is "Audio (old)" beside "Audio"
            columns[index] = None
        elif columns[index] is None and (near := difflib.get_close_matches(heading.strip().lower(), COLUMNS, 1, 0.75)):
            raise InputError(f"the column {heading!r:.40} is unknown: correct it to {near[0]}, or rename it.")
        if columns[index] is None:
            log.warning("In %s, nothing uses the column %.40r.", table, heading)
    for column, count in Counter(columns).items():
        if column and count > 1 and column != "prompt_at":
            raise InputError(f"two columns are both {column}.")
    return columns
