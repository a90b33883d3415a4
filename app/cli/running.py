"""Running one job for `warmtalk generate`, here or on a server."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import warmtalk
from app.cli import remote
from app.cli.terminal import console, progress_bar
from warmtalk.config.models import MULTI_ADAPTER
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.residency import expected_budget
from warmtalk.config.settings import FPS, take_paths
from warmtalk.errors import WeightsError
from warmtalk.media.write.mp4 import check_output
from warmtalk.request.inputs import Inputs
from warmtalk.request.job_file import Job
from warmtalk.request.validate import check_request
from warmtalk.speech import Voice, check_text, estimate_seconds, speak_turns, with_text_hash
from warmtalk.system.machine import Gpu, find_gpu

log = logging.getLogger(__name__)

_find_gpu = cache(find_gpu)  # once for a batch


def run_job(job: Job, output: Path | None, profile: Profile, voice: Voice, server: remote.Server | None) -> None:
    """Only a job that is detached has no `output`."""
    outputs = take_paths(output, job.settings.takes) if output else []
    for path in outputs:
        check_output(path, list(job.files.values()))
    if not server:
        check_weights_folder(profile)
    check_before_speaking(job, profile, voice)
    with spoken(job, voice) as job:
        if server:
            remote.run_job(server, job, outputs)
        else:
            inputs = read_inputs(job, profile, voice)  # everything that can be refused is, before the models load
            pipeline = load(profile)
            for take, path in zip(inputs.takes(), outputs, strict=True):
                generate_locally(pipeline, take, path)


def check_before_speaking(job: Job, profile: Profile, voice: Voice) -> None:
    """Speaking can take minutes, and a refusal should not wait for it."""
    if job.text is not None:
        check_request(job.files, job.settings, profile, text=job.text, text_seconds=estimate_seconds(job.text))
        check_text(job.text, *voice.choose(job.settings.voice, job.text))


@contextmanager
def spoken(job: Job, voice: Voice) -> Iterator[Job]:
    """The job, with a recording for each speaker of its text."""
    if job.text is None:
        yield job
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = {"audio": Path(folder, "text.wav"), "second_audio": Path(folder, "second speaker.wav")}
        speakers = dict(zip(paths, voice.choose(job.settings.voice, job.text), strict=False))
        speak_turns(job.text, {paths[role]: speaker for role, speaker in speakers.items()})
        yield replace(job, **{role: paths[role] for role in speakers})  # type: ignore[arg-type]


def read_inputs(job: Job, profile: Profile, voice: Voice, label: str | None = "") -> Inputs:
    """Of a job that has been spoken. Its notes are shown, unless `label` is None."""
    inputs = job.read(profile)
    if inputs.speakers == 2 and not profile.has_two_speakers:
        restore = "warmtalk restore --two-speakers" + " --tiny" * profile.tiny + " --stand-in" * profile.stand_in
        raise WeightsError(f"Two speakers need {profile.weights_folder / MULTI_ADAPTER}, which `{restore}` adds.")
    if not profile.tiny and isinstance(gpu := _find_gpu(), Gpu):
        expected_budget(profile, gpu).residency(inputs.workload)  # which refuses a size that cannot fit
    for note in inputs.notes if label is not None else ():
        log.warning("%s%s", label, note)
    return replace(inputs, hashes=with_text(job, voice, inputs.hashes))


def with_text(job: Job, voice: Voice, hashes: Mapping[str, str]) -> Mapping[str, str]:
    return hashes if job.text is None else with_text_hash(hashes, job.text, voice.choose(job.settings.voice, job.text))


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
