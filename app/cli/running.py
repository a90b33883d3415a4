"""Running one job for `warmtalk generate`, here or on a server."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import warmtalk
from app.cli import remote
from app.cli.terminal import console, progress_bar
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.residency import expected_budget
from warmtalk.config.settings import FPS, take_paths
from warmtalk.media.write.mp4 import check_output
from warmtalk.request.inputs import Inputs, read_request
from warmtalk.request.provenance import input_hashes
from warmtalk.request.request import Request
from warmtalk.request.speak import speak_request
from warmtalk.request.validate import Capacity, validate
from warmtalk.speech import Voice
from warmtalk.system.machine import Gpu, find_gpu

log = logging.getLogger(__name__)

_find_gpu = cache(find_gpu)  # once for a batch


def run_request(
    request: Request, output: Path | None, profile: Profile, voice: Voice, server: remote.Server | None
) -> None:
    """Only a job that is detached has no `output`."""
    outputs = take_paths(output, request.settings.takes) if output else []
    for path in outputs:
        check_output(path, list(request.files.values()))
    if server:
        remote.run_request(server, request, outputs)
        return
    check_weights_folder(profile)
    with spoken(request, profile, voice) as request:
        inputs = read_inputs(request, profile, voice)  # every refusal comes before the models load
        for note in inputs.notes:
            log.warning(note)
        pipeline = load(profile)
        for take, path in zip(inputs.takes(), outputs, strict=True):
            generate_locally(pipeline, take, path)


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
    validate(request, profile, local_capacity(profile, voice)).or_raise()
    with tempfile.TemporaryDirectory() as folder:
        yield speak_request(request, voice, Path(folder))


def read_inputs(request: Request, profile: Profile, voice: Voice) -> Inputs:
    inputs = read_request(request, profile, local_capacity(profile, voice))
    return replace(inputs, hashes=input_hashes(request, voice)) if request.text else inputs


def load(profile: Profile) -> warmtalk.Pipeline:
    with progress_bar("") as show:
        show(0, "Loading")
        return warmtalk.load(profile, on_block=lambda done, total: show(done / total, "Loading"))


def generate_locally(pipeline: warmtalk.Pipeline, inputs: Inputs, output: Path) -> None:
    start, settings = time.perf_counter(), inputs.settings
    with progress_bar("") as show:
        warmtalk.generate(
            pipeline, inputs, output, lambda at: show(at.fraction, f"Window {at.window + 1} of {at.windows}")
        )
    console.print(
        f"Wrote {output}: {inputs.frames} frames ({inputs.frames / FPS:.1f} s) at {settings.video_size} "
        f"with seed {settings.seed}, in {time.perf_counter() - start:.1f} s on {pipeline.describe()}."
    )
