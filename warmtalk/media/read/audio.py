"""The audio in a file, as a stream of float blocks. Both the model's input and the soundtrack are read through here."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
import soxr
from av.container import InputContainer
from numpy.typing import NDArray

from warmtalk.errors import InputError
from warmtalk.media.read.files import (
    UnknownFormatError,
    damaged_error,
    is_blank,
    list_segments,
    main_stream,
    open_media,
    packets,
    truncated_error,
    unfinished_error,
)
from warmtalk.media.read.segments import Segment

Samples = NDArray[np.float32]  # [time, channels], or [time] where it is known to be mono

_KIND = "an audio file"
_BLOCK = 1 << 15  # samples: long enough that the work on each outweighs Python's
_TIMESTAMPED = ("mov", "matroska", "ogg", "flv")  # formats that store times, where others only count samples
_COUNTED = ("flac", "mp3", "wv", "tta", "ape")  # their header counts samples, not bytes
_SELF_FRAMED = ("mp3", "aac", "ac3", "eac3")  # a tag can stand between any two frames of one stream
_MAX_JITTER_SECONDS = 0.1
_AMR_PAUSE_BYTES = 6  # a frame this short holds no speech: it is comfort noise (SID) or no data
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class _DecodedBlock(NamedTuple):
    samples: Samples
    rate: int
    layout: av.AudioLayout
    time: float | None = None  # on the file's own clock


class AudioReader:
    """One pass over a file's audio, all of it converted to the rate and the channels with which it begins."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._packet_count = self.lost_packets = 0
        self.shorter_than_stated = False
        self._blocks = self._read(path)
        first = next(self._blocks, None)
        if first is None:
            raise (
                damaged_error(name)
                if self.lost_packets
                else InputError(f"{name} has no audio in it: its track is empty.")
            )
        self._first, self.rate, self.layout, self.start = first, first.rate, first.layout, first.time

    def __iter__(self) -> Iterator[Samples]:
        channels = self.layout.nb_channels
        for (rate, count), group in groupby(chain([self._first], self._blocks), lambda b: (b.rate, b.samples.shape[1])):
            blocks = _concatenate(block.samples for block in group)
            if count != channels:
                blocks = (np.repeat(block.mean(axis=1, keepdims=True), channels, axis=1) for block in blocks)
            yield from resample(blocks, rate, self.rate, channels)

    def close(self) -> None:
        self._blocks.close()

    def _read(self, path: Path) -> Generator[_DecodedBlock, None, None]:
        decoder = None
        for segment, stream in _open_segments(path, self._name):
            if stream is None:
                self.lost_packets += 1 + ((segment.end - segment.start) // 1024 if segment.has_header else 0)
                continue
            if not (decoder and _format(stream) in _SELF_FRAMED and decoder.name == stream.codec_context.name):
                decoder = stream.codec_context  # otherwise its state carries over, or the join would click
            yield from _place_in_time(self._decode(segment, stream, decoder), stream)
        if self.lost_packets > max(2, self._packet_count / 100):
            raise damaged_error(self._name)

    def _decode(
        self, segment: Segment, stream: av.AudioStream, decoder: av.AudioCodecContext
    ) -> Iterator[av.AudioFrame]:
        format, lost_before = _format(stream), self.lost_packets
        first, last, last_decoded, ticks = None, None, True, 0
        for packet in packets(cast(InputContainer, stream.container), stream, self._name):
            if not packet.size and format in _SELF_FRAMED:
                break  # these decoders hold nothing back, and one that is drained cannot go on
            if first is None and decoder.name == "opus":
                packet = _with_full_pre_skip(packet, decoder.extradata or b"")
            try:
                frames = _decode_amr(decoder, packet) if decoder.name.startswith("amr") else decoder.decode(packet)
                decoded = True
            except av.FFmpegError:  # a partial frame among the packets is common, and harmless
                frames, decoded = [], False
                self.lost_packets += 1
            if packet.size:
                first, last, last_decoded = packet if first is None else first, packet, decoded
                ticks += packet.duration or 0
                self._packet_count += 1
            for frame in frames:
                if not 1000 <= frame.sample_rate <= 768_000:
                    raise InputError(f"{self._name} is damaged: it claims a sample rate of {frame.sample_rate} Hz.")
                yield frame

        if format == "matroska" and last is not None and is_blank(self._path, segment.end):
            stated = (cast(InputContainer, stream.container).duration or 0) / av.time_base
            if ((last.pts or 0) + (last.duration or 0)) * last.time_base < stated - _MAX_JITTER_SECONDS:
                raise unfinished_error(self._name)
        counted = format in _COUNTED and (segment.has_header or format != "mp3")  # without Xing, FFmpeg only estimates
        if counted and first is not None and last is not None:
            # A lossless cut keeps the original's header, but unlike a broken download it ends with a whole frame.
            is_short = ticks < (stream.duration or 0)
            has_gaps = (last.pts or 0) + (last.duration or 0) - (first.pts or 0) > ticks
            if is_short and not (last_decoded and _ends_with_whole_frame(last, segment, format)):
                raise truncated_error(self._name)
            if format == "flac" and (self.lost_packets > lost_before or (is_short and has_gaps)) and stream.duration:
                raise damaged_error(self._name) if last_decoded else truncated_error(self._name)
            self.shorter_than_stated |= is_short


def is_longer_than(path: Path, name: str, seconds: float) -> bool:
    """Judged without decoding. Only a PCM WAV's header is believed, since others may describe an uncut original."""
    total = 0.0
    for _, stream in _open_segments(path, name):
        if stream is None:
            continue
        tick = float(stream.time_base or 0)
        durations: Iterable[int] = [stream.duration or 0]
        if not (stream.duration and _format(stream) == "wav" and stream.codec_context.name.startswith("pcm")):
            container = cast(InputContainer, stream.container)
            durations = (packet.duration or 0 for packet in packets(container, stream, name) if not packet.is_discard)
        for duration in durations:
            total += duration * tick
            if total > seconds:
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


def _open_segments(path: Path, name: str) -> Iterator[tuple[Segment, av.AudioStream | None]]:
    """Each segment with its open track, or with None if it is one of several and cannot be opened."""
    segments = list_segments(path, name)
    for segment in segments:
        with ExitStack() as stack:
            try:
                container = stack.enter_context(open_media(path, segment, name, _KIND))
            except UnknownFormatError:
                if len(segments) == 1:
                    raise
                yield segment, None
            else:
                yield segment, cast(av.AudioStream, main_stream(container, "audio", name))


def _format(stream: av.AudioStream) -> str:
    return stream.container.format.name.partition(",")[0]


def _place_in_time(frames: Iterable[av.AudioFrame], stream: av.AudioStream) -> Iterator[_DecodedBlock]:
    """Adds the pauses for which a call recorder stores nothing, and drops the padding that ends an AAC track."""
    format, expected = _format(stream), math.inf
    end = ((stream.start_time or 0) + (stream.duration or math.inf)) * float(stream.time_base or 1)
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        samples, rate = _to_floats(frame), frame.sample_rate
        if format in _TIMESTAMPED and (time := frame.time) is not None:
            if time - expected > _MAX_JITTER_SECONDS:
                pause = silence(round((time - expected) * rate), samples.shape[1])
                yield from (_DecodedBlock(block, rate, frame.layout) for block in pause)
            expected = time
            if following is None and format == "mov" and time < end < time + len(samples) / rate:
                samples = samples[: round((end - time) * rate)]
        expected += frame.samples / rate
        yield _DecodedBlock(samples, rate, frame.layout, frame.time)


def _ends_with_whole_frame(last: av.Packet, segment: Segment, format: str) -> bool:
    if last.is_corrupt or ((last.pos or 0) + last.size < segment.end - segment.start and format in ("flac", "mp3")):
        return False
    return format != "mp3" or bool(av.CodecContext.create("mp3", "r").parse(bytes(last)))  # it decodes half a frame


def _decode_amr(decoder: av.AudioCodecContext, packet: av.Packet) -> list[av.AudioFrame]:
    """With silence for the frames of a pause (DTX), which FFmpeg's decoders reject. A packet may hold several."""
    frames = []
    for part in decoder.parse(bytes(packet) or None):
        if part.size > _AMR_PAUSE_BYTES * decoder.channels:
            frames += decoder.decode(part)
        else:
            zeros = np.zeros((decoder.channels, decoder.sample_rate // 50), np.float32)
            frames.append(av.AudioFrame.from_ndarray(zeros, "fltp", decoder.layout.name))
            frames[-1].sample_rate = decoder.sample_rate
    for index, frame in enumerate(frames):
        frame.pts, frame.time_base = None if index else packet.pts, packet.time_base
    return frames


def _with_full_pre_skip(packet: av.Packet, header: bytes) -> av.Packet:
    """Opus's first packet. Some muxers understate its delay; given none, the decoder uses the header's pre-skip."""
    stated = bytes(packet.get_sidedata("skip_samples"))[:4] if packet.has_sidedata("skip_samples") else b""
    if not stated or int.from_bytes(stated, "little") >= int.from_bytes(header[10:12], "little"):
        return packet
    bare = av.Packet(bytes(packet))
    bare.pts, bare.dts, bare.time_base = packet.pts, packet.dts, packet.time_base
    return bare


def _to_floats(frame: av.AudioFrame) -> Samples:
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


def _concatenate(pieces: Iterable[Samples]) -> Iterator[Samples]:
    pending: list[Samples] = []
    count = 0
    for piece in pieces:
        pending.append(piece)
        count += len(piece)
        if count >= _BLOCK:
            yield np.concatenate(pending)
            pending, count = [], 0
    if pending:
        yield np.concatenate(pending)
