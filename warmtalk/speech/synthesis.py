"""Checking a text, and speaking it: to WAV files, or in blocks for a live session."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from warmtalk.config.script import NO_TIMECODE, Cue, TimecodeSpan, Turn, dialogue_turns
from warmtalk.errors import InputError, UnavailableError, abbreviate
from warmtalk.speech.cues import TimedScript, is_timed, read_timed_script
from warmtalk.speech.markup import Pause
from warmtalk.speech.server import SpeechServer
from warmtalk.speech.subtitles import sentence_subtitles, without_overlaps
from warmtalk.speech.text import Sentence, find_emoji, has_words, prepare_text, quote_some
from warmtalk.speech.voice import DEFAULT_PIPER_VOICE, Voice
from warmtalk.speech.wav import SpeechWriter, Transcript, is_our_speech
from warmtalk.system.machine import is_disk_full
from warmtalk.system.outputs import check_output

if TYPE_CHECKING:
    from warmtalk.media.read.audio import Samples
    from warmtalk.speech.piper import Piper

log = logging.getLogger(__name__)

MAX_CHARACTERS = 50_000  # nearly an hour of speech
MAX_TOTAL_PAUSE_SECONDS = 600
CHARACTERS_PER_SECOND = 15
TURN_PAUSE_SECONDS = 0.3
LATE_CUE_PAUSE_SECONDS = 0.1  # before a cue that had to wait for the one before it
OVERRUN_SECONDS = 0.05  # less is not worth a note
MAX_LISTED_CUES = 100
AUDIBLE = 0.003  # of full scale: -50 dB

Parts = list[tuple[int, Sentence | Pause]]  # each with its speaker


class _Block(NamedTuple):
    speaker: int
    rate: int
    samples: Samples
    part: int  # the index of the sentence that it is of, or of the first of those that were spoken together


def speak(text: str, output: Path, voice: Voice, *, overwrite: bool = False) -> None:
    """Write `text`, spoken, as a mono WAV that appears only when whole. Raises `InputError` or `UnavailableError`."""
    speak_turns(text, {Path(output): voice}, overwrite=overwrite)


def speak_turns(text: str, speakers: dict[Path, Voice], *, overwrite: bool = False) -> None:
    """As `speak`. A dialogue has two `speakers`: their WAVs are of one length, each silent during the other's turns."""
    for path in speakers:
        check_output(Path(path), is_our_speech, overwrite=overwrite)
    with as_speech_error(next(iter(speakers))):
        notes = write_speech(text, speakers)
    for note in notes:
        log.warning(note)


