"""What a request says over time: prompts that start later, and the turns of a dialogue."""

import re
from typing import NamedTuple

from warmtalk.errors import InputError

_TIMED_PROMPT = re.compile(r"\s*(?:([0-9]{1,3}):)?([0-9]{1,6}(?:[.,][0-9]*)?)s?\s+(\S.*)", re.S)
_SPEAKER_MARK = re.compile(r"\([sS]([0-9]{1,3})\)")


class TimedPrompt(NamedTuple):
    seconds: float
    text: str

    @classmethod
    def parse(cls, line: str) -> "TimedPrompt":
        if not (match := _TIMED_PROMPT.fullmatch(line)):
            raise InputError(f"prompt_at must be a time and a prompt, such as 12.5 She waves, not {line!r:.80}.")
        return cls(60 * int(match[1] or 0) + float(match[2].replace(",", ".")), match[3].strip())


class Turn(NamedTuple):
    speaker: int  # 0 or 1
    text: str


def dialogue_turns(text: str) -> list[Turn]:
    """The turns of a text marked as upstream does, "(s1) Hello. (s2) Hi.", and none for any other text."""
    opening, *marked = _SPEAKER_MARK.split(text)
    if unknown := [number for number in marked[::2] if number not in ("1", "2")]:
        raise InputError(f"The text has a speaker (s{unknown[0]}), and a dialogue has only (s1) and (s2).", "text")
    turns = [Turn(int(number) - 1, words) for number, words in zip(marked[::2], marked[1::2], strict=True)]
    return [turn for turn in [Turn(0, opening), *turns] if marked and any(map(str.isalnum, turn.text))]
