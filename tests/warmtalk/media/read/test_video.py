"""A source video is read by time, as a player shows it, and without needless decoding."""

from contextlib import nullcontext
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.media_samples import SIZE, VALUES, difference, marker, picture, write_video
from warmtalk import InputError
from warmtalk.config.geometry import Size
from warmtalk.media.read import video
from warmtalk.media.read.source import read_source


@pytest.fixture
def path(tmp_path):
    return tmp_path / "misleading.png"


def tag(**codes):
    def prepare(stream):
        for name, code in codes.items():
            setattr(stream.codec_context, name, code)

    return prepare


def test_lossless_frames_are_exact_and_the_last_is_held():
    clip = VALUES / "inputs/clip.mkv"
    with av.open(clip) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    source = read_source(clip)
    assert (source.still, source.size, source.seconds) == (False, (70, 54), pytest.approx(0.8))
    for index in [*range(20), 24, 9000, 12, 0]:
        assert np.array_equal(source.frame(index, source.size), frames[min(index, 19)])


@pytest.mark.parametrize(
    "made",
    [
        {},
        {"rate": 30},
        {"rate": Fraction(30_000, 1001)},
        {"rate": 60, "times": [Fraction(n, 60) for n in range(120) if n < 60 or n % 3 == 2]},
        {"start": 5},
        {"start": 5, "format": "mpegts"},
        {"format": "matroska", "rate": 30},
        {"format": "avi"},
        {"format": "h264"},
        {"x264": "keyint=12:open-gop=1"},
        {"x264": "keyint=12:intra-refresh=1"},
        {"options": {"movflags": "frag_keyframe+empty_moov"}},
    ],
    ids=lambda made: ",".join(f"{key}={value}"[:30] for key, value in made.items()),
)
def test_frames_are_found_by_time(path, made):
    source = read_source(write_video(path, **made))
    assert source.seconds == pytest.approx(2, abs=0.05)
    for index in (0, 1, 2, 13, 36, 47, 25, 26):
        frame = source.frame(index, SIZE)
        assert index - ("rate" in made) <= marker(frame) <= index
        assert difference(frame[8:], np.asarray(picture())[8:]) < 3
    assert marker(source.frame(500, SIZE)) in (49, 50)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_and_mirroring(path, degrees, mirrored):
    def store(image):
        return (image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image).rotate(-degrees, expand=True)

    write_video(path, [0], "mov", store=store, prepare=lambda stream: stream.set_display_rotation(degrees, mirrored))
    source = read_source(path)
    assert source.size == SIZE
    assert difference(source.frame(0, SIZE), picture()) < 4


def test_anamorphic_and_rotated(path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    write_video(path, [0], store=lambda image: image.rotate(-90, expand=True).resize((64, 96)), prepare=prepare)
    source = read_source(path)
    assert source.size == SIZE
    assert difference(source.frame(0, SIZE), picture()) < 5


@pytest.mark.parametrize(
    "made",
    [
        {"matrix": "ITU709", "prepare": tag(colorspace=1)},
        {"matrix": "ITU709", "store": lambda image: image.resize((960, 1280))},  # untagged, but high definition
        {"pix_fmt": "yuvj420p"},
        {"pix_fmt": "yuv422p10le", "codec": "prores", "format": "mov"},
    ],
    ids=["bt709", "untagged hd", "full range", "10 bits"],
)
def test_colour_matrix_and_range(path, made):
    frame = read_source(write_video(path, [0], **made)).frame(0, SIZE)
    assert np.abs(frame[32::64, 24::48].astype(int) - np.asarray(picture())[32::64, 24::48]).max() <= 3


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["pq", "hlg"])
def test_hdr_is_tone_mapped(path, transfer, grey, white):
    """BT.2408 gives these levels for an 18 % grey card and for white paper."""
    levels = np.rint(255 * np.array([[0, grey, white, 1]])).astype(np.uint8)
    bars = Image.fromarray(levels).convert("RGB").resize(SIZE, Image.Resampling.NEAREST)
    prepare = tag(color_trc=transfer, color_primaries=9, colorspace=9)
    write_video(path, [0], store=lambda _: bars, prepare=prepare, pix_fmt="yuv420p10le")
    source = read_source(path)
    black, card, paper, highlight = source.frame(0, SIZE)[64, 12::24].mean(axis=1)
    assert black < 3
    assert card == pytest.approx(100, abs=4)  # 26 nits of 203, in sRGB
    assert 220 < paper < highlight - 10
    assert "HDR" in source.notes[0]


