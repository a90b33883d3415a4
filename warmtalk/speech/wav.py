"""The WAV of a spoken text. It ends with a chunk that holds its SHA-256, by which it is known as ours and unedited."""

import hashlib
import struct
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmtalk.system.atomic import AtomicFile

_SEAL_START = struct.pack("<4sI", b"wmtk", 32)
_SEAL_BYTES = len(_SEAL_START) + 32


@contextmanager
def wav_writer(output: Path, rate: int) -> Iterator[wave.Wave_write]:
    with AtomicFile(output) as path, path.open("w+b") as file:
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, rate, 0, "NONE", ""))
            yield wav
        riff_length = file.tell() + _SEAL_BYTES - 8
        file.seek(4)
        file.write(struct.pack("<I", riff_length))
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").digest()
        file.write(_SEAL_START + digest)


def is_our_speech(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SEAL_BYTES))
        if not (seal := file.read()).startswith(_SEAL_START):
            return False
    return seal == _SEAL_START + hashlib.sha256(path.read_bytes()[:-_SEAL_BYTES]).digest()
