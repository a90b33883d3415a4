"""The sound in a file, as a stream of float blocks. The model and the soundtrack both hear it through here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import cast

import av
import numpy as np
import soxr
from av.container import InputContainer
from numpy.typing import NDArray

from warmtalk.errors import InputError
from warmtalk.media.read.files import damaged, main_stream, open_media, packets, truncated

Samples = NDArray[np.float32]  # [time, channels], or [time] where it is known to be mono

_KIND = "an audio file"
_BLOCK = 1 << 15  # samples: long enough that the work on each outweighs Python's
_TIMED = ("mov", "matroska")  # formats that store timestamps, where others only count samples
_COUNTED = ("flac", "au")  # formats in which only a shortfall of samples shows truncation
_LONGEST_JITTER = 0.1  # seconds
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class Sound:
    """One pass over a file's sound, all of it at the rate and in the channels with which it begins."""

    def __init__(self, container: InputContainer, name: str) -> None:
        self._container, self._name = container, name
        self._stream = cast(av.AudioStream, main_stream(container, "audio", name))
        self._format = _format(container)
        self.lost_packets = 0
        frames = self._decode()
        first = next(frames, None)
        if first is None:
            raise InputError(f"{name} has no audio in it: its sound track is empty.")
        self._frames = chain([first], frames)
        self.rate, self.layout = first.sample_rate, first.layout

    def __iter__(self) -> Iterator[Samples]:
        channels = self.layout.nb_channels
        for (rate, count), frames in groupby(self._frames, lambda f: (f.sample_rate, f.layout.nb_channels)):
            blocks = _gather(self._samples(frames))
            if count != channels:
                blocks = (np.repeat(block.mean(axis=1, keepdims=True), channels, axis=1) for block in blocks)
            yield from resample(blocks, rate, self.rate, channels)

    def _decode(self) -> Iterator[av.AudioFrame]:
        count, seconds = 0, 0.0
        for packet in packets(self._container, self._stream):
            if not count and self._stream.codec_context.name == "opus":
                packet = _with_whole_delay(packet, self._stream.codec_context.extradata or b"")
            count += 1
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:  # a tag or a partial frame among the packets is common, and harmless
                self.lost_packets += 1
                continue
            for frame in frames:
                if not 1000 <= frame.sample_rate <= 768_000:
                    raise InputError(f"{self._name} is damaged: it claims a sample rate of {frame.sample_rate} Hz.")
                seconds += frame.samples / frame.sample_rate
                yield frame
        stated = float((self._stream.duration or 0) * (self._stream.time_base or 0))
        if self._format in _COUNTED and seconds < stated - 0.01:
            raise damaged(self._name) if self.lost_packets > 1 else truncated(self._name)
        if self.lost_packets > (max(2, count / 100) if seconds else 0):
            raise damaged(self._name)

    def _samples(self, frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
        """With the pauses for which a call recorder stores nothing, and without the padding that ends an AAC track."""
        stream, expected = self._stream, math.inf
        end = ((stream.start_time or 0) + (stream.duration or math.inf)) * float(stream.time_base or 1)
        for frame, following in pairwise(chain(frames, [None])):
            assert frame is not None
            samples = _floats(frame)
            if self._format in _TIMED and (time := frame.time) is not None:
                if time - expected > _LONGEST_JITTER:
                    yield from silence(round((time - expected) * frame.sample_rate), samples.shape[1])
                expected = time + frame.samples / frame.sample_rate
                if following is None and self._format == "mov" and time < end < expected:
                    samples = samples[: round((end - time) * frame.sample_rate)]
            yield samples


@contextmanager
def open_sound(path: Path, name: str) -> Iterator[Sound]:
    with open_media(path, name, _KIND) as container:
        yield Sound(container, name)


def lasts_longer(path: Path, name: str, seconds: float) -> bool:
    """Judged without decoding: by the header where that can be believed, and else by the packets' times."""
    with open_media(path, name, _KIND) as container:
        stream = main_stream(container, "audio", name)
        tick = float(stream.time_base or 0)
        if stream.duration and _format(container) in ("wav", "aiff", "flac", "mov"):
            return stream.duration * tick > seconds
        total = 0
        for packet in packets(container, stream):
            total += packet.duration or 0
            if total * tick > seconds:
                return True
    return False


def resample(blocks: Iterable[Samples], rate: int, new_rate: int, channels: int) -> Iterator[Samples]:
    """With no delay, and with the same result however the signal is cut into blocks."""
    if rate == new_rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(rate, new_rate, channels, quality="HQ")
    for block in blocks:
        yield stream.resample_chunk(np.ascontiguousarray(block))
    yield stream.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def silence(samples: int, channels: int) -> Iterator[Samples]:
    for start in range(0, samples, _BLOCK):
        yield np.zeros((min(_BLOCK, samples - start), channels), np.float32)


def _format(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def _with_whole_delay(packet: av.Packet, header: bytes) -> av.Packet:
    """Opus's first packet. Some muxers understate its delay; told of none, the decoder takes that in the header."""
    stated = bytes(packet.get_sidedata("skip_samples"))[:4] if packet.has_sidedata("skip_samples") else b""
    if not stated or int.from_bytes(stated, "little") >= int.from_bytes(header[10:12], "little"):
        return packet
    bare = av.Packet(bytes(packet))
    bare.pts, bare.dts, bare.time_base = packet.pts, packet.dts, packet.time_base
    return bare


def _floats(frame: av.AudioFrame) -> Samples:
    dtype, planes = np.dtype(_DTYPES[frame.format.packed.name]), frame.planes  # `to_ndarray` lacks 64-bit integers
    width = frame.layout.nb_channels // len(planes)
    columns = [np.ndarray((frame.samples, width), dtype, cast(bytes, plane)) for plane in planes]
    with np.errstate(over="ignore", invalid="ignore"):
        floats = np.concatenate(columns, axis=1, dtype=np.float32)
    if dtype.kind != "f":
        floats /= 2.0 ** (frame.format.bits - 1)
    if dtype.kind == "u":
        floats -= 1
    return floats


def _gather(pieces: Iterable[Samples]) -> Iterator[Samples]:
    held: list[Samples] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= _BLOCK:
            yield np.concatenate(held)
            held, count = [], 0
    if held:
        yield np.concatenate(held)