@pytest.mark.parametrize(("keyint", "most"), [(1000, 730), (10, 150)])
def test_each_frame_is_decoded_at_most_once(path, monkeypatch, keyint, most):
    write_video(path, [Fraction(n, 25) for n in range(730)], x264=f"keyint={keyint}:scenecut=0")
    source, decoded = read_source(path), []
    decode = video._Reader._decode
    monkeypatch.setattr(video._Reader, "_decode", lambda *args, **named: decoded.append(1) or decode(*args, **named))
    for index in range(0, 730, 72):
        source.frame(index, Size(16, 16))
    assert 10 < len(decoded) <= most


def test_damaged_frames_are_skipped_and_announced(path, caplog):
    write_video(path, codec="mjpeg", pix_fmt="yuvj420p", format="mov")
    with av.open(path, format="mov") as container:
        at, length = [(packet.pos, packet.size) for packet in container.demux()][20]
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes(length))
    source = read_source(path)
    assert [marker(source.frame(index, SIZE)) for index in (20, 21)] == [19, 21]
    assert "damaged frames" in caplog.text


def test_streams_joined_end_to_end_play_in_turn(path):
    path.write_bytes(2 * write_video(path, format="mpegts").read_bytes())
    source = read_source(path)
    assert source.seconds == pytest.approx(4)
    assert [marker(source.frame(index, SIZE)) for index in (10, 49, 50, 80, 20)] == [10, 49, 0, 30, 20]


def test_an_unfinished_download_is_refused(path):
    whole = write_video(path, options={"movflags": "+faststart"}).read_bytes()
    path.write_bytes(whole[:-500] + bytes(500))
    with pytest.raises(InputError, match="ends in zeros"):
        read_source(path)


@pytest.mark.parametrize(("profile", "compatibility"), [(5, 0), (8, 4)])
def test_dolby_vision_is_refused_if_its_base_layer_has_false_colours(path, profile, compatibility):
    clip = write_video(path, [0]).read_bytes()
    at = clip.index(b"btrt")  # an optional box, with room for the record
    path.write_bytes(clip[:at] + b"dvcC" + bytes([1, 0, profile << 1, 0b101, compatibility << 4]) + clip[at + 9 :])
    with nullcontext() if compatibility else pytest.raises(InputError, match="Dolby Vision"):
        assert read_source(path).size == SIZE


def write_fields(path, first_field, speed, codec, format, flagged=True):
    """Fine stripes beside a bar that moves `speed` pixels a field. Returns what each frame's first field saw."""

    def scene(field):
        pixels = np.zeros((64, 96), np.uint8)
        pixels[:, 8 + speed * field : 24 + speed * field] = 200
        pixels[np.arange(64) % 4 < 2, 80:] = 200
        return pixels

    top_first = first_field == "top"
    with av.open(f"file:{path}", "w", format) as container:
        options = {"flags": "+ildct+ilme"} if flagged and codec in ("mpeg2video", "libx264") else {}
        pix_fmt = "yuv422p10le" if codec == "v210" else "yuv422p"
        stream = container.add_stream(codec, 25, options, width=96, height=64, pix_fmt=pix_fmt, bit_rate=10**7)
        graph = av.filter.Graph()
        source = graph.add_buffer(width=96, height=64, format="yuv422p", time_base=Fraction(1, 25))
        order = "prog" if not flagged else "tff" if top_first else "bff"
        graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
        stream.codec_context.field_order = {"prog": 1, "tff": 2, "bff": 3}[order]
        for index in range(5):
            pixels = scene(2 * index)
            pixels[int(top_first) :: 2] = scene(2 * index + 1)[int(top_first) :: 2]
            frame = av.VideoFrame.from_ndarray(np.dstack([pixels] * 3), "rgb24").reformat(format="yuv422p")
            frame.pts = index
            graph.push(frame)
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode(None))
    return [scene(2 * index) for index in range(5)]


@pytest.mark.parametrize("first_field", ["top", "bottom"])
@pytest.mark.parametrize(("codec", "format"), [("mpeg2video", "mpeg"), ("libx264", "mp4"), ("v210", "mov")])
def test_interlaced_video_shows_each_first_field_without_combing(path, first_field, codec, format):
    scenes = write_fields(path, first_field, 4, codec, format)
    source = read_source(path)
    for index in (0, 2, 4):
        assert np.abs(source.frame(index, source.size)[:, :76, 1].astype(int) - scenes[index][:, :76]).max() < 30
    assert "deinterlaced" in source.notes[0]


@pytest.mark.parametrize("flagged", [False, True])
def test_deinterlacing_keeps_the_detail_of_progressive_video(path, flagged):
    scenes = write_fields(path, "top", 0, "v210", "mov", flagged)
    source = read_source(path)
    assert difference(source.frame(0, source.size)[..., 1], scenes[0]) < 1 and bool(source.notes) == flagged
