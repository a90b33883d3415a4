"""Text in place of a recording: spoken by a local Piper voice, or by an OpenAI-compatible speech server."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import tempfile
import unicodedata
import wave
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from warmtalk.config.options import Validated, option
from warmtalk.config.script import Turn, dialogue_turns
from warmtalk.errors import InputError, UnavailableError
from warmtalk.system.atomic import AtomicFile

if TYPE_CHECKING:
    import httpx
    from piper import PiperVoice

    from warmtalk.media.read.audio import Samples

PIPER_VOICES = "rhasspy/piper-voices"
DEFAULT_PIPER_VOICE = "en_US-ljspeech-medium"
SECOND_PIPER_VOICE = "en_US-john-medium"
TURN_PAUSE_SECONDS = 0.3
KEY_VARIABLE = "WARMTALK_SPEECH_KEY"
MAX_CHARACTERS = 50_000  # nearly an hour of speech
CHARACTERS_PER_SECOND = 15
PIPER_CHUNK = 500  # characters at once: its memory grows with the square of a sentence's length
SERVER_CHUNK = 4096  # the most that OpenAI's API takes
SERVER_TIMEOUT_SECONDS = 300.0

_FILE_SIGNATURES = (b"RIFF", b"ID3", b"OggS", b"fLaC")
_NOT_PCM = ("audio/mpeg", "text/", "application/json")  # content types
_PIPER_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<speaker>\w+)-(?P<quality>\w+)")


@dataclass(frozen=True, kw_only=True)
class Voice(Validated):
    """Who speaks a text. The operator declares this, since it names files or a server; a request chooses by name."""

    voice: str | None = option(
        None,
        "A Piper voice's name or .onnx file, or a voice of the speech server.",
        when_unset=DEFAULT_PIPER_VOICE,
    )
    voices: tuple[str, ...] = option(
        (), "Further voices that a request may choose. The first of them is a dialogue's second speaker."
    )
    url: str | None = option(None, "An OpenAI-compatible speech server, such as http://localhost:8091/v1.")
    model: str | None = option(None, "The speech server's model.")
    pcm_rate: int = option(
        24_000, "The sample rate of the PCM that the speech server streams to a live session.", minimum=8000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.url is not None:
            if not re.fullmatch(r"https?://[^/@\s]+\S*", self.url) or "@" in self.url:
                raise InputError(
                    f"the speech url must be like http://localhost:8091/v1, with any key in {KEY_VARIABLE}."
                )
        elif self.pcm_rate != Voice.pcm_rate:
            raise InputError("the speech pcm_rate has no effect without the url of a speech server.")
        elif self.model is not None:
            raise InputError("the speech model has no effect without the url of a speech server.")
        for name in () if self.url else filter(None, (self.voice, *self.voices)):
            if not (name.endswith(".onnx") or _PIPER_NAME.fullmatch(name)):
                raise InputError(
                    f"the voice must be an .onnx file or a Piper voice such as {DEFAULT_PIPER_VOICE}, not {name!r}."
                )

    @property
    def listed(self) -> dict[str, Voice]:
        """The voices that a request may choose, by names that hold no path. The first is the default."""
        if self.url:
            return {name or "default": replace(self, voice=name, voices=()) for name in (self.voice, *self.voices)}
        names = self.voice or DEFAULT_PIPER_VOICE, *(self.voices or [SECOND_PIPER_VOICE] * (self.voice is None))
        return {Path(name).name.removesuffix(".onnx"): Voice(voice=name) for name in names}

    def choose(self, names: str | None, text: str = "") -> list[Voice]:
        """A voice for each speaker of `text`: those named, with commas between, and then the first others listed."""
        listed, speakers = self.listed, 2 if dialogue_turns(text) else 1
        chosen = [name.strip() for name in names.split(",")] if names else []
        if unknown := [name for name in chosen if name not in listed]:
            raise InputError(f"voice must be one of {', '.join(listed)}, not {unknown[0]!r:.80}.", "voice")
        if len(chosen) > speakers:
            raise InputError(
                f"voice names {len(chosen)} voices, and only a dialogue, (s1) … (s2) …, takes two.", "voice"
            )
        chosen += [name for name in listed if name not in chosen]
        if len(chosen) < speakers:
            raise InputError("A dialogue needs a second voice: list one as speech.voices in the profile.", "voice")
        return [listed[name] for name in chosen[:speakers]]


def speak(text: str, output: Path, voice: Voice) -> None:
    """Write `text`, spoken, as a mono WAV that appears only when whole. Raises `InputError` or `UnavailableError`."""
    speak_turns(text, {Path(output): voice})


def speak_turns(text: str, speakers: dict[Path, Voice]) -> None:
    """As `speak`. A dialogue has two `speakers`: their WAVs are of one length, each silent during the other's turns."""
    try:
        write_speech(text, speakers)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UnavailableError("The spoken text could not be stored: the disk is full.") from error
        raise InputError(f"{next(iter(speakers))} cannot be written: {error.strerror}.") from error


