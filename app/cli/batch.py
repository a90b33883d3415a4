"""A batch: a folder of JSON jobs, or a table. All are checked first, and a video that is there already is skipped."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from app.cli import remote, running
from app.cli.remote import BatchVideo
from app.cli.terminal import console, memory_explained
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.settings import Settings, format_settings, take_paths
from warmtalk.errors import GenerationError, InputError, WeightsError, abbreviate
from warmtalk.media.write.mp4 import check_output
from warmtalk.request.job_file import read_job_file
from warmtalk.request.job_table import read_table
from warmtalk.request.provenance import input_hashes, was_made_from
from warmtalk.request.request import Request
from warmtalk.speech import Voice
from warmtalk.system.digests import sha256_of

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    label: str  # in messages
    output: str  # the name of its video
    read: Callable[[], Request]


def folder_entries(folder: Path, settings: Settings, profile: Profile) -> list[Entry]:
    """Each NAME.json becomes NAME.mp4, in order of name."""
    files = sorted(file for file in folder.glob("*.[jJ][sS][oO][nN]") if not file.name.startswith("."))
    if not files:
        raise InputError(f"The folder {folder} holds no .json job.")
    if len({file.stem for file in files}) < len(files):
        raise InputError(f"Two jobs in {folder} differ only in the case of .json, and would make the same video.")
    return [Entry(file.name, f"{file.stem}.mp4", partial(read_job_file, file, settings, profile)) for file in files]


def table_entries(table: Path, settings: Settings, source: Path | None) -> list[Entry]:
    return [
        Entry(f"{table.name}, row {row.number}", row.output, partial(row.to_request, table.parent, settings, source))
        for row in read_table(table)
    ]


def run_batch(entries: list[Entry], folder: Path, profile: Profile, voice: Voice, server: remote.Server | None) -> None:
    """An entry that is refused, or fails, is reported, and the others are still made."""
    if not folder.is_dir():
        check_output(folder)
        if folder.exists() or folder.suffix.lower() == ".mp4":
            raise InputError(f"For a batch of jobs, -o must name a folder, not {folder}.")
    if not server:
        check_weights_folder(profile)
    with ExitStack() as stack:
        batch = _Batch(profile, voice, server, stack)
        videos = batch.read(entries, folder)
        missing = batch.check(videos)
        if all(entry.label in batch.failed for entry in entries):
            raise InputError(f"No job in this batch of {len(entries)} can run.")
        if skipped := sum(video.label not in batch.failed for video in videos) - len(missing):
            console.print(f"{skipped} of {len(videos)} videos are in {folder} already, and are skipped.")
        if missing:
            stack.enter_context(_output_folder(folder))
            batch.make(missing)
    if failed := [entry.label for entry in entries if entry.label in batch.failed]:
        raise GenerationError(f"{len(failed)} of {len(entries)} jobs made no video: {abbreviate(failed, 20)}.")


class _Batch:
    def __init__(self, profile: Profile, voice: Voice, server: remote.Server | None, recordings: ExitStack) -> None:
        self.profile, self.voice, self.server = profile, voice, server
        self.recordings = recordings  # of the texts, until the batch ends
        self.failed: set[str] = set()
        self._sha256 = cache(sha256_of)
        self._server_voice = cache(remote.Server.voice)
        self._spoken: dict[str, Request] = {}  # by label, since an entry's takes share their speech

    def read(self, entries: list[Entry], folder: Path) -> list[BatchVideo]:
        videos: dict[str, BatchVideo] = {}
        for label, output, read in entries:
            with self._reporting(label):
                request = read()
                takes = request.settings.each_take()
                for settings, path in zip(takes, take_paths(folder / output, len(takes)), strict=True):
                    video = BatchVideo(label, replace(request, settings=settings), path)
                    if (other := videos.setdefault(path.name, video)) is not video:
                        raise InputError(f"{other.label} already writes {path.name}: give this one another name.")
        return [video for video in videos.values() if video.label not in self.failed]

    def check(self, videos: list[BatchVideo]) -> list[BatchVideo]:
        """Those that are not there yet, and are not refused."""
        sources, missing = list({path for video in videos for path in video.request.files.values()}), []
        for video in videos:
            with self._reporting(video.label):
                if video.output.parent.exists():
                    check_output(video.output, sources)
                if video.label not in self.failed and not self._is_made(video):
                    missing.append(self._with_digest(video) if self.server else self._read_ahead(video))
        return missing

    def make(self, videos: list[BatchVideo]) -> None:
        if self.server:
            remote.run_batch(self.server, videos, self._reporting)
            return
        pipeline = running.load(self.profile)
        for number, (label, request, output, _) in enumerate(videos, 1):
            console.print(f"Job {number} of {len(videos)}: {label}")
            with self._reporting(label):
                running.generate_locally(pipeline, running.read_inputs(request, self.profile, self.voice), output)

    def _read_ahead(self, video: BatchVideo) -> BatchVideo:
        """With its text spoken. Its inputs are read and dropped, so that only one video's are held at a time."""
        if video.label not in self._spoken:
            spoken = running.spoken(video.request, self.profile, self.voice)
            self._spoken[video.label] = self.recordings.enter_context(spoken)
        request = replace(self._spoken[video.label], settings=video.request.settings)
        inputs = running.read_inputs(request, self.profile, self.voice)
        for note in inputs.notes:
            log.warning("%s: %s", video.label, note)
        if inputs.dub:  # so that its faces are found only once
            request = self._spoken[video.label] = replace(request, track=inputs.dub.plan.track)
        return video._replace(request=request)

    def _is_made(self, video: BatchVideo) -> bool:
        request, profile = video.request, None if self.server else self.profile
        return video.output.exists() and was_made_from(video.output, self._hashes(request), request.settings, profile)

    def _hashes(self, request: Request) -> dict[str, str]:
        voice = self._server_voice(self.server) if self.server and request.text else self.voice
        return input_hashes(request, voice, self._sha256)

    def _with_digest(self, video: BatchVideo) -> BatchVideo:
        described = self._hashes(video.request), format_settings(video.request.settings), str(video.output.resolve())
        return video._replace(digest=hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest())

    @contextmanager
    def _reporting(self, label: str) -> Iterator[None]:
        try:
            with memory_explained():
                yield
        except (InputError, WeightsError, GenerationError) as error:
            self.failed.add(label)
            console.print(str(error) if label in str(error) else f"{label}: {error}", style="red")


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
