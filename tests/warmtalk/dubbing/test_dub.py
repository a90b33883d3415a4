"""A dub changes the face and nothing else: not a pixel outside the mask, not a frame's time, not the sound's place."""

import mmap
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, cycle, islice
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import warmtalk
from tests.support.dubbing import NTSC, CropPipeline, decode, draw, write_clip
from tests.support.media_samples import sound_of, voice, write_audio
from warmtalk.dubbing.mask import mask_alpha
from warmtalk.dubbing.preview import write_preview
from warmtalk.errors import InputError
from warmtalk.media.planes import resample
from warmtalk.media.read.source import read_source
from warmtalk.media.write.mp4 import cut_stream_to_mp4
from warmtalk.pipeline.core import WindowState
from warmtalk.pipeline.generation import fragment_encoder, fragment_windows

SMALL = (256, 144)
SHORT_WINDOWS = {"window": 13, "motion_frames": 5}
UNEVEN = [Fraction(ticks, 600) for ticks in (20, 21, 19, 40, 10, 20, 33)]


def three_shots(size, frames=20):
    """A face that moves, a shot with none, and another face."""
    width, height = size
    face = min(size) / 3.6
    yield from (draw(size, 0, [(width * (0.3 + index / 200), height * 0.4, face)]) for index in range(frames))
    yield from [draw(size, 1)] * (frames // 2)
    yield from [draw(size, 2, [(width * 0.6, height * 0.5, face)])] * frames


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", three_shots(SMALL))


def upside_down(crops):
    return crops[:, ::-1]


def mark_as_hlg(codec):
    codec.color_primaries, codec.color_trc = 9, 18


def stretch(codec):
    codec.sample_aspect_ratio = Fraction(4, 3)


def facts(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        seconds, rotation = stream.duration * stream.time_base, next(container.decode(stream)).rotation
        return stream.width, stream.height, stream.pix_fmt, seconds, rotation, stream.metadata.get("timecode")


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (SMALL, {"tags": {"timecode": "01:00:00;02"}}),
        (SMALL[::-1], {"turns": 3, "times": [0, *accumulate(islice(cycle(UNEVEN), 50))]}),
        (SMALL, {"turns": 2, "rate": 24, "pix_fmt": "yuv422p10le"}),
        pytest.param((1920, 1080), {"tags": {"timecode": "01:00:00;02"}}, marks=pytest.mark.soak),
        pytest.param(
            (1080, 1920), {"turns": 1, "times": [0, *accumulate(islice(cycle(UNEVEN), 50))]}, marks=pytest.mark.soak
        ),
    ],
    ids=["29.97", "phone", "10-bit", "1080p", "1080p phone"],
)
def test_only_the_mask_changes(read, encoded, tmp_path, size, options):
    source = write_clip(tmp_path / "clip.mov", three_shots(size), **options)
    inputs = read(source, **SHORT_WINDOWS)
    warmtalk.generate(CropPipeline(upside_down), inputs, result := tmp_path / "dub.mp4")

    track, (times, frames) = inputs.dub.plan.track, decode(source)
    assert [shot[:3] for shot in track.shots] == [(0, 20, None), (20, 30, "no face"), (30, 50, None)]
    assert (decode(result)[0], facts(result)) == (times, facts(source))
    for index, (before, after) in enumerate(zip(frames, encoded, strict=True)):
        for old, new in zip(before, after, strict=True):
            changed = np.rot90(old != new, options.get("turns", 0))
            if index in range(20, 30):
                assert not changed.any()
                continue
            x, y = ((np.arange(count) + 0.5) * side / count for count, side in zip(changed.T.shape, size, strict=True))
            alpha = mask_alpha(track.faces[index], x, y)
            assert not changed[alpha == 0].any()
            assert changed[alpha == 1].mean() > 0.2


def mouth(luma, x, y):
    """The centre of the bright dot near there."""
    rows, columns = np.ogrid[round(y) - 5 : round(y) + 6, round(x) - 5 : round(x) + 6]
    weights = (luma[rows, columns] - 150.0).clip(0)
    return np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()


