"""The finished file: a stream's packets, copied into an ordinary MP4 that appears only when it is whole and checked."""

import io
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer

from warmtalk.config.script import Cue
from warmtalk.config.settings import FPS
from warmtalk.errors import GenerationError, InputError
from warmtalk.media.read.earlier_video import PROVENANCE_TAG
from warmtalk.media.write.encoder import LEAD_FRAMES, TIMECODE_TAG, split_header
from warmtalk.media.write.seal import is_our_video, seal_video
from warmtalk.media.write.soundtrack import BLOCK
from warmtalk.media.write.subtitles import add_subtitle_track, check_srt_output, cut_subtitles
from warmtalk.system.outputs import check_output, output_file

_HELD_SECONDS = 3 * BLOCK / 8000  # the most sound that the codec holds back, which a live stream that is cut lacks
_OTHER_FORMATS = (".avi", ".gif", ".mkv", ".webm")


def check_video_output(
    path: Path, inputs: Collection[Path] = (), *, overwrite: bool = False, subtitles: bool = False
) -> None:
    """Refuse a path that a video cannot or must not be written to, before any work is spent on the video."""
    check_output(path, is_our_video, inputs, overwrite=overwrite)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path} would be an MP4, whatever its name: end it in .mp4.")
    if subtitles:
        check_srt_output(path, inputs, overwrite=overwrite)


@contextmanager
def mp4_writer(
    path: Path, frames: int, seconds: float | None = None, *, overwrite: bool = True, subtitles: Sequence[Cue] = ()
) -> Iterator[Callable[[bytes], None]]:
    """Gives a function to call with each fragment in order. Copying them as they come leaves little for the end.

    `seconds` is the length of a video whose rate is not the model's.
    """
    header, subtitles = b"", cut_subtitles(subtitles, seconds or frames / FPS)

    def append(fragment: bytes) -> None:
        nonlocal header
        with _as_write_error(path), av.open(io.BytesIO(header + fragment), "r", "mp4") as source:
            _copy_packets(source, output, subtitles)
        header = header or split_header(fragment)[0]

    with ExitStack() as stack:
        with _as_write_error(path):
            output = stack.enter_context(_checked_mp4(path, frames, seconds, overwrite=overwrite))
        yield append  # the caller's own errors are not write errors
        with _as_write_error(path):
            stack.close()


def stream_to_mp4(
    stream: Path, path: Path, frames: int, seconds: float | None = None, subtitles: Sequence[Cue] = ()
) -> None:
    """The same file, from fragments that were stored end to end. A failing disk's own error is raised."""
    with av.open(f"file:{stream}", format="mp4") as source, _checked_mp4(path, frames, seconds) as output:
        _copy_packets(source, output, cut_subtitles(subtitles, seconds or frames / FPS))


def cut_stream_to_mp4(stream: Path, path: Path, subtitles: Sequence[Cue] = ()) -> None:
    """The same, of a stream's first fragments alone. Sound that runs past their frames is cut to them."""
    with av.open(f"file:{stream}", format="mp4") as source:
        lengths = [(packet.duration or 0) * packet.time_base for packet in source.demux(video=0) if packet.size]
    with (
        av.open(f"file:{stream}", format="mp4") as source,
        _checked_mp4(path, len(lengths), seconds := float(sum(lengths)), _HELD_SECONDS) as output,
    ):
        _copy_packets(source, output, cut_subtitles(subtitles, seconds), seconds)


@contextmanager
def _checked_mp4(
    path: Path, frames: int, seconds: float | None, missing_sound: float = 0, overwrite: bool = True
) -> Iterator[OutputContainer]:
    with output_file(path, is_our_video, overwrite=overwrite) as partial:
        output = av.open(f"file:{partial}", "w", "mp4", container_options={"movflags": "+faststart"})
        try:
            yield output
        except BaseException:
            with suppress(av.FFmpegError, OSError):  # or this would hide the first error
                output.close()
            raise
        output.close()
        _check_length(partial, frames, seconds or frames / FPS, missing_sound)
        seal_video(partial)


def _copy_packets(
    source: InputContainer, output: OutputContainer, subtitles: Sequence[Cue], cut_at: float | None = None
) -> None:
    if not output.streams:
        # The movie counts time in samples, so that the edit list trims the encoder's padding exactly.
        output.container_options["movie_timescale"] = str(source.streams.audio[0].rate)
        output.metadata.update(
            {tag: text for tag, text in source.metadata.items() if tag in ("comment", PROVENANCE_TAG)}
        )
        for stream in source.streams:
            output.add_stream_from_template(stream).codec_context.bit_rate = 0  # the muxer then measures it
        if TIMECODE_TAG in source.metadata:
            output.metadata["timecode"], _, rate = source.metadata[TIMECODE_TAG].rpartition(" ")
            output.streams.video[0].codec_context.framerate = Fraction(rate)
        if subtitles:
            add_subtitle_track(output, subtitles)
    for packet in source.demux():
        if packet.pts is not None and packet.dts is not None and not packet.is_corrupt:
            lead = round(LEAD_FRAMES / (FPS * packet.time_base))
            packet.pts, packet.dts = packet.pts - lead, packet.dts - lead
            if cut_at is not None and packet.duration:
                packet.duration = min(packet.duration, round(cut_at / packet.time_base) - packet.pts)
            packet.stream = output.streams[packet.stream.index]
            output.mux(packet)


def _check_length(path: Path, frames: int, seconds: float, missing_sound: float) -> None:
    with av.open(f"file:{path}", format="mp4") as container:
        video, audio = container.streams.video[0], container.streams.audio[0]
        found = sum(bool(packet.size) and not packet.is_corrupt for packet in container.demux(video))
        picture, sound = (float((stream.duration or 0) * (stream.time_base or 0)) for stream in (video, audio))
    in_step = max(sound - picture, picture - sound - missing_sound) <= 1 / FPS + 1e-6
    if found != frames or abs(picture - seconds) > 1e-3 or not in_step:
        raise GenerationError(
            f"The encoded video is damaged: it has {found} of its {frames} frames, "
            f"{picture:.3f} s of picture and {sound:.3f} s of sound."
        )


@contextmanager
def _as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise GenerationError(f"{path.name} could not be written: {error.strerror or error}.") from error