def check_text(text: str, *voices: Voice) -> None:
    """Raise quickly, without speaking, if this voice, or these two in a dialogue, cannot speak this text."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The text is too long: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.", "text"
        )
    if not (turns := _turns(text, len(voices))):
        raise InputError("The text has no words to speak.", "text")
    for speaker, voice in enumerate(voices):
        if not voice.url:
            _check_piper(" ".join(turn.text for turn in turns if turn.speaker == speaker), voice)


def _turns(text: str, speakers: int) -> list[Turn]:
    return dialogue_turns(text) if speakers > 1 else [Turn(0, text)] * any(map(str.isalnum, text))


def _check_piper(text: str, voice: Voice) -> None:
    name = voice.voice or DEFAULT_PIPER_VOICE
    latin = [unicodedata.name(letter, "").startswith("LATIN") for letter in text if letter.isalpha()]
    if Path(name).name.startswith("en_") and 2 * sum(latin) < len(latin):  # it would only name each letter
        raise InputError(
            f"The voice {Path(name).name} cannot read this text's script: name another as speech.voice in a profile.",
            "text",
        )
    if not find_spec("piper"):
        raise UnavailableError(
            "Speaking a text needs Piper: run `python3 -m bootstrap install tts`, or install warmtalk[tts] with pip."
        )


def with_text_hash(hashes: Mapping[str, str], text: str, voices: list[Voice]) -> dict[str, str]:
    """A text and its voices stand for the recordings made of them, which need not come out the same twice."""
    described = json.dumps([text, [(Path(each.voice or "").name, each.model) for each in voices]])
    files = {role: digest for role, digest in hashes.items() if role not in ("audio", "second_audio")[: len(voices)]}
    return files | {"text": hashlib.sha256(described.encode()).hexdigest()}


def estimate_seconds(text: str) -> float:
    return len(text) / CHARACTERS_PER_SECOND


def write_speech(text: str, speakers: dict[Path, Voice]) -> None:
    """`speak_turns`, for a caller that reports an `OSError` in its own way."""
    from warmtalk.media.read.audio import resample, silence

    voices, rate = list(speakers.values()), 0
    check_text(text, *voices)
    synthesizers = [synthesizer(voice) for voice in voices]
    with ExitStack() as stack:
        for speaker, words in _turns(text, len(voices)):
            blocks = synthesizers[speaker](words)
            if (first := next(blocks, None)) is None:
                raise InputError("The text has no words that this voice can speak.", "text")
            pause = silence(round(TURN_PAUSE_SECONDS * rate), 1)
            if not rate:
                rate = first[0]
                wavs = [stack.enter_context(_wav_writer(path, rate)) for path in speakers]
            spoken = resample((samples.reshape(-1, 1) for _, samples in chain([first], blocks)), first[0], rate, 1)
            for samples in chain(pause, spoken):
                for index, wav in enumerate(wavs):
                    wav.writeframes(
                        (samples.clip(-1, 1) * 32767 * (index == speaker)).round().astype("int16").tobytes()
                    )


def synthesizer(voice: Voice, streamed: bool = False) -> Callable[[str], Iterator[tuple[int, Samples]]]:
    """A function from a text to its sound, in blocks with their sample rate. It loads the voice once, on first use.

    Piper gives a sentence at a time. With `streamed`, so does a speech server, and in blocks as they arrive.
    """
    name = voice.voice or DEFAULT_PIPER_VOICE
    load = cache(partial(_load_piper, name))

    def synthesize(text: str) -> Iterator[tuple[int, Samples]]:
        text = " ".join(re.sub("[\x00-\x1f\ud800-\udfff\ufeff]", " ", text).split())
        if not voice.url:
            return _from_piper(text, load(), name)
        return _streamed_from_server(text, voice) if streamed else _from_server(text, voice)

    return synthesize


@contextmanager
def _wav_writer(output: Path, rate: int) -> Iterator[wave.Wave_write]:
    with AtomicFile(output) as path, path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setparams((1, 2, rate, 0, "NONE", ""))
        yield wav


def _load_piper(name: str) -> PiperVoice:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to Microsoft
    import onnxruntime
    from piper import PiperVoice

    model, config = (_piper_file(name, suffix) for suffix in ("", ".json"))
    with _piper_errors(name):
        onnxruntime.set_seed(0)  # the voice draws noise, yet the same text must give the same video
        return PiperVoice.load(model, config)


def _from_piper(text: str, piper: PiperVoice, name: str) -> Iterator[tuple[int, Samples]]:
    with _piper_errors(name):
        for chunk in _split_text(text, PIPER_CHUNK):
            for sentence in piper.synthesize(chunk):
                yield sentence.sample_rate, sentence.audio_float_array


@contextmanager
def _piper_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no other base
        cause = " ".join(str(error).split()).rstrip(".")
        raise UnavailableError(f"The Piper voice {name} cannot speak, and may be damaged ({cause}).") from error


def _piper_file(name: str, suffix: str) -> Path:
    if not (parts := _PIPER_NAME.fullmatch(name)):
        if not (path := Path(name + suffix).expanduser()).is_file():
            raise UnavailableError(f"The Piper voice's file {path} does not exist.")
        return path
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    file = "{language}/{locale}/{speaker}/{quality}/".format_map(parts) + f"{name}.onnx{suffix}"
    if isinstance(cached := try_to_load_from_cache(PIPER_VOICES, file), str):  # fetched once, it needs no network
        return Path(cached)
    try:
        return Path(hf_hub_download(PIPER_VOICES, file))
    except Exception as error:  # which ones depends on the client's version, and on its HTTP library
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UnavailableError(
            f"The Piper voice {name} could not be fetched from {PIPER_VOICES} ({type(error).__name__}): "
            "check its name and the network, or name a local .onnx file."
        ) from error


def _from_server(text: str, voice: Voice) -> Iterator[tuple[int, Samples]]:
    rate = None
    for chunk in _split_text(text, SERVER_CHUNK):
        with _request_speech(chunk, voice, response_format="wav") as response:
            answer = response.read()
        for rate, block in _decode(answer, rate):  # noqa: B020  (the first answer's rate is kept)
            yield rate, block


def _streamed_from_server(text: str, voice: Voice) -> Iterator[tuple[int, Samples]]:
    """Asked a sentence at a time, so that a server which cannot stream starts soon too."""
    import numpy as np

    for sentence in _sentences(text):
        with _request_speech(sentence, voice, response_format="pcm", stream=True, stream_format="audio") as response:
            pieces = response.iter_bytes(2 * (voice.pcm_rate // 25))  # of whole samples, however the network cuts them
            first, kind = next(pieces, b""), response.headers.get("content-type", "")
            if not first or first.startswith(_FILE_SIGNATURES) or kind.startswith(_NOT_PCM):
                yield from _decode(b"".join([first, *pieces]), voice.pcm_rate)
                continue
            for piece in chain([first], pieces):
                yield voice.pcm_rate, np.divide(np.frombuffer(piece, "<i2", len(piece) // 2), 2**15, dtype=np.float32)


def _decode(answer: bytes, rate: int | None) -> Iterator[tuple[int, Samples]]:
    """At `rate`, or else its own. A streamed WAV misstates its length, and some servers send MP3 whatever is asked."""
    from warmtalk.media.read.audio import open_audio, resample

    with tempfile.NamedTemporaryFile() as file:
        file.write(answer)
        file.flush()
        try:
            with open_audio(Path(file.name), "The speech server's answer") as sound:
                rate = rate or sound.rate
                mono = (block.mean(axis=1, keepdims=True) for block in sound)
                yield from ((rate, block) for block in resample(mono, sound.rate, rate, 1))
        except InputError as error:
            raise UnavailableError(str(error)) from error


@contextmanager
def _request_speech(text: str, voice: Voice, **fields: object) -> Iterator[httpx.Response]:
    """A successful response, whose body has not been read."""
    import httpx

    url = f"{str(voice.url).rstrip('/').removesuffix('/audio/speech')}/audio/speech"
    request = {"input": text, "model": voice.model, "voice": voice.voice, **fields}
    key = os.environ.get(KEY_VARIABLE, "").strip()
    try:
        with httpx.stream(
            "POST",
            url,
            json={name: value for name, value in request.items() if value is not None},
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(SERVER_TIMEOUT_SECONDS, connect=10),
        ) as response:
            answered = f"The speech server at {url} answered {response.status_code}"
            if response.status_code in (401, 403):  # without its body, which may quote the key
                raise UnavailableError(f"{answered}: check {KEY_VARIABLE}.")
            if not response.is_success:
                detail = " ".join(response.read().decode(errors="replace").split())[:300].rstrip(".")
                raise UnavailableError(f"{answered}: {detail or response.reason_phrase}.")
            yield response
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise UnavailableError(f"The speech server at {url} did not answer ({type(error).__name__}).") from error


def _sentences(text: str) -> Iterator[str]:
    for sentence in re.split(r"(?<=[.!?])\s(?![a-z])|(?<=[。！？])", text):
        if any(map(str.isalnum, sentence)):
            yield from _split_text(sentence, SERVER_CHUNK)


def _split_text(text: str, limit: int) -> Iterator[str]:
    """At most `limit` characters each, cut after a sentence if one ends there, or else after a word."""
    while len(text) > limit:
        cut = re.match(r".+(?:[.!?]\s|[。！？])|.+\s|.+", text[:limit])
        assert cut
        yield cut[0].strip()
        text = text[cut.end() :]
    yield text