@pytest.mark.parametrize("rate", [Fraction(24_000, 1001), 25, NTSC, 60], ids=float)
def test_an_unchanged_crop_lands_where_and_when_it_was(read, encoded, tmp_path, rate):
    places = [(70.3 + 75 * index / rate, 60.6 + 11 * index / rate) for index in range(round(rate))]
    pictures = (draw(SMALL, 0, [(*place, 48)], stamp=20 + index % 16 * 14) for index, place in enumerate(places))
    source = write_clip(tmp_path / "clip.mp4", pictures, rate=rate)
    inputs = read(source, size="128x128", **SHORT_WINDOWS)
    warmtalk.generate(CropPipeline(), inputs, tmp_path / "dub.mp4")

    assert np.ptp(inputs.dub.plan.track.crops[:, 0]) > 30, "the crop follows the face"
    sources = [planes[0] for planes in decode(source)[1]]
    stamps = [float(luma[int(y + 19.2), int(x - 16)]) for luma, (x, y) in zip(sources, places, strict=True)]
    for index, ((luma, *_), (x, y)) in enumerate(zip(encoded, places, strict=True)):
        assert np.abs(mouth(luma, x, y + 19) - mouth(sources[index], x, y + 19)).max() < 0.5
        stamp = luma[int(y + 19.2), int(x - 16)]
        assert min(abs(stamp - each) for each in stamps[max(index - 1, 0) : index + 2]) < 5


def test_the_face_follows_a_shake_that_is_too_quick_for_its_track(read, encoded, tmp_path):
    def with_eyes(x, y):
        columns, rows = np.arange(SMALL[0]) + 0.5, np.arange(SMALL[1])[:, None] + 0.5
        eyes = sum(np.exp(-((columns - x - side) ** 2 + (rows - y + 14) ** 2) / 16) for side in (-10, 10))
        return (draw(SMALL, 0, [(x, y, 48)]) * (1 - 0.4 * eyes[..., None])).round().astype(np.uint8)

    places = [(128 + 1.5 * np.sin(1.1 * index), 60 + 1.5 * np.cos(0.9 * index)) for index in range(30)]
    source = write_clip(tmp_path / "clip.mp4", (with_eyes(*place) for place in places), rate=60)
    warmtalk.generate(CropPipeline(), read(source, size="128x128"), tmp_path / "dub.mp4")
    for (before, *_), (after, *_), (x, y) in zip(decode(source)[1], encoded, places, strict=True):
        assert np.abs(mouth(after, x, y + 19) - mouth(before, x, y + 19)).max() < 0.5


def test_a_part_that_lies_wholly_outside_a_plane_repeats_its_edge():
    plane = np.arange(64, dtype=np.uint8).reshape(8, 8)
    assert np.allclose(resample(plane, (-30, -30, -20, -20), 4, 4), 0)
    assert np.allclose(resample(plane, (20, 20, 30, 30), 4, 4), 63)


def test_the_model_sees_the_source_upright_and_in_its_colours(read, tmp_path):
    picture = draw(SMALL, 1, [(128, 72, 48)])
    inputs = read(write_clip(tmp_path / "clip.mp4", [picture] * 10, turns=1), size="128x128")
    expected = Image.fromarray(picture).resize((128, 128), box=inputs.dub.framing.box(0))
    assert np.abs(next(inputs.footage(inputs.planned_windows())).picture - np.array(expected, float)).mean() < 3


def test_a_drift_of_colour_is_taken_out(read, encoded, clip, tmp_path):
    def drift(strength):
        encoded.clear()
        brighter = CropPipeline(lambda crops: crops.clip(0, 235) + 20)
        warmtalk.generate(brighter, read(clip, color_correction=strength), tmp_path / f"{strength}.mp4")
        return np.mean(encoded[-1][0][85:92, 140:168] - decode(clip)[1][-1][0][85:92, 140:168].astype(float))

    assert drift(0) > 14 and abs(drift(1)) < 2


@pytest.mark.parametrize("seconds", [4, pytest.param(600, marks=pytest.mark.soak)])
def test_a_click_and_a_flash_stay_together(read, tmp_path, seconds):
    count = round(seconds * NTSC)
    flash, (dark, bright) = count - 10, (draw((96, 96), 0, [(48, 40, 48)], stamp) for stamp in (20, 240))
    source = write_clip(tmp_path / "clip.mp4", (bright if index >= flash else dark for index in range(count)))
    samples = np.zeros(round(48_000 * flash / NTSC) + 2000, np.float32)
    samples[-2000:-1990] = 0.9
    inputs = read(source, write_audio(tmp_path / "click.wav", samples, 48_000))
    warmtalk.generate(CropPipeline(), inputs, result := tmp_path / "dub.mp4")

    (times, frames), (sound, rate) = decode(result), sound_of(result)
    seen = next(time for time, (luma, *_) in zip(times, frames, strict=True) if luma[59, 32] > 128)
    assert (len(times), times[-1]) == (count, (count - 1) / NTSC)
    assert abs(np.abs(sound[0]).argmax() / rate - flash / NTSC) < 0.002
    assert abs(seen - flash / NTSC) <= 1 / NTSC
    assert abs(np.abs(inputs.waveforms[0]).argmax() / 16_000 - flash / NTSC) < 0.002, "as the model hears it"
    assert abs(sound.shape[1] / rate - count / NTSC) < 0.03, "padded with silence"


