"""A table's headings and cells as people type them, and as spreadsheets then rewrite them."""

import re
import unicodedata
from functools import lru_cache

from warmtalk.config.options import Option
from warmtalk.config.script import parse_time
from warmtalk.config.settings import FORM_OPTIONS
from warmtalk.errors import InputError
from warmtalk.request.files import FILES

COLUMNS = ("output", *FILES, "text", "script", *FORM_OPTIONS)

_SYNONYMS = {
    "output": "name, file name, video name, output name, output video",
    "source": "picture, image, photo, portrait, video, source image, source video, input image, input video",
    "audio": "recording, sound, input audio",
    "second_audio": "second recording, audio 2",
    "text": "text to speak, spoken text, words",
    "script": "narration, dialogue",
    "size": "aspect ratio",
    "color_correction": "colour correction",
}
_FORMULA_ERROR = re.compile(r"#(?:N/A|[A-Z/0]{3,8}[!?]|#{2,})")
_QUOTED = re.compile(r"""=?"(.*)"|'(.*)'|[“„](.*)[”“]|‘(.*)’""", re.S)
_CLOCK = re.compile(r"([0-9]{1,2})((?::[0-9]{2}){1,2}(?:[.,][0-9]+)?)\s*([ap])\.?m\.?", re.I)
_SWITCH = {
    **dict.fromkeys(("x", "✓", "✔", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "ja"), "true"),
    **dict.fromkeys(("falsch", "faux", "falso", "onwaar", "nein"), "false"),
}


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


_COLUMN_OF = {_letters(name): column for column in COLUMNS for name in [column, *_SYNONYMS.get(column, "").split(",")]}
del _COLUMN_OF[""]


@lru_cache(1024)
def column_of(heading: str) -> str | None:
    """Case, spacing, a remark in brackets and a last word such as "file" do not matter."""
    name = _letters(re.sub(r"[(\[][^()\[\]]*[)\]]", "", heading[:200]))
    return _COLUMN_OF.get(name) or _COLUMN_OF.get(re.sub("(file)?(name|path)?$", "", name))


def is_own_name(heading: str) -> bool:
    """True if the heading is the column's own name, and not another word for it."""
    return _letters(heading) == _letters(column_of(heading) or "?")


def refuse_formula_error(column: str, cell: str) -> None:
    if _FORMULA_ERROR.fullmatch(cell):
        raise InputError(f"{column} is {cell}, which is a spreadsheet's error: correct the cell.", column)


def unquoted(cell: str) -> str:
    """Windows' "Copy as path" adds quotes, and ="…" keeps a spreadsheet from rewriting a value."""
    match = _QUOTED.fullmatch(cell)
    return match[match.lastindex or 0].strip() if match else cell


def setting_text(name: str, cell: str) -> str:
    """The cell as that setting's flag would be given. What is not recognised stays, for `Settings` to refuse."""
    option = FORM_OPTIONS[name]
    if name == "prompt_at":
        return "\n".join(map(_on_24_hour_clock, cell.splitlines()))
    if name in ("prompt", "negative_prompt"):
        return cell
    if name != "voice":
        cell = unicodedata.normalize("NFKC", cell)  # full-width digits, and spaces that do not break
    cell = _on_24_hour_clock(unquoted(cell).removeprefix("'").replace("−", "-"))
    if name in ("size", "output_size"):
        return _size(cell)
    if name == "focus":
        parts = re.split(r"\s*;\s*|,?\s+(?!%)|(?<=%),", cell)
        return ",".join(map(_fraction, parts)) if len(parts) == 2 else cell
    if name == "at":
        return cell if (seconds := parse_time(cell)) is None else str(seconds)
    if option.value_type is bool:
        return _SWITCH.get(cell.lower(), cell)
    if option.value_type is int:
        return _whole_number(option, cell)
    return _fraction(cell) if option.value_type is float else cell


def _on_24_hour_clock(cell: str) -> str:
    """A spreadsheet in US English shows 16:9 as 4:09 PM, and 0:00:01 as 12:00:01 AM."""
    if not (match := _CLOCK.match(cell)) or cell[match.end() :][:1].strip():
        return cell
    hour = int(match[1]) % 12 + (12 if match[3].lower() == "p" else 0)
    return f"{hour}{match[2]}{cell[match.end() :]}"


def _size(cell: str) -> str:
    """A spreadsheet takes 16:9 for a time of day, and saves 16:09 or 16:09:00."""
    if ratio := re.fullmatch(r"0?([0-9]{1,2}) ?[:/] ?0?([0-9]{1,2})(?::00)?", cell):
        return f"{ratio[1]}:{ratio[2]}"
    return cell.replace("*", "x")


def _fraction(cell: str) -> str:
    number = cell.replace(",", ".")
    percent = re.fullmatch(r"([-+]?[0-9]*\.?[0-9]+)\s*%", number)
    return str(round(float(percent[1]) / 100, 12)) if percent else number


def _whole_number(option: Option, cell: str) -> str:
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", cell):
        raise InputError(f"{option.name} is {cell}, which can be read in two ways: write only digits.", option.name)
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,'’\s])[0-9]{3}(\1[0-9]{3})*", cell):
        return re.sub("[^0-9]", "", cell)
    return re.sub("[.,]0+$", "", cell)
