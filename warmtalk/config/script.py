"""What a request says over time: prompts that start later, subtitles, and the turns of a dialogue."""

import re
from typing import NamedTuple

from warmtalk.errors import InputError

_TIME = re.compile(
    r"(?:(?:([0-9]{1,2}):)?([0-9]{1,3}):)?([0-9]{1,6}(?:[.,][0-9]*)?|[.,][0-9]+)\s*(?:s|secs?|seconds?)?"
)
_TIMED_PROMPT = re.compile(r"\s*(\S+?)(?: s)?[:,]?(?: [-–—])?\s+(\S.*)", re.S)
_SPEAKER_MARK = re.compile(  # (s1), (S1): and, in Markdown, - **(S1):**
    r"(?:^[-*>#]{1,6} )?(?P<bold>\*{1,3}|_{1,3})?[(（](?P<letter>[sS])(?P<number>[0-9]{1,3})[)）]"
    r"(?P<colon>[*_]{0,3} ?[:：])?(?(bold)[*_]{0,3})(?: [-–—] )?[ \t]*",
    re.M,
)
_SPEAKER_LABEL = re.compile(  # at the start of a line: Speaker 1:, S1:, [S1] and **Speaker 1:**
    r"^(?:[-*>] )?\*{0,2}(?:(?:speaker ?|s)([0-9])\*{0,2}:|\[(?:speaker ?|s)([0-9])\]:?)\*{0,2}", re.M | re.I
)
_SENTENCE_END = re.compile(r"(?:\A|[\n\r.!?…:>。！？：।؟])[\s\ufeff\"'“”’»)*]*\Z")
_PREDICATE = re.compile(r"(?:and|or|is|was|has|[a-z]{3,}[^s\W]s(?<!thanks)) ")


class TimedPrompt(NamedTuple):
    seconds: float
    text: str

    @classmethod
    def parse(cls, line: str) -> "TimedPrompt":
        if not (match := _TIMED_PROMPT.fullmatch(line)) or (seconds := parse_time(match[1])) is None:
            raise InputError(f"prompt_at must be a time and a prompt, such as 12.5 She waves, not {line!r:.80}.")
        return cls(seconds, match[2].strip())


def parse_time(text: str) -> float | None:
    """The seconds in 12.5, 12,5 s, 1:30 or 00:01:30. None for anything else."""
    if not (match := _TIME.fullmatch(text)):
        return None
    return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))


class TimecodeSpan(NamedTuple):
    """The seconds that a video's own timecode shows at its start and at its end."""

    start: float
    end: float


NO_TIMECODE = TimecodeSpan(0, 0)


class Cue(NamedTuple):
    """A subtitle. It is stored as a list, so the order of the fields is fixed."""

    start: float  # seconds
    end: float
    text: str


def format_timestamp(seconds: float) -> str:
    """As in SRT: 00:01:02,500."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"


class Turn(NamedTuple):
    speaker: int  # 0 or 1
    text: str


def dialogue_turns(text: str) -> list[Turn]:
    """The turns of a text marked as upstream does, "(s1) Hello. (s2) Hi.", and none for any other text."""
    labelled = {first or second for first, second in _SPEAKER_LABEL.findall(text)}
    if len(labelled) > 1 and "-->" not in text:  # subtitles' labels choose no voice
        text = _SPEAKER_LABEL.sub(r"(s\1\2):", text)
    every_mark = list(_SPEAKER_MARK.finditer(text))
    marks = [mark for mark in every_mark if not _is_mention(mark)]
    if not any(map(_starts_a_sentence, marks)):
        return []
    if text[marks[0].end() :][:1].islower():  # its writer uses no capitals, so they tell nothing
        marks = every_mark
    if unknown := [mark["number"] for mark in marks if mark["number"] not in ("1", "2")]:
        raise InputError(f"The text has a speaker (s{unknown[0]}), and a dialogue has only (s1) and (s2).", "text")
    turns = [Turn(0, text[: marks[0].start()])]
    for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(text)], strict=True):
        turns.append(Turn(int(mark["number"]) - 1, text[mark.end() : end]))
    return [turn for turn in turns if any(map(str.isalnum, turn.text))]


def _is_mention(mark: re.Match[str]) -> bool:
    """True for a mark that its sentence is about, as in "The first heart sound (S1) is low"."""
    following = mark.string[mark.end() : mark.end() + 40]
    if following.startswith((",", ";", ")")) or re.match(r"\.(?!\.)", following):
        return True
    if mark["letter"] == "s" or mark["colon"]:
        return False
    return bool(_PREDICATE.match(following)) if _starts_a_sentence(mark) else following[:1].islower()


def _starts_a_sentence(mark: re.Match[str]) -> bool:
    return bool(_SENTENCE_END.search(mark.string, max(0, mark.start() - 40), mark.start()))