def test_a_frame_that_outlasts_a_window_keeps_its_time(read, tmp_path):
    times = [0, Fraction(1, 10), Fraction(3, 2), Fraction(151, 100), Fraction(152, 100), 3]
    source = write_clip(tmp_path / "screen.mp4", [draw(SMALL, 0, [(128, 72, 48)])] * 5, times)
    warmtalk.generate(CropPipeline(), read(source, **SHORT_WINDOWS), result := tmp_path / "dub.mp4")
    assert (decode(result)[0], facts(result)) == (times[:-1], facts(source))


@pytest.mark.parametrize(
    ("name", "options", "note"),
    [
        ("clip.mkv", {}, None),
        ("clip.ts", {}, None),
        ("clip.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}, None),
        ("clip.mp4", {"pix_fmt": "yuv420p10le", "prepare": mark_as_hlg}, "is HDR, and is tone-mapped"),
        ("clip.mp4", {"prepare": stretch}, None),
        ("clip.mov", {"codec": "png", "pix_fmt": "rgb24"}, "stored as rgb24, and the result as yuv420p"),
    ],
)
def test_other_formats_keep_their_times_and_colours(read, tmp_path, name, options, note):
    source = write_clip(tmp_path / name, three_shots(SMALL, 8), **options)
    inputs = read(source)
    warmtalk.generate(CropPipeline(), inputs, result := tmp_path / "dub.mp4")
    assert [float(time) for time in decode(result)[0]] == pytest.approx(np.arange(20) / float(NTSC), abs=0.001)
    before, after = (video.frame(3, video.size) for video in map(read_source, (source, result)))
    assert np.abs(before.astype(float) - after).mean() < 2.5
    assert note is None or any(note in each for each in inputs.notes)


@pytest.mark.parametrize(
    ("stored", "result"),
    [
        ("yuv420p", (256, 144, "yuv420p")),
        ("yuv422p10le", (256, 145, "yuv422p10le")),
        ("yuv444p", (257, 145, "yuv444p")),
        ("yuv444p12le", (257, 145, "yuv444p10le")),
    ],
)
def test_an_odd_size_or_12_bits_lose_only_what_h264_cannot_hold(read, encoded, tmp_path, stored, result):
    source = write_clip(tmp_path / "clip.mkv", three_shots((257, 145), 12), pix_fmt=stored, codec="ffv1")
    warmtalk.generate(CropPipeline(), inputs := read(source), tmp_path / "dub.mp4")
    assert facts(tmp_path / "dub.mp4")[:3] == result
    assert any("needs even sides" in note for note in inputs.notes) == (result[0] == 256)
    for old, new in zip(decode(source)[1][14], encoded[14], strict=True):
        old = old[: len(new), : new.shape[1]]
        assert np.abs(old / 4 - new).max() < 1 if "12" in stored else np.array_equal(old, new)


def test_a_call_that_changes_its_size_keeps_the_first_with_a_note(read, tmp_path):
    sizes = [(SMALL, (128, 72, 48)), ((384, 216), (192, 108, 72))]
    parts = [write_clip(tmp_path / "part.ts", [draw(size, 0, [face])] * 8).read_bytes() for size, face in sizes]
    (call := tmp_path / "call.ts").write_bytes(b"".join(parts))
    warmtalk.generate(CropPipeline(), inputs := read(call), tmp_path / "dub.mp4")
    assert [luma.shape for luma, *_ in decode(tmp_path / "dub.mp4")[1]] == [(144, 256)] * 16
    assert "call.ts changes its size as it goes, and all of it is resized to 256x144." in inputs.notes


def test_a_picture_speaks_for_as_long_as_its_audio(read, encoded, tmp_path):
    Image.fromarray(draw((641, 360), 0, [(500, 250, 48)])).save(slide := tmp_path / "slide.png")
    inputs = read(slide, write_audio(tmp_path / "long.wav", voice(1.02)), **SHORT_WINDOWS)
    warmtalk.generate(CropPipeline(upside_down), inputs, result := tmp_path / "talk.mp4")

    assert facts(result)[:4] == (640, 360, "yuv420p", 1)
    assert "slide.png is 641x360, and the result is 640x360" in inputs.notes[0]
    untouched = inputs.dub.framing.clip.reader(inputs.dub.plan.track.clock)(0)().to_ndarray()[:360]
    rows, columns = np.nonzero(encoded[-1][0] != untouched)
    assert 240 < rows.min() < rows.max() < 300 and 460 < columns.min() < columns.max() < 540


def test_the_latent_outside_the_mask_ends_as_the_sources(read, clip, tiny_pipeline):
    inputs, pipeline = read(clip, preset="fast", size="48x48", **SHORT_WINDOWS), tiny_pipeline()
    sources = inputs.footage(inputs.planned_windows())
    for window, source in zip(pipeline.windows(inputs), sources, strict=True):
        latent = pipeline.encode((torch.tensor(source.frames).permute(3, 0, 1, 2) / 255 - 0.5) * 2)
        free = torch.tensor(source.mask)
        assert 0.1 < free.float().mean() < 0.5
        torch.testing.assert_close(window.latent[:, ~free], latent[:, ~free])
        assert (window.latent - latent)[:, -1, free[-1]].abs().mean() > 0.1


def test_a_dub_resumes_from_any_fragment_to_the_same_bytes(read, clip, tiny_pipeline, tmp_path):
    inputs, pipeline = read(clip, steps=1, size="32x32", **SHORT_WINDOWS), tiny_pipeline()

    def run(resume):
        encoder = fragment_encoder(inputs, pipeline.profile, resume.windows_done if resume else 0)
        windows = fragment_windows(pipeline, inputs, resume, lambda _: None)
        return [(encoder.encode(each.frames, not each.window_state), each.window_state) for each in windows]

    fragments, states = zip(*run(None), strict=True)
    assert [bool(plan.windows) for plan in inputs.dub.plan.fragments] == [True, True, False, True, True]
    for done in (2, 3, 4):  # before the shot with no face, after it, and within the next
        resumed = run(WindowState.from_bytes(states[done - 1].to_bytes()))
        assert [fragment for fragment, _ in resumed] == list(fragments[done:])

    (tmp_path / "stream").write_bytes(b"".join(fragments[:3]))
    cut_stream_to_mp4(tmp_path / "stream", tmp_path / "cut.mp4")
    assert decode(tmp_path / "cut.mp4")[0] == decode(clip)[0][:30]


def test_a_dub_resumes_within_an_opening_that_has_no_face(read, tiny_pipeline, tmp_path):
    source = write_clip(tmp_path / "clip.mp4", [draw(SMALL, 1)] * 8 + [draw(SMALL, 0, [(128, 72, 48)])] * 8)
    inputs, pipeline = read(source, steps=1, size="32x32", **SHORT_WINDOWS), tiny_pipeline()
    opening, face = fragment_windows(pipeline, inputs, None, lambda _: None)
    state = WindowState.from_bytes(opening.window_state.to_bytes())
    (resumed,) = fragment_windows(pipeline, inputs, state, lambda _: None)
    assert not opening.seconds and np.array_equal(resumed.frames, face.frames)


def test_no_frame_is_read_while_a_window_is_conditioned_and_a_failure_ends_the_pause(read, clip, tiny_pipeline):
    inputs, pipeline, reads, paused = read(clip, size="32x32", steps=1, **SHORT_WINDOWS), tiny_pipeline(), [], []

    def encode_image(picture):
        reads.append(pool.submit(inputs.dub.reader(), 0))
        paused.append(not wait(reads[-1:], timeout=0.3).done)
        if len(reads) == 2:
            raise MemoryError
        return pipeline.encoders.image(picture)

    def decode_once_the_read_is_done(latent):
        reads[-1].result(timeout=60)
        return pipeline.decode(latent)

    encoders = replace(pipeline.encoders, image=encode_image)
    watched = replace(pipeline, encoders=encoders, decode=decode_once_the_read_is_done)
    with ThreadPoolExecutor() as pool:
        with pytest.raises(MemoryError):
            list(fragment_windows(watched, inputs, None, lambda _: None))
        assert paused == [True, True] and reads[-1].result(timeout=60)


@pytest.mark.soak
def test_several_ranks_make_the_same_dub(read, clip, tiny_pipeline):
    inputs = read(clip, steps=2, **SHORT_WINDOWS)
    one, two = (fragment_windows(tiny_pipeline(gpus=gpus), inputs, None, lambda _: None) for gpus in (1, 2))
    for alone, split in zip(one, two, strict=True):
        np.testing.assert_allclose(split.frames.astype(int), alone.frames, atol=1)


@pytest.mark.soak
def test_memory_does_not_grow_with_the_length(read, tmp_path):
    def peak(seconds):
        picture = draw((640, 360), 0, [(320, 180, 96)])
        source, samples = write_clip(tmp_path / f"{seconds}.mp4", [picture] * 30 * seconds), []

        def sample(crops):
            samples.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
            return crops

        warmtalk.generate(CropPipeline(sample), read(source, size="256x256"), tmp_path / f"dub-{seconds}.mp4")
        return max(samples)

    short = peak(15)
    assert peak(90) - short < 100e6  # the further frames would take 780 MB, and their crops 370


def test_a_retake_keeps_the_start_and_makes_only_the_rest(read, clip, tiny_pipeline, tmp_path):
    speech, first, second = write_audio(tmp_path / "a.wav", voice(1.6)), tmp_path / "1.mp4", tmp_path / "2.mp4"
    settings, pipeline = {"steps": 1, **SHORT_WINDOWS}, tiny_pipeline()
    warmtalk.generate(pipeline, read(clip, speech, size="32x32", **settings), first)
    retake = read(clip, speech, continue_from=first, at=1.32, seed=1, **settings)
    warmtalk.generate(pipeline, retake, second)

    assert (retake.settings.size, [each.start for each in retake.planned_windows()]) == ("32x32", [28, 36])
    (times, before), (new_times, after) = decode(first), decode(second)
    differences = [np.abs(old[0].astype(float) - new[0]).max() for old, new in zip(before, after, strict=True)]
    assert new_times == times
    assert max(differences[:30]) == 0, "whole fragments are copied"
    assert max(differences[30:39]) < min(differences[39:])

    with pytest.raises(InputError, match="can be continued only with that"):
        read(clip, speech, continue_from=first, at=1, region="frame")
    with pytest.raises(InputError, match="a dub of another source"):
        read(first, speech, continue_from=first, at=1)


def test_a_preview_marks_the_crop_and_the_mask(read, encoded, clip, tmp_path):
    inputs = read(clip)
    write_preview(inputs.dub, inputs.recordings, 18, preview := tmp_path / "preview.mp4", lambda _: None)
    times, frames = decode(clip)
    rows, columns = np.nonzero(encoded[-1][0] != frames[-1][0])
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == pytest.approx(inputs.dub.framing.box(49), abs=2)
    assert encoded[-1][2][44, 77] < frames[-1][2][44, 77] - 20, "the mouth is tinted green"
    assert decode(preview)[0] == times and np.array_equal(encoded[25][0], frames[25][0])


def test_a_voice_that_would_be_cut_is_refused_and_its_silence_is_not(read, clip, tmp_path):
    with pytest.raises(InputError, match=r"lasts 2\.00 s, and clip\.mp4 only 1\.67 s") as refusal:
        read(clip, write_audio(tmp_path / "long.wav", voice(2.2)[: 2 * 16_000] + 0.05))
    assert refusal.value.field == "audio"
    inputs = read(clip, write_audio(tmp_path / "tail.wav", np.pad(voice(1.5), (0, 32_000))))
    assert any("the silence at its end is cut" in note for note in inputs.notes)
    assert inputs.video_length == (50, pytest.approx(50 / float(NTSC)))


def test_without_a_detector_a_box_will_do(profile, clip, tmp_path):
    profile, audio = replace(profile, face_detector=None), write_audio(tmp_path / "a.wav")
    with pytest.raises(InputError, match="no face detector here"):
        warmtalk.read_inputs(clip, audio, warmtalk.Settings(region="face"), profile)
    with pytest.raises(InputError, match="too small for a face"):
        warmtalk.read_inputs(clip, audio, warmtalk.Settings(region="face", boxes="0,0,1,1"), profile)
    inputs = warmtalk.read_inputs(clip, audio, warmtalk.Settings(region="face", boxes="60,30,100,80"), profile)
    track = inputs.dub.plan.track
    assert ([shot.start for shot in track.shots], inputs.speakers) == ([0, 20, 30], 1)
    assert np.allclose(track.crops, (30, 5, 130, 105))
