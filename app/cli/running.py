"""Running one job for `warmtalk generate`, here or on a server."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

import warmtalk
from app.cli import remote
from app.cli.terminal import console, progress_bar, written_files
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.residency import expected_budget
from warmtalk.request.checked import Capacity
from warmtalk.request.inputs import Inputs, read_request
from warmtalk.request.provenance import input_hashes
from warmtalk.request.request import Request
from warmtalk.request.speak import speak_request
from warmtalk.request.validate import validate
from warmtalk.speech import Voice
from warmtalk.speech.synthesis import as_speech_error
from warmtalk.system.machine import Gpu, find_gpu

log = logging.getLogger(__name__)

_find_gpu = cache(find_gpu)  # once for a batch


def run_request(
    request: Request, outputs: list[Path], profile: Profile, voice: Voice, server: remote.Server | None, overwrite: bool
) -> None:
    """`outputs` has a checked path for each take, or none for a job that is detached."""
    if server:
        remote.run_request(server, request, outputs, overwrite)
        return
    check_weights_folder(profile)
    with spoken(request, profile, voice) as request:
        inputs = read_inputs(request, profile, voice)  # every refusal comes before the models load
        for note in inputs.notes:
            log.warning(note)
        pipeline = load(profile)
        for take, path in zip(inputs.takes(), outputs, strict=True):
            generate_locally(pipeline, take, path, overwrite)


def run_preview(request: Request, output: Path, profile: Profile, voice: Voice, overwrite: bool) -> None:
    from warmtalk.dubbing.preview import write_preview

    with spoken(request, profile, voice) as request:
        inputs = read_inputs(request, profile, voice)
        assert inputs.dub
        for note in inputs.notes:
            log.warning(note)
        with progress_bar("") as show:
            write_preview(
                inputs.dub,
                inputs.recordings,
                inputs.settings.crf,
                output,
                lambda at: show(at, "Drawing"),
                overwrite,
                music=inputs.music,
                subtitles=inputs.subtitles,
            )
    console.print(f"Wrote {output}: the model will see the square, and only the tinted part will change.")


def local_capacity(profile: Profile, voice: Voice) -> Capacity:
    gpu = None if profile.tiny else _find_gpu()
    memory = expected_budget(profile, gpu) if isinstance(gpu, Gpu) else None
    return Capacity.of(profile, voice=voice, two_speakers=profile.has_two_speakers, memory=memory)


@contextmanager
def spoken(request: Request, profile: Profile, voice: Voice) -> Iterator[Request]:
    """The request with its text's recordings, if it has a text. Speaking can take minutes, so it is checked first."""
    if not request.text:
        yield request
        return
    with _finding_faces(request):
        request = replace(request, track=validate(request, profile, local_capacity(profile, voice)).or_raise().track)
    with tempfile.TemporaryDirectory() as folder:
        with as_speech_error(Path(folder)):
            request = speak_request(request, voice, Path(folder))
        yield request


def read_inputs(request: Request, profile: Profile, voice: Voice) -> Inputs:
    with _finding_faces(request):
        inputs = read_request(request, profile, local_capacity(profile, voice))
    return replace(inputs, hashes=input_hashes(request, voice)) if request.text else inputs


def _finding_faces(request: Request) -> AbstractContextManager[object]:
    is_slow = request.settings.region == "face" and not request.track
    return console.status("Finding the shots and faces") if is_slow and console.is_terminal else nullcontext()


def load(profile: Profile) -> warmtalk.Pipeline:
    with progress_bar("") as show:
        show(0, "Loading")
        return warmtalk.load(profile, on_block=lambda done, total: show(done / total, "Loading"))


def generate_locally(pipeline: warmtalk.Pipeline, inputs: Inputs, output: Path, overwrite: bool) -> None:
    start, settings = time.perf_counter(), inputs.settings
    with progress_bar("") as show:
        windows = warmtalk.generate(
            pipeline,
            inputs,
            output,
            lambda at: show(at.fraction, f"Window {at.window + 1} of {at.windows}"),
            overwrite=overwrite,
        )
    took, (frames, seconds) = time.perf_counter() - start, inputs.video_length
    size = inputs.dub.plan.track.video_size if inputs.dub else settings.video_size
    console.print(
        f"Wrote {written_files(output, settings.subtitles)}: {frames} frames ({seconds:.1f} s) at {size} "
        f"with seed {settings.seed}, in {took:.1f} s on {pipeline.describe()}."
    )
    if inputs.dub:
        from warmtalk.pipeline.dubbing import gpu_wait

        waited = gpu_wait(took, windows)
        console.print(f"The GPU waited {waited:.1f} s of that between windows, for decoding, blending and encoding.")
