"""The target for a dub's speed, on an H100 and full-size stand-in weights, with all of the CPU's work included.

WARMTALK_FACE_DETECTOR names the detector, and WARMTALK_EXAMPLES the folder with InfiniteTalk's ref_video.mp4 and 1.wav.
"""

import time
from dataclasses import replace

import av
import numpy as np
import pytest

import warmtalk
from tests.support.dubbing import NTSC, file_from
from tests.support.media_samples import write_audio
from warmtalk import Profile, Settings
from warmtalk.media.read.recording import read_recording
from warmtalk.pipeline.dubbing import gpu_wait

CHOICES = {"default": {}, "448x448": {"size": "448x448"}, "--preset fast": {"preset": "fast"}}


def write_1080p(example, path, seconds):
    """The example, enlarged and played over and over at 29.97 fps, beside noise that costs bits as real detail does."""
    with av.open(str(example)) as container:
        frames = [frame.reformat(1080, 1080).to_ndarray(format="yuv420p") for frame in container.decode(video=0)]
    noise = np.random.default_rng(0).integers(90, 130, (1080, 1920), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", NTSC, {"crf": "18", "preset": "veryfast"}, width=1920, height=1080)
        stream.codec_context.thread_type = "AUTO"
        for index in range(round(seconds * NTSC)):
            square = frames[round(index * 25 / NTSC) % len(frames)]
            luma, chroma = np.roll(noise, index, axis=1), np.full((1080, 960), 128, np.uint8)
            luma[:, 420:1500], chroma[:, 210:750] = square[:1080], square[1080:].reshape(1080, 540)
            frame = av.VideoFrame.from_ndarray(np.concatenate([luma, chroma.reshape(540, 1920)]), "yuv420p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def time_dubs(profile, folder, seconds, choices):
    """Each choice's time over the video's length. A short dub comes first, in which the kernels are compiled."""
    examples, profile = file_from("WARMTALK_EXAMPLES"), replace(profile, workspace=folder)
    profile = replace(profile, face_detector=file_from("WARMTALK_FACE_DETECTOR"))
    speech, pipeline, ratios = read_recording(examples / "1.wav").speech, warmtalk.load(profile), {}
    warm_up, timed = (
        (
            write_1080p(examples / "ref_video.mp4", folder / f"{length}.mp4", length),
            write_audio(folder / f"{length}.wav", np.resize(speech, round(16_000 * length))),
        )
        for length in (seconds / 10, seconds)
    )
    for name, choice in choices.items():
        for video, audio in (warm_up, timed):
            start = time.perf_counter()
            inputs = warmtalk.read_inputs(video, audio, Settings(region="face", **choice), profile)
            found = time.perf_counter()
            windows = warmtalk.generate(pipeline, inputs, folder / "dub.mp4")
            end = time.perf_counter()
            (folder / "dub.mp4").unlink()
        assert not any(shot.skipped for shot in inputs.dub.plan.track.shots)
        ratios[name] = (end - start) / inputs.video_length[1]
        stages = {stage: round(sum(each.get(stage, 0) for each in windows), 1) for stage in windows[0]}
        print(
            f"\n{name}: {ratios[name]:.2f} times its length of {inputs.video_length[1]:.1f} s, in {len(windows)} "
            f"windows of {inputs.settings.window}/{inputs.settings.motion_frames} frames. Finding the faces took "
            f"{found - start:.1f} s, and then the GPU waited {gpu_wait(end - found, windows):.1f} s. {stages}"
        )
    return ratios


@pytest.mark.gpu
@pytest.mark.soak
def test_a_minute_of_1080p_takes_at_most_1_6_times_its_length(tmp_path):
    ratios = time_dubs(Profile(stand_in=True, backend="int8"), tmp_path, 60, CHOICES)
    assert max(ratios["448x448"], ratios["--preset fast"]) < ratios["default"] <= 1.6


@pytest.mark.soak
def test_the_timing_runs_on_a_cpu(tmp_path):
    assert time_dubs(Profile(tiny=True), tmp_path, 3, {"default": {}})["default"] > 0