@contextmanager
def as_speech_error(path: Path) -> Iterator[None]:
    """For what a disk raises in `write_speech`."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise UnavailableError("The spoken text could not be stored: the disk is full.") from error
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def check_text(text: str, *voices: Voice, timecode: TimecodeSpan = NO_TIMECODE) -> list[str]:
    """Raise if this voice, or these two in a dialogue, cannot speak this text. Return notes on what is not spoken.

    It is quick: it loads no voice, and asks no server.
    """
    script = read_timed_script(text, timecode) if is_timed(text) else None
    turns = [turn for cue in script.cues for turn in cue.turns] if script else [Turn(0, text)]
    if (characters := sum(len(turn.text) for turn in turns)) > MAX_CHARACTERS:
        raise InputError(
            f"The text is too long: {characters:,} characters, and the limit is {MAX_CHARACTERS:,}.", "text"
        )
    engines = [_engine(voice) for voice in voices]
    spoken: list[list[Sentence]] = [[] for _ in voices]
    pause_seconds = 0.0
    for speaker, words in _one_voice_each(turns, len(voices)) if script else _turns(text, len(voices)):
        for part in prepare_text(words, engines[speaker].language):
            if isinstance(part, Pause):
                pause_seconds += part.seconds
            else:
                spoken[speaker].append(part)
    if not any(has_words(sentence.text) for sentence in chain(*spoken)):
        raise InputError("The text has no words to speak.", "text")
    if pause_seconds > MAX_TOTAL_PAUSE_SECONDS:
        raise InputError(f"The text's pauses last over the limit of {MAX_TOTAL_PAUSE_SECONDS} s in all.", "text")
    notes = [note for engine, sentences in zip(engines, spoken, strict=True) for note in engine.check(sentences)]
    if emoji := [each for turn in turns for each in find_emoji(turn.text)]:
        notes.append(f"Emoji are not spoken: {quote_some(emoji)}.")
    return [*(script.notes if script else ()), *notes]


def estimate_seconds(text: str, timecode: TimecodeSpan = NO_TIMECODE) -> float:
    if is_timed(text):
        with suppress(InputError):  # which `check_text` reports
            script = read_timed_script(text, timecode)
            return max(script.seconds, sum(len(cue.shown.text) for cue in script.cues) / CHARACTERS_PER_SECOND)
    return len(text) / CHARACTERS_PER_SECOND


def write_speech(
    text: str, speakers: dict[Path, Voice], subtitles: bool = False, timecode: TimecodeSpan = NO_TIMECODE
) -> list[str]:
    """`speak_turns`, for a caller that reports an `OSError` and the notes in its own way.

    A speech server sounds best given many sentences at once. For `subtitles` it gets one at a time, to time them.
    """
    transcript = Transcript(notes=check_text(text, *speakers.values(), timecode=timecode))
    engines = [_engine(voice) for voice in speakers.values()]
    with SpeechWriter(speakers, transcript) as writer:
        if is_timed(text):
            cues, notes = _speak_cues(read_timed_script(text, timecode), engines, writer)
            transcript.notes += notes
        else:
            by_sentence = subtitles or not any(voice.url for voice in speakers.values())
            sentences = _speak_in_order(_parts(_turns(text, len(engines)), engines), engines, writer, by_sentence)
            cues = list(sentence_subtitles(sentences)) if by_sentence else []
        transcript.subtitles = without_overlaps(cues)
    return transcript.notes


def _speak_in_order(
    parts: Parts, engines: list[Piper | SpeechServer], writer: SpeechWriter, by_sentence: bool
) -> list[Cue]:
    """Returns each sentence as it was written, from its first sound to its last."""
    sentences: dict[int, Cue] = {}
    for speaker, rate, samples, index in _sound(parts, engines, by_sentence):
        if (audible := _audible(samples)) and isinstance(sentence := parts[index][1], Sentence):
            start = sentences[index].start if index in sentences else writer.seconds + audible.start / rate
            sentences[index] = Cue(start, writer.seconds + audible.stop / rate, sentence.written)
        writer.write(speaker, rate, samples)
    return list(sentences.values())


def _speak_cues(
    script: TimedScript, engines: list[Piper | SpeechServer], writer: SpeechWriter
) -> tuple[list[Cue], list[str]]:
    """Each cue at its time, or as soon as the voice is free. No word is cut or hurried.

    Returns the subtitles, which move and stretch with the speech, and notes on the cues where they had to.
    """
    subtitles, overran, late = [], [], []
    for cue in script.cues:
        start, end, text = cue.shown
        if blocks := _trimmed(list(_sound(_parts(cue.turns, engines), engines, rate=writer.rate))):
            if writer.seconds > start:
                start = writer.seconds + LATE_CUE_PAUSE_SECONDS
                late.append(f"{script.label(cue)} by {start - cue.shown.start:.2f} s")
            writer.wait_until(start, blocks[0].rate)
            for block in blocks:
                writer.write(block.speaker, block.rate, block.samples)
            if (excess := (writer.seconds - start) - (end - cue.shown.start)) > OVERRUN_SECONDS:
                overran.append(f"{script.label(cue)} by {excess:.2f} s")
            end = max(end, writer.seconds)
        subtitles.append(Cue(start, end, text))
    if not writer.rate:
        raise InputError("The subtitles have no words to speak.", "text")
    writer.wait_until(script.seconds, writer.rate)
    findings = {"These cues overran their time": overran, "These cues start late, since the voice was busy": late}
    return subtitles, [f"{what}: {abbreviate(cues, MAX_LISTED_CUES)}." for what, cues in findings.items() if cues]


def synthesizer(voice: Voice, streamed: bool = False) -> Callable[[str], Iterator[tuple[int, Samples]]]:
    """A function from a checked text to its sound, in blocks of one sample rate. It loads the voice on first use.

    Piper gives a sentence at a time. With `streamed`, so does a speech server, and in blocks as they arrive.
    """
    engine = _engine(voice, streamed)

    def synthesize(text: str) -> Iterator[tuple[int, Samples]]:
        if is_timed(text):
            raise InputError("The text is SRT or WebVTT, whose times a live session cannot keep.", "text")
        parts = [(0, part) for turn in _turns(text, 1) for part in prepare_text(turn.text, engine.language)]
        return ((block.rate, block.samples[:, 0]) for block in _sound(parts, [engine]))

    return synthesize


def _engine(voice: Voice, streamed: bool = False) -> Piper | SpeechServer:
    if voice.url:
        return SpeechServer(voice, streamed)
    from warmtalk.speech.piper import Piper  # compiles the patterns of English

    return Piper(voice.voice or DEFAULT_PIPER_VOICE)


def _turns(text: str, voices: int) -> list[Turn]:
    return _one_voice_each(dialogue_turns(text) or [Turn(0, text)], voices)


def _one_voice_each(turns: list[Turn], voices: int) -> list[Turn]:
    if any(turn.speaker >= voices for turn in turns):
        raise InputError("The text is a dialogue, (s1) … (s2) …, and only one voice speaks here.", "text")
    return turns


def _parts(turns: Iterable[Turn], engines: list[Piper | SpeechServer]) -> Parts:
    parts: Parts = []
    for speaker, words in turns:
        if parts:
            parts.append((speaker, Pause(TURN_PAUSE_SECONDS)))
        parts += [(speaker, part) for part in prepare_text(words, engines[speaker].language)]
    return parts


def _sound(
    parts: Parts, engines: list[Piper | SpeechServer], by_sentence: bool = False, rate: int = 0
) -> Iterator[_Block]:
    """With no `rate`, the first sentence sets it, so a pause before that has to wait."""
    from warmtalk.media.read.audio import resample, silence

    def spoken_together(index: int) -> object:
        return index if by_sentence else (parts[index][0], type(parts[index][1]))

    pause = 0.0
    for _, run in groupby(range(len(parts)), spoken_together):
        indices = list(run)
        speaker, group = parts[indices[0]][0], [parts[index][1] for index in indices]
        pause += sum(part.seconds for part in group if isinstance(part, Pause))
        for own_rate, blocks in engines[speaker].speak([part for part in group if isinstance(part, Sentence)]):
            rate = rate or own_rate
            for samples in chain(silence(round(pause * rate), 1), resample(blocks, own_rate, rate, 1)):
                yield _Block(speaker, rate, samples, indices[0])
            pause = 0
    yield from (_Block(0, rate, samples, len(parts) - 1) for samples in silence(round(pause * rate), 1))


def _audible(samples: Samples) -> range:
    """From the first sample that can be heard to the last."""
    loud = (abs(samples) > AUDIBLE).nonzero()[0]
    return range(loud[0], loud[-1] + 1) if len(loud) else range(0)


def _trimmed(blocks: list[_Block]) -> list[_Block]:
    """Without the silence that a voice leaves at each end, which would make a cue late, or seem to overrun."""
    if not (heard := [index for index, block in enumerate(blocks) if _audible(block.samples)]):
        return blocks
    blocks = blocks[heard[0] : heard[-1] + 1]
    blocks[-1] = blocks[-1]._replace(samples=blocks[-1].samples[: _audible(blocks[-1].samples).stop])
    blocks[0] = blocks[0]._replace(samples=blocks[0].samples[_audible(blocks[0].samples).start :])
    return blocks
