"""The WAV of a spoken text. Two chunks of our own follow its sound, and players skip them.

The first is the transcript, which so goes wherever the recording goes: into a job, a remix or a worker on another
machine. The second holds the file's SHA-256, by which it is known as ours and unedited.
"""

from __future__ import annotations

import hashlib
import json
import struct
import wave
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from warmtalk.config.script import Cue
from warmtalk.system.atomic import AtomicFile

if TYPE_CHECKING:
    from warmtalk.media.read.audio import Samples

_CHUNK_HEADER = struct.Struct("<4sI")
_HEADER_BYTES = 44  # as `wave` writes it: the last eight are the header of the sound's chunk
_TRANSCRIPT_ID, _TRANSCRIPT_FORMAT = b"wmtr", 1
_SEAL_START = _CHUNK_HEADER.pack(b"wmtk", 32)
_SEAL_BYTES = len(_SEAL_START) + 32


@dataclass
class Transcript:
    subtitles: list[Cue] = field(default_factory=list)  # none, if a speech server spoke many sentences at once
    notes: list[str] = field(default_factory=list)  # on what is not spoken, or not in its time


class SpeechWriter(ExitStack):
    """A WAV for each speaker, all of one length. They appear when it is closed, with the transcript as it is then."""

    def __init__(self, paths: Iterable[Path], transcript: Transcript) -> None:
        super().__init__()
        self._paths, self._transcript = paths, transcript
        self._wavs: list[wave.Wave_write] = []
        self.rate = self._samples = 0  # the first sound sets the rate

    @property
    def seconds(self) -> float:
        return self._samples / (self.rate or 1)

    def write(self, speaker: int, rate: int, samples: Samples) -> None:
        """The others are silent meanwhile."""
        if not self._wavs:
            self._wavs = [self.enter_context(_wav_writer(path, rate, self._transcript)) for path in self._paths]
            self.rate = rate
        pcm = (samples.clip(-1, 1) * 32767).round().astype("int16").tobytes()
        for index, wav in enumerate(self._wavs):
            wav.writeframes(pcm if index == speaker else bytes(len(pcm)))
        self._samples += len(samples)

    def wait_until(self, seconds: float, rate: int) -> None:
        from warmtalk.media.read.audio import silence

        for samples in silence(round(seconds * rate) - self._samples, 1):
            self.write(0, rate, samples)


def is_our_speech(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SEAL_BYTES))
        if not (seal := file.read()).startswith(_SEAL_START):
            return False
        unread, digest = file.tell() - _SEAL_BYTES, hashlib.sha256()
        file.seek(0)
        while block := file.read(min(unread, 2**20)):
            digest.update(block)
            unread -= len(block)
    return seal == _SEAL_START + digest.digest()


def read_transcript(path: Path) -> Transcript:
    """Empty for any recording but our own, unedited."""
    if not is_our_speech(path):
        return Transcript()
    with path.open("rb") as file:
        try:
            file.seek(_HEADER_BYTES + int.from_bytes(file.read(_HEADER_BYTES)[-4:], "little"))
            chunk_id, length = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            if chunk_id == _TRANSCRIPT_ID and (stored := json.loads(file.read(length)))["format"] == _TRANSCRIPT_FORMAT:
                subtitles = [Cue(float(start), float(end), str(text)) for start, end, text in stored["subtitles"]]
                return Transcript(subtitles, [str(note) for note in stored["notes"]])
        except (struct.error, ValueError, LookupError, TypeError):
            pass
    return Transcript()


@contextmanager
def _wav_writer(output: Path, rate: int, transcript: Transcript) -> Iterator[wave.Wave_write]:
    with AtomicFile(output) as path, path.open("w+b") as file:
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, rate, 0, "NONE", ""))
            yield wav
        content = json.dumps({"format": _TRANSCRIPT_FORMAT, **vars(transcript)}).encode()
        content += b" " * (len(content) % 2)  # a chunk starts at an even offset
        file.write(_CHUNK_HEADER.pack(_TRANSCRIPT_ID, len(content)) + content)
        riff_length = file.tell() + _SEAL_BYTES - 8
        file.seek(4)
        file.write(struct.pack("<I", riff_length))
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").digest()
        file.write(_SEAL_START + digest)
