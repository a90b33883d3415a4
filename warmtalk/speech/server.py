"""A voice of an OpenAI-compatible speech server. It knows its own languages, so numbers go to it as written."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from warmtalk.errors import InputError, UnavailableError
from warmtalk.speech.text import Sentence, find_cues, pack, quote_some
from warmtalk.speech.voice import KEY_VARIABLE, Voice
from warmtalk.system.proxy import DIRECT_TO_LOOPBACK

if TYPE_CHECKING:
    import httpx

    from warmtalk.media.read.audio import Samples

SERVER_TIMEOUT_SECONDS = 300.0

_FILE_SIGNATURES = (b"RIFF", b"ID3", b"OggS", b"fLaC")
_NOT_PCM = ("audio/mpeg", "audio/mp3", "audio/aac", "audio/mp4", "audio/webm", "text/", "application/json")


class SpeechServer:
    """With `streamed`, it is asked a sentence at a time, so that a server which cannot stream starts soon too."""

    language = "en"  # only for finding sentences, which works for other languages' punctuation too

    def __init__(self, voice: Voice, streamed: bool) -> None:
        self._voice, self._streamed = voice, streamed
        self._url = f"{str(voice.url).rstrip('/').removesuffix('/audio/speech')}/audio/speech"

    def check(self, sentences: Iterable[Sentence]) -> list[str]:
        """Many models take cues such as [laughs] or <|emotion:joy|>, and only the server knows which."""
        cues = [cue for sentence in sentences for cue in find_cues(sentence.text)]
        return [f"The speech server is sent {quote_some(cues)} as written, to act on or to read out."] if cues else []

    def speak(self, sentences: Iterable[Sentence]) -> Iterator[tuple[int, Iterable[Samples]]]:
        """Each answer's rate and mono blocks, which must be read before the next answer."""
        texts = [sentence.text + ("" if sentence.text[-1] in "。！？" else " ") for sentence in sentences]
        for text in texts if self._streamed else pack(texts):
            answer = self._answer(text.strip())
            if (first := next(answer, None)) is None:
                raise UnavailableError(f"The speech server's answer to {quote_some([text.strip()])} has no sound.")
            yield first[0], (block.mean(axis=1, keepdims=True) for _, block in chain([first], answer))

    def _answer(self, text: str) -> Iterator[tuple[int, Samples]]:
        import numpy as np

        with self._request(text) as response:
            headers, kind = response.headers, response.headers.get("content-type", "")
            if headers.get("x-audio-truncated", "").lower() == "true" or headers.get("x-finish-reason") == "length":
                raise UnavailableError(
                    f"The speech server at {self._url} truncated its answer to {quote_some([text])} "
                    f"({len(text)} characters): raise its limit on the tokens that it generates."
                )
            rate = _pcm_parameter(headers, "sample-rate", range(4000, 384_001)) or self._voice.pcm_rate
            channels = _pcm_parameter(headers, "channels", range(1, 9)) or 1
            pieces = response.iter_bytes(2 * channels * (rate // 25))  # whole samples, however the network cuts them
            first = next(pieces, b"")
            is_pcm = kind.startswith("audio/pcm") or (self._streamed and not kind.startswith(_NOT_PCM))
            if not is_pcm or first.startswith(_FILE_SIGNATURES):
                yield from _decode(b"".join([first, *pieces]))
                return
            for piece in chain([first], pieces):
                if count := len(piece) // (2 * channels) * channels:
                    samples = np.frombuffer(piece, "<i2", count).reshape(-1, channels)
                    yield rate, np.divide(samples, 2**15, dtype=np.float32)

    @contextmanager
    def _request(self, text: str) -> Iterator[httpx.Response]:
        """A successful response, whose body has not been read."""
        import httpx

        fields = {"input": text, "model": self._voice.model, "voice": self._voice.voice, "response_format": "wav"}
        streaming = {"response_format": "pcm", "stream": True, "stream_format": "audio"} if self._streamed else {}
        key = os.environ.get(KEY_VARIABLE, "").strip()
        try:
            with (
                httpx.Client(mounts=DIRECT_TO_LOOPBACK) as client,
                client.stream(
                    "POST",
                    self._url,
                    json={name: value for name, value in (fields | streaming).items() if value is not None},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    timeout=httpx.Timeout(SERVER_TIMEOUT_SECONDS, connect=10),
                ) as response,
            ):
                answered = f"The speech server at {self._url} answered {response.status_code}"
                if response.status_code in (401, 403):  # without its body, which may quote the key
                    raise UnavailableError(f"{answered}: check {KEY_VARIABLE}.")
                if not response.is_success:
                    detail = " ".join(response.read().decode(errors="replace").split())[:300].rstrip(".")
                    raise UnavailableError(f"{answered}: {detail or response.reason_phrase}.")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            message = f"The speech server at {self._url} did not answer ({type(error).__name__})."
            raise UnavailableError(message) from error


def _pcm_parameter(headers: httpx.Headers, name: str, allowed: range) -> int | None:
    """As vLLM-Omni states it, or SGLang-Omni, or a content type such as audio/pcm;rate=16000."""
    in_type = re.search(rf"\b{name.removeprefix('sample-')}=(\w+)", headers.get("content-type", ""))
    value = headers.get(f"x-audio-{name}") or headers.get(f"x-{name}") or (in_type and in_type[1])
    if not value:
        return None
    if not re.fullmatch("[0-9]{1,6}", value) or int(value) not in allowed:
        raise UnavailableError(f"The speech server's answer gives {value!r:.40} as its {name}.")
    return int(value)


def _decode(answer: bytes) -> Iterator[tuple[int, Samples]]:
    """A streamed WAV misstates its length, and some servers send MP3 whatever is asked."""
    from warmtalk.media.read.audio import AudioReader

    with tempfile.NamedTemporaryFile() as file:
        file.write(answer)
        file.flush()
        try:
            with closing(AudioReader(Path(file.name), "The speech server's answer")) as sound:
                yield from ((sound.rate, block) for block in sound)
        except InputError as error:
            raise UnavailableError(str(error)) from error
