"""What was said and when becomes subtitles that a player can show."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from warmtalk.config.script import Cue

LINE_COLUMNS, LINES = 42, 2  # the usual limits in broadcasting
MIN_SECONDS, HOLD_SECONDS = 1.0, 0.3  # for which a sentence stays in all, and after its last sound

_VOICE_TAG = re.compile(r"</?[a-zA-Z|][^<>]*(?<! )>")  # for a speech server to act on, such as <laugh>


def sentence_subtitles(sentences: Sequence[Cue]) -> Iterator[Cue]:
    """A sentence that is too long for the screen is cut, and its time shared out by the length of the parts."""
    next_starts = [*(sentence.start for sentence in sentences[1:]), float("inf")]
    for (start, end, text), next_start in zip(sentences, next_starts, strict=False):
        lines = _wrap(" ".join(_VOICE_TAG.sub(" ", text).split()))
        parts = ["\n".join(lines[first : first + LINES]) for first in range(0, len(lines), LINES)]
        lengths = [0, *accumulate(map(len, parts))]
        times = [start + (end - start) * length / lengths[-1] for length in lengths[:-1]]
        times.append(min(next_start, max(end + HOLD_SECONDS, start + MIN_SECONDS)))
        yield from (Cue(*span, part) for span, part in zip(pairwise(times), parts, strict=True))


def without_overlaps(cues: Sequence[Cue]) -> list[Cue]:
    """An MP4 shows one subtitle at a time, so cues that overlap share one for as long as they do."""
    waiting = sorted(
        (Cue(round(start, 3), round(end, 3), text) for start, end, text in cues), key=lambda cue: cue.start
    )
    times = sorted({time for cue in waiting for time in (cue.start, cue.end)})
    shown: list[Cue] = []
    subtitles = []
    for start, end in pairwise(times):
        while waiting and waiting[0].start <= start:
            shown.append(waiting.pop(0))
        if shown := [cue for cue in shown if cue.end > start]:
            subtitles.append(Cue(start, end, "\n".join(cue.text for cue in shown[-LINES:])))
    return subtitles


def _wrap(text: str) -> list[str]:
    """The fewest lines that fit, as even as they can be. Chinese and Japanese are twice as wide, and have no spaces."""
    is_wide = 2 * sum(unicodedata.east_asian_width(each) in "WF" for each in text) > len(text)
    columns = LINE_COLUMNS // 2 if is_wide else LINE_COLUMNS

    def wrap(width: int) -> list[str]:
        return textwrap.wrap(text, width, break_long_words=is_wide, break_on_hyphens=False)

    fewest = len(wrap(columns))
    return next(lines for width in range(columns // 2, columns + 1) if len(lines := wrap(width)) <= fewest)
