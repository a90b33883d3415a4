"""Small pictures, recordings and videos for tests, made with Pillow and PyAV alone."""

import io
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageCms

from warmtalk.config.geometry import Size
from warmtalk.media.write.encoder import FragmentEncoder
from warmtalk.media.write.mp4 import mp4_writer
from warmtalk.media.write.soundtrack import Soundtrack

VALUES = Path(__file__).parents[1] / "data/reference"
SIZE = Size(96, 128)
MARKER_SPEED = 25  # pixels a second


def picture(size=SIZE):
    """Four fields of colour, so that every turn and mirror image differs."""
    fields = np.array([[(200, 60, 50), (70, 180, 90)], [(60, 80, 190), (150, 130, 60)]], np.uint8)
    return Image.fromarray(fields).resize(size, Image.Resampling.NEAREST)


def difference(pixels, other):
    return np.abs(np.asarray(pixels, float) - np.asarray(other, float)).mean()


def display_p3():
    """An ICC profile: that of sRGB, with the primaries of Display P3 adapted to D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
    table = {tag: at for tag, at, _ in struct.iter_unpack(">4sII", profile[132 : 132 + 12 * profile[131]])}
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        profile[table[tag] + 8 : table[tag] + 20] = np.rint(xyz * 2**16).astype(">i4").tobytes()
    return bytes(profile)


def voice(seconds=1.0, rate=16_000, pitch=170):
    """A rising, pulsing tone: the same at every rate, and like itself at no shift."""
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * pitch * (time + 0.4 * (time % 2) ** 2)
    tone = np.sin(phase) + 0.6 * np.sin(3 * phase) + 0.4 * np.sin(5 * phase)
    return (0.25 * tone * np.sin(2 * np.pi * 1.5 * time) ** 2).astype(np.float32)


def likeness(samples, other):
    """Correlation, with no shift."""
    length = min(len(samples), len(other))
    return np.corrcoef(samples[:length], other[:length])[0, 1]


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def write_audio(
    path,
    samples=None,
    rate=16_000,
    codec="pcm_s16le",
    format="wav",
    *,
    layout=None,
    options=None,
    piped=False,
    retime=lambda seconds: seconds,
    beside=None,
):
    """`samples` is [time] or [channels, time]. `beside` adds a "video" track or a "cover" picture."""
    samples = np.atleast_2d(voice(rate=rate) if samples is None else samples).astype(np.float32)
    layout = layout or {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    target = _Pipe() if piped else f"file:{path}"
    with av.open(target, "w", format, container_options=options or {}) as container:
        if beside:
            video = container.add_stream("mjpeg", 25, width=SIZE.width, height=SIZE.height, pix_fmt="yuvj420p")
            if beside == "cover":
                video.disposition = av.stream.Disposition.attached_pic
        stream = container.add_stream(codec, rate, layout=layout)
        if beside:
            container.mux(video.encode(av.VideoFrame.from_image(picture())) + video.encode(None))
        for start in range(0, samples.shape[1], 4000):
            piece = np.ascontiguousarray(samples[:, start : start + 4000].T).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(piece, "flt", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(retime(start / rate) * rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    if piped:
        path.write_bytes(target.getvalue())
    return path


def write_video(
    path,
    times=None,
    format="mp4",
    *,
    codec="libx264",
    rate=25,
    start=0,
    store=lambda image: image,
    prepare=lambda stream: None,
    matrix="ITU601",
    pix_fmt="yuv420p",
    x264="keyint=12",
    options=None,
    piped=False,
):
    """The picture, with a white marker moving along its top edge. `store` makes of each frame what is stored."""
    times = [Fraction(index) / rate for index in range(round(2 * rate))] if times is None else times
    tick = 1 / Fraction(rate)
    target = _Pipe() if piped else f"file:{path}"
    with av.open(target, "w", format, container_options=options or {}) as container:
        width, height = store(picture()).size
        settings = {"crf": "14", "preset": "veryfast", "x264-params": x264} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate, settings, width=width, height=height, pix_fmt=pix_fmt)
        stream.codec_context.time_base = tick
        prepare(stream)
        for time in times:
            image, left = picture(), round(MARKER_SPEED * time)
            image.paste("white", (left, 0, left + 8, 8))
            frame = av.VideoFrame.from_image(store(image)).reformat(format=pix_fmt, dst_colorspace=matrix)
            frame.pts, frame.time_base = round((start + time) / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    if piped:
        path.write_bytes(target.getvalue())
    return path


def remux(path):
    """In place, as `ffmpeg -c copy` would with a small cut: the tags are kept."""
    options = {"movflags": "+faststart"}
    with av.open(io.BytesIO(path.read_bytes())) as source, av.open(str(path), "w", container_options=options) as output:
        output.metadata.update(source.metadata)
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for packet in [packet for packet in source.demux() if packet.size][:-1]:
            packet.stream = streams[packet.stream.index]
            output.mux(packet)
    return path


def write_mp4(path, recordings, frames, windows=None, in_turn=False, comment=""):
    """Our own output, of `frames` frames. `windows` are arrays of frames, by default of the picture."""
    if windows is None:
        windows = np.split(np.asarray(picture())[None].repeat(frames, axis=0), range(12, frames, 12))
    encoder = FragmentEncoder(SIZE, Soundtrack(recordings, frames, in_turn), 18, comment)
    with mp4_writer(path, frames) as append:
        for window in windows:
            frames -= len(window)
            append(encoder.encode(window, last=frames <= 0))
    return path


def marker(pixels):
    """The marker's left edge, which at 25 fps is the number of the frame."""
    return int(np.argmax(pixels[3].mean(axis=1) > 185))


def cut(path, fraction=0.5):
    whole = path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * fraction)])
    return path


def sound_of(path):
    """A file's sound as FFmpeg alone decodes it: ([channels, time], rate)."""
    with av.open(f"file:{path}") as container:
        frames = list(container.decode(audio=0))
    planes = [np.frombuffer(plane, np.float32, frame.samples) for frame in frames for plane in frame.planes]
    channels = frames[0].layout.nb_channels
    return np.stack([np.concatenate(planes[channel::channels]) for channel in range(channels)]), frames[0].sample_rate
