"""A Piper voice, on this machine's CPU."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from warmtalk.errors import InputError, UnavailableError
from warmtalk.speech.pronounce import SYMBOL, find_mispronounced, find_unspeakable, pronounce
from warmtalk.speech.text import Sentence, quote_some
from warmtalk.speech.voice import PIPER_NAME
from warmtalk.system.machine import is_disk_full

if TYPE_CHECKING:
    from piper import PiperVoice

    from warmtalk.media.read.audio import Samples

PIPER_VOICES = "rhasspy/piper-voices"
ITEM_PAUSE_SECONDS = 0.3  # Piper itself leaves only 0.1 s after a sentence


class Piper:
    """`name` is a published voice or an .onnx file. It is fetched and loaded when it first speaks."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._locale = _locale(name)
        self.language = self._locale.partition("_")[0]

    def check(self, sentences: Iterable[Sentence]) -> list[str]:
        if not all(map(find_spec, ("piper", "wetext", "langcodes", "roman"))):
            raise UnavailableError(
                "Speaking a text needs Piper: run `python3 -m bootstrap install tts`, "
                "or install warmtalk[tts] with pip."
            )
        texts = [sentence.text for sentence in sentences]
        self._refuse([part for text in texts for part in find_unspeakable(text, self._locale)])
        if foreign := [word for text in texts for word in find_mispronounced(text, self._locale)]:
            return [f"The voice is English, and will mispronounce {quote_some(foreign)}: choose one of that language."]
        return []

    def speak(self, sentences: Iterable[Sentence]) -> Iterator[tuple[int, Iterable[Samples]]]:
        from warmtalk.media.read.audio import silence

        for sentence in sentences:
            spoken, model = pronounce(sentence.text, self._locale), self._model
            # Which symbols another language has words for, only its loaded voice knows.
            symbols = [] if self.language == "en" else SYMBOL.findall(spoken)
            with self._errors():
                silent = [symbol for symbol in symbols if not any(model.phonemize(symbol))]
                chunks = list(model.synthesize(spoken))
            self._refuse(silent if chunks else [sentence.text])
            for chunk in chunks:
                yield chunk.sample_rate, [chunk.audio_float_array.reshape(-1, 1)]
            if sentence.ends_item:
                rate = model.config.sample_rate
                yield rate, silence(round(ITEM_PAUSE_SECONDS * rate), 1)

    def _refuse(self, parts: list[str]) -> None:
        voice = f"The voice {Path(self._name).name}"
        if foreign := [part for part in parts if part[0].isalpha() and not part[0].isascii()]:
            raise InputError(
                f"{voice} cannot read this text's script, in {quote_some(foreign)}: write that in the voice's own, "
                "or name another as speech.voice in a profile.",
                "text",
            )
        if parts:
            raise InputError(
                f"{voice} cannot say {quote_some(parts)}: write that in words, or remove it. "
                'For a pause, write <break time="1s"/>.',
                "text",
            )

    @cached_property
    def _model(self) -> PiperVoice:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to Microsoft
        import onnxruntime
        from piper import PiperVoice

        model, config = voice_file(self._name), voice_file(self._name, ".json")
        with self._errors():
            onnxruntime.set_seed(0)  # the voice draws noise, yet the same text must give the same video
            return PiperVoice.load(model, config)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            cause = " ".join(str(error).split()).rstrip(".")
            message = f"The Piper voice {self._name} cannot speak, and may be damaged ({cause})."
            raise UnavailableError(message) from error


def voice_file(name: str, suffix: str = "") -> Path:
    """The voice's .onnx file, or with the suffix ".json" its configuration."""
    if not (parts := PIPER_NAME.fullmatch(name)):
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
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        raise UnavailableError(
            f"The Piper voice {name} could not be fetched from {PIPER_VOICES} ({type(error).__name__}): "
            "check its name and the network, or name a local .onnx file."
        ) from error


def _locale(name: str) -> str:
    """Such as "en_US", with no download. A file may have any name, so its configuration is asked."""
    if parts := PIPER_NAME.fullmatch(name):
        return parts["locale"]
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # loading it says what is wrong
        config = json.loads(Path(f"{name}.json").expanduser().read_bytes())
        language, *region = re.split("[-_]", config["espeak"]["voice"])  # such as en, or en-us
        region = config.get("language", {}).get("code", "").split("_")[1:] or region
        if re.fullmatch("[a-z]{2,3}", language):
            return "_".join([language, *map(str.upper, region[:1])])
    return "und"  # undetermined
