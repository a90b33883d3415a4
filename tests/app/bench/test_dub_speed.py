"""The target for a dub's speed, on an H100 and full-size stand-in weights, with all of the CPU's work included.

WARMTALK_FACE_DETECTOR names the detector, and WARMTALK_EXAMPLES the folder with InfiniteTalk's ref_video.mp4 and 1.wav.
"""

import time
from concurrent.futures import ThreadPoolExecutor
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

WARM_UP_SECONDS = 5.5  # three whole windows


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


def set_up(profile, folder, lengths):
    """The pipeline, and for each length in seconds a video and its speech. They are written while it loads."""
    examples = file_from("WARMTALK_EXAMPLES")
    profile = replace(profile, workspace=folder, face_detector=file_from("WARMTALK_FACE_DETECTOR"))
    speech = read_recording(examples / "1.wav").speech

    def write(seconds):
        video = write_1080p(examples / "ref_video.mp4", folder / f"{seconds}.mp4", seconds)
        return video, write_audio(folder / f"{seconds}.wav", np.resize(speech, round(16_000 * seconds)))

    with ThreadPoolExecutor() as executor:
        clips = executor.map(write, lengths)
        return warmtalk.load(profile), dict(zip(lengths, clips, strict=True))


def time_window_alone(pipeline, clip, settings):
    """A whole window's seconds while the CPU does nothing else. The first, which compiles the kernels, is left out."""
    inputs = warmtalk.read_inputs(*clip, settings, pipeline.profile)
    whole = [each for each in inputs.planned_windows() if each.length == inputs.settings.window]
    crops = list(inputs.footage(whole))
    windows = pipeline.windows(replace(inputs, dub_windows=tuple(whole), footage=lambda _: iter(crops)))
    return np.diff([time.perf_counter() for _ in windows]).mean()


def time_dub(pipeline, clip, warm_up, settings, output):
    """Prints the figures, and returns the dub's time over the video's length."""
    alone = time_window_alone(pipeline, warm_up, settings)
    start, cpu_start = time.perf_counter(), time.process_time()
    inputs = warmtalk.read_inputs(*clip, settings, pipeline.profile)
    found = time.perf_counter()
    windows = warmtalk.generate(pipeline, inputs, output)
    end, cpu_seconds = time.perf_counter(), time.process_time() - cpu_start

    length, shots, used = inputs.video_length[1], inputs.dub.plan.track.shots, inputs.settings
    stages = {stage: round(sum(each.get(stage, 0) for each in windows), 1) for stage in windows[0]}
    # `gpu_wait` cannot see a gap inside a stage, as when other threads hold up the one that launches the kernels.
    in_the_dub = np.median([sum(each.values()) for each in windows])
    print(
        f"\n{used.size}, {used.preset}, {used.window}/{used.motion_frames} frames, on {pipeline.describe()}:\n"
        f"  {(end - start) / length:.2f} times its length: {end - start:.1f} s for {length:.1f} s, "
        f"in {len(windows)} windows and {len(shots)} shots, with {cpu_seconds:.0f} s of CPU time.\n"
        f"  The GPU waited {found - start:.1f} s for the faces, and then {gpu_wait(end - found, windows):.1f} s.\n"
        f"  A window took {in_the_dub:.3f} s, and {alone:.3f} s with the CPU idle. In all: {stages}",
        flush=True,
    )
    assert not any(shot.skipped for shot in shots)
    return (end - start) / length


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return set_up(Profile(stand_in=True, backend="int8"), tmp_path_factory.mktemp("dubs"), (60, 20, WARM_UP_SECONDS))


@pytest.mark.gpu
@pytest.mark.soak
@pytest.mark.parametrize(
    ("seconds", "choice"),
    [(60, {}), (60, {"size": "448x448"}), (20, {"preset": "fast"})],
    ids=["default", "448x448", "fast"],
)
def test_1080p_takes_at_most_1_6_times_its_length(full_size, tmp_path, seconds, choice):
    (pipeline, clips), settings = full_size, Settings(region="face", **choice)
    assert time_dub(pipeline, clips[seconds], clips[WARM_UP_SECONDS], settings, tmp_path / "dub.mp4") <= 1.6


@pytest.mark.soak
def test_the_timing_runs_on_a_cpu(tmp_path):
    pipeline, clips = set_up(Profile(tiny=True), tmp_path, [WARM_UP_SECONDS])
    clip = clips[WARM_UP_SECONDS]
    assert time_dub(pipeline, clip, clip, Settings(region="face"), tmp_path / "dub.mp4") > 0
