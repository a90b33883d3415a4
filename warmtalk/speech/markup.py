"""Markdown, HTML and SSML become plain lines and pauses."""

import re
from functools import cache
from html.parser import HTMLParser
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from warmtalk.errors import InputError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_PAUSE_SECONDS = 10
BREAK_SECONDS = {"none": 0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}
STAGE_DIRECTION = (  # the commonest, which are known wherever they stand
    r"(?:(?:a |long |short |brief |dramatic )*pause|laugh|chuckle|chuckling|giggle|sigh|smile|smiling|grin|nod|wink"
    r"|whisper|cough|gasp|shrug|clears throat|applause)(?:s|ing|ter)?(?: \w+ly| for [\w. ]{1,20})?"
)

_BLOCK_TAG = re.compile(r"h[1-6r]|[uod]l|li|d[td]|p|s|br|div|blockquote|t(able|head|body|r)|section|html|body|speak")
_INLINE_TAGS = {"a", "b", "i", "u", "em", "strong", "span", "code", "mark", "small", "font", "emphasis", "td", "th"}
_UNSPEAKABLE_TAGS = {"pre": "a block of code", "img": "a picture", "del": "struck-out text"}
_BULLET = re.compile(r"^[ \t]*[•‣⁃∙·■-◿✓✔☐-☒★☆➔-➾→–][ \t]+", re.M)
_CHECKBOX = re.compile(r"^([ \t]*[-*+] )\[[ xX]\] ", re.M)
_MULTIPLICATION = re.compile(r"(?<=[0-9A-Za-z])\*(?=[0-9A-Za-z])")  # Markdown would read 2*3*4 as 234
_ITALIC_DIRECTION = re.compile(  # "Hi. *leans in* Listen.", which Markdown would take for emphasis
    rf"(?:(?:^|(?<=[.!?…] ))\*(?=[a-z])|(?<!\S)\*(?=(?i:{STAGE_DIRECTION})\*))([\w ,'-]{{3,60}})\*(?= *$| +[A-Z])", re.M
)


class Pause(NamedTuple):
    seconds: float


def read_markup(text: str) -> list[str | Pause]:
    """Each heading, list item, table row and line, as plain text. A lone tag such as <laugh> stays as written."""
    text = _CHECKBOX.sub(r"\1", _BULLET.sub("- ", text))
    text = _ITALIC_DIRECTION.sub(r"[\1]", _MULTIPLICATION.sub(r"\\*", text))
    reader = _HtmlReader()
    reader.feed(_markdown().render(text))
    reader.close()
    reader.end_block()
    return reader.parts


@cache
def _markdown() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # Indented prose is no code, and "[Ann]: Hello" is no link's definition, which would vanish.
    markdown = MarkdownIt(options_update={"maxNesting": 40}).enable(["table", "strikethrough"])
    markdown.disable(["code", "reference", "html_block"])
    markdown.add_render_rule("s_open", lambda *_: "<del>")  # in SSML, <s> is a sentence
    # An item's number is said: it may be all that a line holds, as in "42."
    markdown.add_render_rule("list_item_open", lambda _, tokens, index, *__: _item(tokens[index].info))
    return markdown


def _item(number: str) -> str:
    return f"<li>{number}. " if number else "<li>"


class _HtmlReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str | Pause] = []
        self._block = ""
        self._cells: list[str] = []

    def handle_data(self, data: str) -> None:
        self._block += re.sub(r"\*\*+", "", data)  # bold that opens in one live text and closes in the next

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        is_known = _BLOCK_TAG.fullmatch(tag) or tag in _INLINE_TAGS
        if tag == "break":
            self.end_block()
            self.parts.append(_pause(dict(attrs)))
        elif tag in _UNSPEAKABLE_TAGS:
            raise _unspeakable(tag)
        elif any(value is None for _, value in attrs) or not (is_known or attrs):  # a<b and c>d, or a cue
            self._block += self.get_starttag_text() or ""
        elif not is_known:
            raise _unspeakable(tag)
        elif tag not in _INLINE_TAGS:
            self.end_block()

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._cells.append(" ".join(self._block.split()))
            self._block = ""
        elif _BLOCK_TAG.fullmatch(tag):
            self.end_block()
        elif tag not in (*_INLINE_TAGS, "break"):
            raise _unspeakable(tag)

    def end_block(self) -> None:
        self.parts += _unwrap(", ".join(filter(None, [*self._cells, self._block.strip()])))
        self._block, self._cells = "", []


def _unspeakable(tag: str) -> InputError:
    what = _UNSPEAKABLE_TAGS.get(tag, f"the tag <{tag:.40}>")
    return InputError(f"The text has {what}, which cannot be spoken: remove it.", "text")


def _pause(attributes: dict[str, str | None]) -> Pause:
    time, strength = attributes.get("time"), attributes.get("strength") or "medium"
    if attributes.keys() <= {"strength"} and strength in BREAK_SECONDS:
        return Pause(BREAK_SECONDS[strength])
    if match := re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?(m?s)", time or ""):
        seconds = float(match[1]) / (1000 if match[2] == "ms" else 1)
        if seconds <= MAX_PAUSE_SECONDS:
            return Pause(seconds)
    given = f"{next(iter(attributes.values()))!r:.40}"
    raise InputError(f'A <break> takes up to {MAX_PAUSE_SECONDS} s, as time="1s" or "500ms", not {given}.', "text")


def _unwrap(paragraph: str) -> list[str]:
    """Its lines, with those joined that an editor broke in the middle of a sentence."""
    lines = [" ".join(line.split()) for line in paragraph.splitlines() if line.strip()]
    is_prose = paragraph.rstrip("\"'”’)").endswith((".", "!", "?", "。", "！", "？"))
    joined = lines[:1]
    for line, following in pairwise(lines):
        if following[0].islower():
            is_wrapped = len(line) >= 40 or (is_prose and len(line.split()) >= 3)
        else:
            is_wrapped = is_prose and len(line) >= 60
        if is_wrapped:
            joined[-1] += f" {following}"
        else:
            joined.append(following)
    return joined
