"""A text as people and language models write it becomes the sentences and pauses that any voice is given."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from warmtalk.errors import InputError
from warmtalk.speech.markup import STAGE_DIRECTION, Pause, read_markup

MAX_SIZE = 500  # at once: Piper's memory grows with its square, and speech servers cut their answer at about 1,200

_EMOJI = regex.compile(
    r"(?V1)(?:[[\p{Extended_Pictographic}\p{Emoji_Presentation}☆♡✓]--[©®™‼⁉↔]][\ufe0e\ufe0f\u200d\U000e0020-\U000e007f]*)+"
    r"|(?<!\S)(?:[:;]-?[)(DP]|:[a-z][a-z_]+:)(?![^\s.,!?])"
)
_INVISIBLE = regex.compile(r"(?V1)[[\p{Cf}\p{Variation_Selector}\u20e3]--[\u200c\u200d]]")  # Persian needs those two
_CUE = regex.compile(
    r"\[+[^\[\]]{1,200}\]+|【[^【】]{1,200}】|\{+[^{}]{1,200}\}+"  # [laughs], a citation, a template's {name}
    r"|</?[\p{L}|][^<>]{0,200}(?<! )>"
    rf"|(?i:\({STAGE_DIRECTION}\))"
    # A remark in parentheses that stands between two sentences:
    r"|(?<=^|[.!?…] |[。！？])[(（](?:\p{L}{2}|\p{Han})[\p{L} ,'-]{0,60}[)）](?=\.?$| \p{Lu}|\p{Lo})"
)
_CUTS = (r"(?<=\p{Sentence_Terminal}\s|[。！？])", r"(?<=[,;:—]\s|[，、；：])", r"(?<=\s)", r"(?<=.)(?!\p{M})")


class Sentence(NamedTuple):
    text: str  # as written, without its markup
    ends_item: bool = False  # a heading, list item or line that its writer ended with no full stop

    @property
    def written(self) -> str:
        """Without the full stop that an item is given for the voice's sake."""
        return self.text[:-1] if self.ends_item and self.text.endswith((".", "。")) else self.text


def prepare_text(text: str, language: str = "en") -> list[Sentence | Pause]:
    """`language` only says which abbreviations do not end a sentence. Raises `InputError`."""
    parts = read_markup(_EMOJI.sub(" ", _repair(text)))
    prepared: list[Sentence | Pause] = []
    for index, part in enumerate(parts):
        if isinstance(part, Pause):
            prepared.append(part)
            continue
        line = regex.sub(r" (?=[.,](?: |$))", "", _INVISIBLE.sub("", part))  # where an emoji stood
        is_item = _lacks_full_stop(line) and index + 1 < len(parts) and isinstance(parts[index + 1], str)
        sentences = split_sentences(_punctuated(line) if is_item else line, language)
        pieces = [piece.strip() for sentence in sentences for piece in _split_to_size(sentence) if piece.strip()]
        prepared += [Sentence(piece) for piece in pieces[:-1]] + [Sentence(piece, is_item) for piece in pieces[-1:]]
    return prepared


def split_sentences(line: str, language: str) -> list[str]:
    import sentencex

    sentences: list[str] = []
    for piece in sentencex.segment(language, line):
        # The segmenter does not know every abbreviation: "on Sat. at noon" goes on.
        if sentences and (not has_words(piece) or (piece[0].islower() and sentences[-1].endswith(". "))):
            sentences[-1] += piece
        else:
            sentences.append(piece)
    return [sentence.strip() for sentence in sentences if regex.search(r"[\p{L}\p{N}\p{S}]", sentence)]


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def find_emoji(text: str) -> list[str]:
    return _EMOJI.findall(text)


def find_cues(text: str) -> list[str]:
    """Stage directions, tags and placeholders: what is written for someone to act on, and not to read out."""
    return _CUE.findall(text)


def quote_some(found: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(found))
    named = ", ".join(repr(each if len(each) <= 40 else f"{each[:39]}…") for each in distinct[:5])
    return named if len(distinct) <= 5 else f"{named} and {len(distinct) - 5} more"


def pack(pieces: Iterable[str]) -> Iterator[str]:
    """Neighbours joined, as far as they fit in `MAX_SIZE` together."""
    packed, size = "", 0
    for piece in pieces:
        if packed and size + _size(piece) > MAX_SIZE:
            yield packed
            packed, size = "", 0
        packed, size = packed + piece, size + _size(piece)
    if packed:
        yield packed


def _size(text: str) -> int:
    """In English letters' worth of speech. A digit or a CJK character takes about three times as long to say."""
    return sum(3 if each.isdigit() or unicodedata.east_asian_width(each) in ("W", "F") else 1 for each in text)


def _split_to_size(text: str, cuts: tuple[str, ...] = _CUTS) -> list[str]:
    """Cut after a quoted sentence, or else a clause, or else a word."""
    if not cuts or _size(text) <= MAX_SIZE:
        return [text]
    return list(pack(piece for part in regex.split(cuts[0], text) for piece in _split_to_size(part, cuts[1:])))


def _lacks_full_stop(line: str) -> bool:
    return not regex.search(r"[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\"']*$", line)


def _punctuated(line: str) -> str:
    """A voice pauses only at punctuation."""
    if regex.search(r"\p{Terminal_Punctuation}$", line):
        return line
    return line + ("。" if regex.search(r"[\p{Han}\p{Hiragana}\p{Katakana}]$", line) else ".")


def _repair(text: str) -> str:
    """Composed accents, plain line breaks, no control characters, and no UTF-8 that was read as Latin-1."""
    import ftfy

    text = regex.sub(r"[\v\f]", "\n", text).replace("\0", " ")
    text = ftfy.fix_text(text, unescape_html=False, uncurl_quotes=False, fix_character_width=False)
    if damaged := regex.findall(r"\w{0,20}\ufffd\w{0,20}", text):
        raise InputError(f"The text has bytes that are not UTF-8, in {quote_some(damaged)}: save it as UTF-8.", "text")
    return text
