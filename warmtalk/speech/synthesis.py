"""Checking a text, and speaking it: to WAV files, or in blocks for a live session."""

from __future__ import annotations

import errno
import logging
import wave
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING

from warmtalk.config.script import Turn, dialogue_turns
from warmtalk.errors import InputError, UnavailableError
from warmtalk.speech.markup import Pause
from warmtalk.speech.server import SpeechServer
from warmtalk.speech.text import Sentence, find_emoji, has_words, prepare_text, quote_some
from warmtalk.speech.voice import DEFAULT_PIPER_VOICE, Voice
from warmtalk.speech.wav import is_our_speech, wav_writer
from warmtalk.system.outputs import check_output

if TYPE_CHECKING:
    from warmtalk.media.read.audio import Samples
    from warmtalk.speech.piper import Piper

log = logging.getLogger(__name__)

MAX_CHARACTERS = 50_000  # nearly an hour of speech
MAX_TOTAL_PAUSE_SECONDS = 600
CHARACTERS_PER_SECOND = 15
TURN_PAUSE_SECONDS = 0.3


def speak(text: str, output: Path, voice: Voice, *, overwrite: bool = False) -> None:
    """Write `text`, spoken, as a mono WAV that appears only when whole. Raises `InputError` or `UnavailableError`."""
    speak_turns(text, {Path(output): voice}, overwrite=overwrite)


def speak_turns(text: str, speakers: dict[Path, Voice], *, overwrite: bool = False) -> None:
    """As `speak`. A dialogue has two `speakers`: their WAVs are of one length, each silent during the other's turns."""
    for path in speakers:
        check_output(Path(path), is_our_speech, overwrite=overwrite)
    try:
        notes = write_speech(text, speakers)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UnavailableError("The spoken text could not be stored: the disk is full.") from error
        raise InputError(f"{next(iter(speakers))} cannot be written: {error.strerror}.") from error
    for note in notes:
        log.warning(note)


def check_text(text: str, *voices: Voice) -> list[str]:
    """Raise if this voice, or these two in a dialogue, cannot speak this text. Return notes on what is not spoken.

    It is quick: it loads no voice, and asks no server.
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The text is too long: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.", "text"
        )
    engines = [_engine(voice) for voice in voices]
    spoken: list[list[Sentence]] = [[] for _ in voices]
    pause_seconds = 0.0
    for speaker, words in _turns(text, len(voices)):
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
    if emoji := find_emoji(text):
        notes.append(f"Emoji are not spoken: {quote_some(emoji)}.")
    return notes


def estimate_seconds(text: str) -> float:
    return len(text) / CHARACTERS_PER_SECOND


def write_speech(text: str, speakers: dict[Path, Voice]) -> list[str]:
    """`speak_turns`, for a caller that reports an `OSError` and `check_text`'s notes in its own way."""
    notes = check_text(text, *speakers.values())
    engines = [_engine(voice) for voice in speakers.values()]
    parts: list[tuple[int, Sentence | Pause]] = []
    for speaker, words in _turns(text, len(engines)):
        if parts:
            parts.append((speaker, Pause(TURN_PAUSE_SECONDS)))
        parts += [(speaker, part) for part in prepare_text(words, engines[speaker].language)]
    with ExitStack() as stack:
        wavs: list[wave.Wave_write] = []
        for speaker, rate, samples in _sound(parts, engines):
            wavs = wavs or [stack.enter_context(wav_writer(path, rate)) for path in speakers]
            pcm = (samples.clip(-1, 1) * 32767).round().astype("int16").tobytes()
            for index, wav in enumerate(wavs):
                wav.writeframes(pcm if index == speaker else bytes(len(pcm)))
    return notes


def synthesizer(voice: Voice, streamed: bool = False) -> Callable[[str], Iterator[tuple[int, Samples]]]:
    """A function from a checked text to its sound, in blocks of one sample rate. It loads the voice on first use.

    Piper gives a sentence at a time. With `streamed`, so does a speech server, and in blocks as they arrive.
    """
    engine = _engine(voice, streamed)

    def synthesize(text: str) -> Iterator[tuple[int, Samples]]:
        parts = [(0, part) for turn in _turns(text, 1) for part in prepare_text(turn.text, engine.language)]
        return ((rate, samples[:, 0]) for _, rate, samples in _sound(parts, [engine]))

    return synthesize


def _engine(voice: Voice, streamed: bool = False) -> Piper | SpeechServer:
    if voice.url:
        return SpeechServer(voice, streamed)
    from warmtalk.speech.piper import Piper  # compiles the patterns of English

    return Piper(voice.voice or DEFAULT_PIPER_VOICE)


def _turns(text: str, voices: int) -> list[Turn]:
    turns = dialogue_turns(text) or [Turn(0, text)]
    if any(turn.speaker >= voices for turn in turns):
        raise InputError("The text is a dialogue, (s1) … (s2) …, and only one voice speaks here.", "text")
    return turns


def _sound(
    parts: list[tuple[int, Sentence | Pause]], engines: list[Piper | SpeechServer]
) -> Iterator[tuple[int, int, Samples]]:
    """Each block's speaker, rate and samples. The first sentence sets the rate, so a pause before it has to wait."""
    from warmtalk.media.read.audio import resample, silence

    rate, pause = 0, 0.0
    for (speaker, _), run in groupby(parts, lambda part: (part[0], type(part[1]))):
        group = [part for _, part in run]
        pause += sum(part.seconds for part in group if isinstance(part, Pause))
        for own_rate, blocks in engines[speaker].speak([part for part in group if isinstance(part, Sentence)]):
            rate = rate or own_rate
            for samples in chain(silence(round(pause * rate), 1), resample(blocks, own_rate, rate, 1)):
                yield speaker, rate, samples
            pause = 0
    yield from ((0, rate, samples) for samples in silence(round(pause * rate), 1))
