"""A text that is SRT or WebVTT, as subtitle editors and video sites save them: what to say, and when."""

import html
import io
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from warmtalk.config.script import NO_TIMECODE, Cue, TimecodeSpan, Turn, dialogue_turns, format_timestamp, parse_time
from warmtalk.errors import InputError
from warmtalk.speech.text import has_words, quote_some

_HOUR = 3600
_LOOKS_LIKE_TIMES = re.compile(r"^[ \t]*[0-9]+:[0-9:.,;]+[ \t]*(?:[-–—]+ ?>|→)[ \t]*[0-9]+:", re.M)
_TIMES = {  # a line of times, by FFmpeg's name for the format
    "srt": re.compile(r"\s*{0}\s*-->\s*{0}(?:\s.*)?".format(r"[0-9]{1,2}:[0-5]?[0-9]:[0-5]?[0-9][,.][0-9]{3}")),
    "webvtt": re.compile(r"{0}\s*-->\s*{0}(?:\s.*)?".format(r"(?:[0-9]{1,2}:)?[0-5][0-9]:[0-5][0-9]\.[0-9]{3}")),
}
_EXAMPLES = {"srt": "00:01:02,500 --> 00:01:04,000", "webvtt": "00:01:02.500 --> 00:01:04.000"}
_WORD_TIME = re.compile(r"<[0-9:]+\.[0-9]{3}>")
_STYLING = re.compile(
    r"<rt>[^<]*|</?(?:[ibusc]|v|em|strong|span|font|lang|ruby|r[tp])(?:[\s.][^<>]*)?>"
    rf"|{_WORD_TIME.pattern}|\{{(?:\\[^{{}}]*|/?[ibu]|[ycfsp]:[^{{}}]*)\}}",
    re.I,
)
_LINE_BREAK = re.compile(r"\\N|<br ?/?>")
_VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)? ([^<>]+)>")
_SPEAKER_DASH = re.compile(r"^(?:[-–—](?![0-9])|>>)\s*", re.M)
_SOUND = re.compile(r"\[[^\[\]]*\]|^\([^()]*\)$|\([A-Z][A-Z ,'-]* [A-Z]+\)|^\([A-Za-z ]{3,}\)|[♪♫]+", re.M)


class ScriptCue(NamedTuple):
    number: int
    shown: Cue  # as a subtitle: with its own line breaks, and no styling
    turns: list[Turn]  # what is spoken, if anything


class TimedScript(NamedTuple):
    cues: list[ScriptCue]  # in order of their starts
    origin: float  # the time in the file at which the video begins
    notes: list[str]

    @property
    def seconds(self) -> float:
        return max(cue.shown.end for cue in self.cues)

    def label(self, cue: ScriptCue) -> str:
        return f"cue {cue.number} ({format_timestamp(self.origin + cue.shown.start)})"


def is_timed(text: str) -> bool:
    return text.lstrip().startswith("WEBVTT") or bool(_LOOKS_LIKE_TIMES.search(text))


@lru_cache(4)
def read_timed_script(text: str, timecode: TimecodeSpan = NO_TIMECODE) -> TimedScript:
    """For a text that `is_timed`, and a source with that `timecode`. Raises `InputError`."""
    written, notes = _demux(text), []
    if _WORD_TIME.search(text):
        written = list(_without_rolled_lines(written))
    if origin := _origin(written[0].start, timecode) if written else 0:
        notes.append(f"The cues are in broadcast time, so the video begins at their {format_timestamp(origin)}.")

    is_dialogue, speaker = bool(dialogue_turns(text)), 0
    cues: list[ScriptCue] = []
    sounds: list[str] = []
    for number, (start, end, styled) in enumerate(written, 1):
        turns = [Turn(speaker, plain := _plain(styled))]
        if is_dialogue:  # a mark holds until the next one
            turns = dialogue_turns(f"(s{speaker + 1}) {plain}") or turns
            speaker, plain = turns[-1].speaker, "".join(turn.text for turn in turns).strip()
        spoken = []
        for turn in turns:
            lines = _SPEAKER_DASH.sub("", turn.text.strip())
            sounds += _SOUND.findall(lines)
            if has_words(words := " ".join(_SOUND.sub(" ", lines).split())):
                spoken.append(Turn(turn.speaker, words))
        if plain:
            cues.append(ScriptCue(number, Cue(start - origin, end - origin, plain), spoken))
    if not any(cue.turns for cue in cues):
        raise InputError("The subtitles have no words to speak.", "text")
    if sounds:
        notes.append(f"Descriptions of sounds are not spoken: {quote_some(sounds)}.")
    if len(set(names := _VOICE_TAG.findall(text))) > 1 and not is_dialogue:
        notes.append(f"One voice speaks for {quote_some(names)}: for two, mark the turns (s1) and (s2).")
    return TimedScript(cues, origin, notes)


def _origin(first_cue: float, timecode: TimecodeSpan) -> float:
    """The source's timecode, if the cue lies within the video only when counted from that. Or else the whole hour."""
    seconds = timecode.end - timecode.start
    return timecode.start if max(timecode.start, seconds) <= first_cue < timecode.end else first_cue // _HOUR * _HOUR


def _demux(text: str) -> list[Cue]:
    """FFmpeg passes over what it cannot read, or mends it by guessing, so the lines of times are checked first."""
    import av

    lines = re.split(r"\r\n|\r|\n", text.rstrip())
    format = "webvtt" if text.lstrip().startswith("WEBVTT") else "srt"
    timings = [index for index, line in enumerate(lines) if "-->" in line or _LOOKS_LIKE_TIMES.match(line)]
    for index in timings:
        where = f"Line {index + 1} of the subtitles, {lines[index].strip()!r:.70},"
        if not _TIMES[format].fullmatch(lines[index]):
            raise InputError(f"{where} must be like {_EXAMPLES[format]}.", "text")
        start, end = (parse_time(time.split()[0]) or 0 for time in lines[index].split("-->")[:2])
        if end <= start:
            raise InputError(f"{where} must end after it starts.", "text")
        if format == "webvtt" and all(lines[max(index - 2, 0) : index]):
            raise InputError(f"{where} needs an empty line before its cue.", "text")
    if format == "srt" and any(map(str.isalpha, before := " ".join(lines[: timings[0]]).strip())):
        raise InputError(f"The subtitles have words before their first cue: {before!r:.70}.", "text")
    with av.open(io.BytesIO("\n".join(lines).lstrip().encode()), "r", format) as container:
        return [
            Cue(packet.pts / 1000, (packet.pts + (packet.duration or 0)) / 1000, bytes(packet).decode())
            for packet in container.demux()
            if packet.pts is not None
        ]


def _without_rolled_lines(cues: list[Cue]) -> Iterator[Cue]:
    """Automatic captions roll: each cue begins with the line that the one before it ended with."""
    last_line = ""
    for cue in cues:
        lines = _plain(cue.text).splitlines()
        new = (
            lines[1:] if lines[:1] == [last_line] and not _WORD_TIME.search(cue.text.strip().split("\n")[0]) else lines
        )
        last_line = lines[-1] if lines else last_line
        yield cue._replace(text="\n".join(new))


def _plain(styled: str) -> str:
    text = html.unescape(_STYLING.sub("", _LINE_BREAK.sub("\n", styled))).replace("\\h", " ")
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
