"""Who speaks a text: a local Piper voice, or a voice of an OpenAI-compatible speech server."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from warmtalk.config.options import Validated, option
from warmtalk.config.script import dialogue_turns
from warmtalk.errors import InputError

DEFAULT_PIPER_VOICE = "en_US-ljspeech-medium"
SECOND_PIPER_VOICE = "en_US-john-medium"
KEY_VARIABLE = "WARMTALK_SPEECH_KEY"
PIPER_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<speaker>\w+)-(?P<quality>\w+)")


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
        24_000, "The sample rate of the speech server's PCM, if its headers state none.", minimum=8000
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
            if not (name.endswith(".onnx") or PIPER_NAME.fullmatch(name)):
                raise InputError(
                    f"the voice must be an .onnx file or a Piper voice such as {DEFAULT_PIPER_VOICE}, not {name!r}."
                )

    @property
    def listed(self) -> dict[str, Voice]:
        """The voices that a request may choose, by names that hold no path. The first is the default."""
        if self.url:
            return {name or "default": replace(self, voice=name, voices=()) for name in (self.voice, *self.voices)}
        names = [self.voice or DEFAULT_PIPER_VOICE, *self.voices]
        if self.voice is None and not self.voices:
            names.append(SECOND_PIPER_VOICE)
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
