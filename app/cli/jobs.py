"""Running what `warmtalk generate` was asked for: one job or a folder of them, here or on a server."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import warmtalk
from app.cli.terminal import console, memory_explained, progress_bar
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.settings import FPS, Settings
from warmtalk.errors import GenerationError, InputError, WeightsError
from warmtalk.media.read.source import read_source
from warmtalk.media.write.mp4 import check_output
from warmtalk.pipeline.inputs import Inputs
from warmtalk.pipeline.job_file import Job, read_job
from warmtalk.speech import Voice, speak
from warmtalk.weights.layout import MULTI_ADAPTER

log = logging.getLogger(__name__)


def run_job(job: Job, output: Path, profile: Profile, voice: Voice, server: str | None) -> None:
    check_output(output, _input_files([job]))
    if not server:
        check_weights_folder(profile)
    with _with_speech(job, profile, voice) as job:
        if server:
            _generate_remotely(server, job, output)
        else:
            inputs = _read_inputs(job, profile)  # everything that can be refused is, before the models load
            _generate_locally(_load(profile), inputs, output)


def run_folder(
    folder: Path, settings: Settings, output: Path, profile: Profile, voice: Voice, server: str | None
) -> None:
    """Each NAME.json becomes `output`/NAME.mp4. A job that is refused, or fails, is reported and skipped."""
    targets = _targets(folder, output)
    if not server:
        check_weights_folder(profile)
    failed: list[Path] = []
    jobs = {}
    with ExitStack() as stack:
        for file in targets:
            with _skip_on_error(file, failed):
                jobs[file] = stack.enter_context(_with_speech(read_job(file, settings, profile), profile, voice))
        sources = _input_files(jobs.values())
        for file, job in jobs.items():
            with _skip_on_error(file, failed):
                if output.exists():
                    check_output(targets[file], sources)
                if not server:
                    _read_inputs(
                        job, profile, f"{file.name}: "
                    )  # and dropped, so that one job's audio is held at a time
        ready = [file for file in jobs if file not in failed]
        if not ready:
            raise InputError(f"No job in {folder} can run.")

        pipeline = None if server else _load(profile)
        stack.enter_context(_output_folder(output))
        for number, file in enumerate(ready, 1):
            console.print(f"Job {number} of {len(ready)}: {file.name}")
            with _skip_on_error(file, failed):
                if pipeline:
                    _generate_locally(pipeline, jobs[file].read(profile), targets[file])
                elif server:
                    _generate_remotely(server, jobs[file], targets[file])
    if failed:
        names = ", ".join(file.name for file in sorted(failed))
        raise GenerationError(f"{len(failed)} of {len(targets)} jobs made no video: {names}.")


@contextmanager
def _with_speech(job: Job, profile: Profile, voice: Voice) -> Iterator[Job]:
    """The job, with a recording in place of any text."""
    if job.text is None:
        yield job
        return
    read_source(job.source, profile.limits)  # speaking can take minutes, and a refusal should not wait for it
    with tempfile.TemporaryDirectory() as folder:
        speak(job.text, spoken := Path(folder, "text.wav"), voice)
        yield replace(job, audio=spoken)


@contextmanager
def _output_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and remove it again if it is new and gets no video."""
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _targets(folder: Path, output: Path) -> dict[Path, Path]:
    """Each job file in the folder, in order of name, with the video that it becomes."""
    files = sorted(file for file in folder.glob("*.[jJ][sS][oO][nN]") if not file.name.startswith("."))
    if not files:
        raise InputError(f"The folder {folder} holds no .json job.")
    if len({file.stem for file in files}) < len(files):
        raise InputError(f"Two jobs in {folder} differ only in the case of .json, and would make the same video.")
    if not output.is_dir():
        check_output(output)
        if output.exists() or output.suffix.lower() == ".mp4":
            raise InputError(f"For a folder of jobs, -o must name a folder, not {output}.")
    return {file: output / f"{file.stem}.mp4" for file in files}


def _input_files(jobs: Iterable[Job]) -> list[Path]:
    return [path for job in jobs for path in (job.source, job.audio, job.second_audio) if path]


@contextmanager
def _skip_on_error(file: Path, failed: list[Path]) -> Iterator[None]:
    try:
        with memory_explained():
            yield
    except (InputError, WeightsError, GenerationError) as error:
        failed.append(file)
        console.print(str(error) if file.name in str(error) else f"{file.name}: {error}", style="red")


def _read_inputs(job: Job, profile: Profile, label: str = "") -> Inputs:
    inputs = job.read(profile)
    if job.second_audio and not profile.has_two_speakers:
        restore = "warmtalk restore --two-speakers" + " --tiny" * profile.tiny + " --stand-in" * profile.stand_in
        raise WeightsError(f"Two speakers need {profile.weights_folder / MULTI_ADAPTER}, which `{restore}` adds.")
    for note in inputs.notes:
        log.warning("%s%s", label, note)
    return inputs


def _load(profile: Profile) -> warmtalk.Pipeline:
    with progress_bar("") as show:
        show(0, "Loading")
        import warmtalk

        return warmtalk.load(profile, on_block=lambda done, total: show(done / total, "Loading"))


def _generate_locally(pipeline: warmtalk.Pipeline, inputs: Inputs, output: Path) -> None:
    start = time.perf_counter()
    with progress_bar("") as show:
        warmtalk.generate(
            pipeline, inputs, output, lambda at: show(at.fraction, f"Window {at.window + 1} of {at.windows}")
        )
    console.print(
        f"Wrote {output}: {inputs.frames} frames ({inputs.frames / FPS:.1f} s) at {inputs.settings.size}, "
        f"in {time.perf_counter() - start:.1f} s on {pipeline.describe()}."
    )


def _generate_remotely(url: str, job: Job, output: Path) -> None:
    from warmtalk.client import generate_on_server

    assert job.audio
    start = time.perf_counter()
    with progress_bar("") as show:
        generate_on_server(
            url, job.source, job.audio, job.settings, output, second_audio=job.second_audio, on_progress=show
        )
    console.print(f"Wrote {output}, in {time.perf_counter() - start:.1f} s on {url}.")
